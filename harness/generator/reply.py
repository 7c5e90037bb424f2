"""Parses one HTTP reply from timestamped reads into output times and an outcome. It uses no socket or clock."""

from typing import Any, NamedTuple

import httptools

from harness.apis.base import OUTPUT, UNREADABLE, Api, Reported, error_in
from harness.apis.placeholders import as_string

MAX_REPLY_BYTES, MAX_LINE_BYTES = 64 * 2**20, 8 * 2**20
HEARTBEATS = 2
"""This many chunks without output count as heartbeats. A single one may just be the opening `role` delta."""


class Fault(NamedTuple):
    cause: str
    message: str


class Reply:
    def __init__(self, api: Api, keeps_text: bool = False) -> None:
        self.ended = False
        self.reusable = False
        self.chunked = False
        self.streamed = api.streamed
        self.fault: Fault | None = None
        self.status: int | None = None
        self.output_times_s: list[float] = []
        self.ends_in_output = False
        """Whether the latest read ended with an output, and not with another event or the stream's end."""
        self.finished_s: float | None = None
        self.reported = Reported()
        self.saw_done = False
        self.first_output_tokens: int | None = None
        """The server's running count of tokens at the first output, if it gave one."""
        self._choices_at: dict[int, tuple[int, ...]] = {}
        """The choices in each output, by its position. An output of only the first choice is not listed."""
        self._shows_reasoning = False
        self._texts: list[str] | None = [] if keeps_text else None
        self._api = api
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._events = EventReader()
        self._headers: dict[bytes, bytes] = {}
        self._body = bytearray()
        self._bytes = self._pieces_without_output = 0
        self._read_s = 0.0

    @property
    def hidden_tokens(self) -> int:
        """The reasoning tokens that the server counted but did not show."""
        return 0 if self._shows_reasoning else self.reported.reasoning_tokens or 0

    @property
    def text(self) -> str:
        return "".join(self._texts or ())

    def times_by_choice_s(self) -> list[list[float]]:
        if not self._choices_at:
            return [self.output_times_s] if self.output_times_s else []
        times_s: dict[int, list[float]] = {}
        for position, at_s in enumerate(self.output_times_s):
            for choice in self._choices_at.get(position, (0,)):
                times_s.setdefault(choice, []).append(at_s)
        return list(times_s.values())

    def feed(self, data: bytes, read_s: float) -> None:
        """Parse one read. Empty data means that the server closed the connection."""
        assert self._parser
        self._read_s = read_s
        self._bytes += len(data)
        if self._bytes > MAX_REPLY_BYTES:
            self.abort("reply_too_large", f"the reply passed {MAX_REPLY_BYTES} bytes")
        elif data:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self.abort("malformed_reply", f"the reply is not valid HTTP: {error}")
            if self._bytes > MAX_LINE_BYTES and self._events.pending_bytes > MAX_LINE_BYTES:
                self.abort("reply_too_large", f"a line of the stream passed {MAX_LINE_BYTES} bytes")
        elif self.status is None:
            self.abort("reset", "the server closed the connection without a reply")
        elif self.chunked or b"content-length" in self._headers:
            self.abort("cut_stream", "the connection closed in the middle of the reply")
        else:
            self._conclude()

    def abort(self, cause: str, message: str) -> None:
        """End the reply now. It counts as a failure unless the stream had already sent [DONE]."""
        self.reusable = False
        if self.saw_done:
            self._conclude()
        elif not self.ended:
            self._fail(cause, message)
            self._end()

    def cause_of_timeout(self, asked_tokens: int | None) -> Fault:
        if self.finished_s is not None or len(self.output_times_s) > (asked_tokens or MAX_REPLY_BYTES):
            return Fault(
                "endless_stream",
                f"the stream had all that was asked for, in {len(self.output_times_s)} chunks, but no end",
            )
        if self._pieces_without_output >= HEARTBEATS:
            return Fault("only_heartbeats", "the stream sent heartbeats, but no more output")
        return Fault("timeout", "no complete reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()
            self.chunked = b"chunked" in self._headers.get(b"transfer-encoding", b"").lower()
            # A server may ignore the request's `stream` field in either direction, so check the content type.
            kind = self._headers.get(b"content-type", b"")
            self.streamed = self.status < 300 and (b"event-stream" in kind or (self.streamed and b"json" not in kind))

    def on_body(self, body: bytes) -> None:
        if not self.streamed:
            self._body += body
            return
        self._pieces_without_output += 1
        self.ends_in_output = False
        for data in self._events.feed(body):
            self.ends_in_output = False
            if len(data) < 16 and data.strip() == b"[DONE]":
                self.saw_done = True
            elif data:
                self._read_message(data)
        if self._events.error is not None:
            self._fail_with(error_in(self._events.error))

    def on_message_complete(self) -> None:
        if self._parser and self.status and self.status >= 200:  # A 1xx response precedes the real reply.
            self.reusable = self._parser.should_keep_alive()
            self._conclude()

    def _read_message(self, data: bytes) -> None:
        try:
            parsed = self._api.parse(data, self._headers)
        except UNREADABLE as error:
            return self._fail("malformed_reply", f"{error}: {data.decode(errors='replace')}")
        if parsed is not OUTPUT:
            if parsed.error_cause:
                return self._fail(parsed.error_cause, parsed.error)
            if parsed.error:
                return self._fail_with(parsed.error)
            if parsed.results is not None and (inputs := self._api.inputs) > max(1, parsed.results):
                return self._fail("malformed_reply", f"{inputs} inputs got {parsed.results} results")
            if parsed.reported:
                self.reported = parsed.reported
                if parsed.has_output and self.streamed and not self.output_times_s:
                    self.first_output_tokens = parsed.reported.output_tokens or None
            if parsed.choices != (0,) and self.streamed:
                self._choices_at[len(self.output_times_s)] = parsed.choices
            self._shows_reasoning |= parsed.has_reasoning
            if parsed.finished:
                self.finished_s = self._read_s
        if parsed.has_output:
            self.output_times_s.append(self._read_s)
            self.ends_in_output, self._pieces_without_output = True, 0
            if self._texts is not None:
                self._texts.append(self._api.text_in(data))
        return None

    def _conclude(self) -> None:
        if not 200 <= (self.status or 0) < 300:
            self._fail(f"http_{self.status}", _message(error_in(bytes(self._body))))
        elif not self.streamed:
            self._read_message(bytes(self._body))
        else:
            self.ends_in_output = False
        finished = self.finished_s is not None
        if not (self.output_times_s or finished):
            self._fail("empty_reply", "the reply had neither output nor a finish reason")
        elif self.streamed and self._api.has_end_marker and not (self.saw_done or finished):
            self._fail("cut_stream", "the stream ended with neither a finish reason nor [DONE]")
        self._end()

    def _fail_with(self, error: Any) -> None:
        self._fail("overload_in_reply" if _is_overload(error) else "error_in_reply", _message(error))

    def _fail(self, cause: str, message: str) -> None:
        self.fault = self.fault or Fault(cause, message)

    def _end(self) -> None:
        self.ended = True
        # The parser refers back to this object, and that cycle would make work for the garbage collector mid-trial.
        self._parser = None


def _message(error: Any) -> str:
    return as_string(error.get("message") or error if isinstance(error, dict) else error)


def _is_overload(error: Any) -> bool:
    """Whether an error reports overload. vLLM, SGLang and TGI can shed a request after answering it with a 200."""
    return (isinstance(error, dict) and error.get("code") in (429, 503)) or "overloaded" in _message(error).lower()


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
