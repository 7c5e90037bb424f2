"""Server-sent events, framed on bytes so that a read may end anywhere, even inside a character."""


class EventReader:
    def __init__(self) -> None:
        self.error: bytes | None = None
        """The data of an event of type `error`, or the `error` field that older llama.cpp sends."""
        self._type = b""
        self._partial = b""
        self._data: list[bytes] = []
        self._after_cr = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Comments and other fields are skipped."""
        if not chunk:
            return []
        is_one_event = chunk.find(b"\n") == len(chunk) - 2 and chunk[-1] == 10 and 13 not in chunk
        if (
            is_one_event and chunk.startswith(b"data: ") and not (self._partial or self._data or self._type)
        ):  # the usual case
            self._first_line = self._after_cr = False
            return [chunk[6:-2]]
        text = self._partial + (chunk.removeprefix(b"\n") if self._after_cr else chunk)
        self._after_cr = chunk.endswith(b"\r")
        *lines, self._partial = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if self._first_line and lines:
            lines[0], self._first_line = lines[0].removeprefix(b"\xef\xbb\xbf"), False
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
                self._data, self._type = [], b""
        return events
