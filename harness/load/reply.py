"""One HTTP reply: stamped reads in, output times and an outcome out. Holds no socket and reads no clock."""

from typing import NamedTuple

import httptools
import msgspec

from harness.load.openai_api import Usage, decode_message
from harness.load.sse import EventReader

MAX_REPLY_BYTES = 64 * 2**20


class Fault(NamedTuple):
    cause: str
    message: str


class Reply:
    def __init__(self, stream: bool, inputs: int = 1) -> None:
        self.ended = False
        self.reusable = False
        self.chunked = False
        self.streamed = stream
        self.fault: Fault | None = None
        self.status: int | None = None
        self.output_times_s: list[float] = []
        self.ends_in_output = False
        """Whether the latest read ended with an output, and not with another event or the stream's end."""
        self.finish_reason: str | None = None
        self.finished_s: float | None = None
        self.usage = Usage()
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._inputs = inputs
        self._events = EventReader()
        self._body = bytearray()
        self._bytes = 0
        self._read_s = 0.0
        self._framed = False
        self._saw_done = False

    def feed(self, data: bytes, read_s: float) -> None:
        """Empty data means that the server closed the connection."""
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
        elif self.status is None:
            self.abort("reset", "the server closed the connection without a reply")
        elif self._framed:
            self.abort("cut_stream", "the connection closed in the middle of the reply")
        else:
            self._conclude()

    def abort(self, cause: str, message: str) -> None:
        """End now. That is a failure, unless the stream had already said that it was complete."""
        self.reusable = False
        if self._saw_done:
            self._conclude()
        elif not self.ended:
            self._fail(cause, message)
            self._end()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            # A server may ignore `stream`, either way.
            self.streamed = b"event-stream" in value or (self.streamed and b"json" not in value)
        elif name in (b"content-length", b"transfer-encoding"):
            self._framed = True
            self.chunked |= b"chunked" in value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if not self.streamed or self.status != 200:
            self._body += body
            return
        self.ends_in_output = False
        for data in self._events.feed(body):
            self.ends_in_output = False
            if len(data) < 16 and data.strip() == b"[DONE]":
                self._saw_done = True
            elif data:
                self._read_message(data)

    def on_message_complete(self) -> None:
        if self._parser and self.status and self.status >= 200:  # a 1xx comes before the real reply
            self.reusable = self._parser.should_keep_alive()
            self._conclude()

    def _read_message(self, data: bytes) -> None:
        try:
            message = decode_message(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return self._fail("malformed_reply", f"{error}: {data.decode(errors='replace')}")
        if (message.error or message.object == "error") and (text := message.error_text):
            return self._fail("error_in_reply", text)
        if message.usage:
            self.usage = message.usage
        if self._inputs > 1 and (results := len(message.data or message.choices or ())) < self._inputs:
            return self._fail("malformed_reply", f"{self._inputs} inputs got {results} results")
        if message.data or (message.choices and message.choices[0].has_output):
            self.output_times_s.append(self._read_s)
            self.ends_in_output = True
        for choice in message.choices or ():
            if choice.finish_reason in ("error", "abort"):
                self._fail("error_in_reply", f"the server gave the finish reason {choice.finish_reason!r}")
            elif choice.finish_reason:
                self.finish_reason, self.finished_s = choice.finish_reason, self._read_s
        return None

    def _conclude(self) -> None:
        if self.status != 200:
            self._fail(f"http_{self.status}", _error_text(bytes(self._body)))
        elif not self.streamed:
            self._read_message(bytes(self._body))
        else:
            self.ends_in_output = False
        if not (self.output_times_s or self.finish_reason):
            self._fail("empty_reply", "the reply had neither output nor a finish reason")
        elif self.streamed and not (self._saw_done or self.finish_reason):
            self._fail("cut_stream", "the stream ended with neither a finish reason nor [DONE]")
        self._end()

    def _fail(self, cause: str, message: str) -> None:
        self.fault = self.fault or Fault(cause, message)

    def _end(self) -> None:
        self.ended = True
        self._parser = None  # it points back at us, and cycles would make work for the collector mid-trial


def _error_text(body: bytes) -> str:
    try:
        text = decode_message(body).error_text
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        text = None
    return text or body.decode(errors="replace")
