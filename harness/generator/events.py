"""Splits the body of a streamed HTTP reply into messages: server-sent events, or lines of JSON."""


class EventReader:
    def __init__(self) -> None:
        self.error: bytes | None = None
        """The data of an event of type `error`, or the `error` field that older llama.cpp sends."""
        self._type = b""
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._after_cr = False
        self._first_line = True

    @property
    def pending_bytes(self) -> int:
        return len(self._partial)

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that this chunk completes. Comments and other fields are skipped."""
        if not chunk:
            return []
        is_one_event = chunk.find(b"\n") == len(chunk) - 2 and chunk[-1] == 10 and 13 not in chunk
        # This is a fast path for the common case: a chunk that holds exactly one data event.
        if is_one_event and chunk.startswith(b"data: ") and not (self._partial or self._data or self._type):
            self._first_line = self._after_cr = False
            return [chunk[6:-2]]
        self._partial += chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        if 10 not in chunk and 13 not in chunk:  # Splitting a long line again at each read would take quadratic time.
            return []
        *lines, rest = bytes(self._partial).replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        self._partial = bytearray(rest)
        if self._first_line and lines:
            lines[0] = lines[0].removeprefix(b"\xef\xbb\xbf")
            self._first_line = False
        events = []
        for line in lines:
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if name == b"data":
                self._data.append(value)
            elif name == b"event":
                self._type = value
            elif name == b"error":
                self.error = value
            elif not line:
                if self._type == b"error":
                    self.error = b"\n".join(self._data)
                elif self._data:
                    events.append(b"\n".join(self._data))
                self._data = []
                self._type = b""
        return events

    def finish(self) -> list[bytes]:
        """An event that the stream ends in the middle of is dropped, as the standard says."""
        return []


class LineReader:
    """Reads newline-delimited JSON (NDJSON)."""

    error = None

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def pending_bytes(self) -> int:
        return len(self._partial)

    def feed(self, chunk: bytes) -> list[bytes]:
        self._partial += chunk
        if 10 not in chunk:
            return []
        *lines, rest = bytes(self._partial).split(b"\n")
        self._partial = bytearray(rest)
        return [line for line in lines if line.strip()]

    def finish(self) -> list[bytes]:
        """The last line need not end in a newline."""
        return self.feed(b"\n")
