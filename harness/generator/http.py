"""HTTP/1.1: the bytes of a request, and the parsing of a reply from timestamped reads."""

import re
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

import httptools

from harness.apis.base import Api, error_in, redirection
from harness.apis.endpoint import Endpoint
from harness.apis.proxy import Proxy
from harness.generator.events import EventReader, LineReader
from harness.generator.reply import MAX_REPLY_BYTES, Reply

MAX_LINE_BYTES = 8 * 2**20
LINE_TYPES = re.compile(rb"ndjson|jsonl|json-lines|stream\+json")
"""A content type with one of these is a stream with a JSON value on each line."""


class HttpWriter:
    def __init__(self, endpoint: Endpoint, path: str, api: Api, timeout_s: float) -> None:
        headers = {
            "host": urlsplit(endpoint.origin).netloc,
            "user-agent": "batchlens",
            "content-type": api.content_type,
            "accept-encoding": "identity",
            **api.headers,
        }
        headers |= {name.lower(): value for name, value in endpoint.headers.items()}
        place = endpoint.with_query(quote(path or "/", safe="/%:@?=&,+"))
        if endpoint.proxy and endpoint.is_forwarded:
            place = endpoint.origin + place
            headers |= Proxy.at(endpoint.proxy).headers
        self._head = f"{api.method} {place} HTTP/1.1\r\n".encode() + _lines(headers)

    def payload(self, request_id: str, headers: Mapping[str, str], body: bytes) -> bytes:
        layout = b"%s%sx-request-id: %s\r\ncontent-length: %d\r\n\r\n%s"
        return layout % (self._head, _lines(headers) if headers else b"", request_id.encode(), len(body), body)


def _lines(headers: Mapping[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()


class HttpReply(Reply):
    def __init__(self, api: Api, keeps_message: bool = False) -> None:
        super().__init__(api, keeps_message)
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._events: EventReader | LineReader = EventReader()

    def feed(self, data: bytes, read_s: float) -> None:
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
        elif self.chunked or b"content-length" in self.headers:
            self.abort("cut_stream", "the connection closed in the middle of the reply")
        else:
            self._conclude()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        if self._parser:
            self.status = self._parser.get_status_code()
            self.chunked = b"chunked" in self.headers.get(b"transfer-encoding", b"").lower()
            # A server may ignore the request's `stream` field in either direction, so check the content type.
            kind = self.headers.get(b"content-type", b"")
            has_lines = bool(LINE_TYPES.search(kind))
            is_stream = has_lines or b"event-stream" in kind or (self.streamed and b"json" not in kind)
            self.streamed = is_stream and self.status < 300
            if has_lines:
                self._events = LineReader()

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

    def _conclude(self) -> None:
        if 300 <= (self.status or 0) < 400 and b"location" in self.headers:
            self._fail(f"http_{self.status}", redirection(self.headers[b"location"].decode(errors="replace")))
        elif not 200 <= (self.status or 0) < 300:
            self._fail_with(error_in(bytes(self._body)), f"http_{self.status}")
        elif not self.streamed:
            self._read_message(bytes(self._body))
        else:
            for data in self._events.finish():
                self._read_message(data)
            self.ends_in_output = False
        self._check_completeness()
        self._end()

    def _end(self) -> None:
        # The parser refers back to this object, and that cycle would make work for the garbage collector mid-trial.
        self._parser = None
        self.ended = True
