"""A gRPC call: the bytes of its request, and the parsing of its replies and its status."""

import math
import re
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes, urlsplit

from harness.apis.base import Api
from harness.apis.endpoint import Endpoint
from harness.generator.grpc.http2 import Piece, encode_headers, encode_request
from harness.generator.reply import MAX_REPLY_BYTES, Reply

STATUSES = """ok cancelled unknown invalid_argument deadline_exceeded not_found already_exists permission_denied
resource_exhausted failed_precondition aborted out_of_range unimplemented internal unavailable data_loss
unauthenticated""".split()  # noqa: SIM905
"""In the order of their codes."""
STATUS_OF_RESET = {7: "unavailable", 8: "cancelled", 11: "resource_exhausted", 12: "permission_denied"}
"""What gRPC's specification makes of HTTP/2's error codes. Any other is `internal`."""
TOO_LARGE = re.compile(r"(?i)larger than max|message (length |size )?(is )?too large|exceeds maximum size")
"""How gRPC's libraries word their limit on a message's size, which has the same status as overload."""
PREFIX_BYTES = 5
"""Before each message come a byte that says if it is compressed, and its length."""


class GrpcWriter:
    def __init__(self, endpoint: Endpoint, path: str, api: Api | None, timeout_s: float) -> None:
        """`path` is the method's. The user's headers are sent as metadata."""
        given = {name.lower(): value for name, value in endpoint.headers.items()}
        headers = {
            ":method": "POST",
            ":scheme": "https" if endpoint.uses_tls else "http",
            ":path": path,
            ":authority": given.pop("host", urlsplit(endpoint.origin).netloc),
            "te": "trailers",
            "grpc-timeout": f"{math.ceil(timeout_s * 1000)}m",
            "content-type": "application/grpc",
            "user-agent": "batchlens",
        }
        self._head = encode_headers(headers | given)

    def payload(self, request_id: str, headers: Mapping[str, str], body: bytes) -> bytes:
        own = encode_headers({"x-request-id": request_id, **headers})
        return encode_request(self._head + own, len(body).to_bytes(PREFIX_BYTES), body)


class GrpcReply(Reply):
    def feed(self, data: Piece | bytes, read_s: float) -> None:
        self._read_s = read_s
        if isinstance(data, bytes):
            if self.status is None:
                return self.abort("reset", "the server closed the connection without a reply")
            return self.abort("cut_stream", "the connection closed in the middle of the reply")
        if data.malformed:
            return self.abort("malformed_reply", f"the reply is not valid gRPC: {data.malformed}")
        if data.headers:
            self.headers |= data.headers
            status = self.headers.get(b":status", b"")
            self.status = int(status) if status.isdigit() else 0
        self._bytes += len(data.body)
        if self._bytes > MAX_REPLY_BYTES:
            return self.abort("reply_too_large", f"the reply passed {MAX_REPLY_BYTES} bytes")
        self._body += data.body
        self.ends_in_output = False
        if self._is_grpc and (self.streamed or data.ended):
            self._read_messages()
        if data.reset_code is not None:
            status_name = STATUS_OF_RESET.get(data.reset_code, "internal")
            self.abort(f"grpc_{status_name}", f"the server reset the stream with HTTP/2's code {data.reset_code}")
        elif data.ended:
            self._conclude()
        return None

    @property
    def _is_grpc(self) -> bool:
        return self.headers.get(b"content-type", b"").startswith(b"application/grpc")

    def _read_messages(self) -> None:
        body = self._body
        while len(body) >= (end := PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES])):
            if body[0]:
                self._fail("malformed_reply", "the reply is compressed, which the request did not allow")
            else:
                self._read_message(bytes(body[PREFIX_BYTES:end]))
            del body[:end]

    def _conclude(self) -> None:
        code = self.headers.get(b"grpc-status", b"")
        if code.isdigit() and int(code):
            name = STATUSES[int(code)] if int(code) < len(STATUSES) else "unknown"
            self.fault = None  # A message may have told of the same error, with no status.
            message = unquote_to_bytes(self.headers.get(b"grpc-message", b"")).decode(errors="replace")
            if name == "resource_exhausted" and TOO_LARGE.search(message):
                name = "message_too_large"
            self._fail_with(message, f"grpc_{name}")
        elif self.status != 200:
            self._fail(f"http_{self.status}", self._body.decode(errors="replace"))
        elif not self._is_grpc:
            self._fail("malformed_reply", "the reply is HTTP/2, but not gRPC")
        elif self._body or not code.isdigit():
            self._fail("cut_stream", "the call ended in the middle of a message, or with no status")
        self.ends_in_output &= not self.streamed
        self._check_completeness()
        self.reusable = True
        self._end()
