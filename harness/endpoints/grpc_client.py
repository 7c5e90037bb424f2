"""Untimed requests to a gRPC target. Each HTTP route becomes its gRPC call, so the rest of a session is the same."""

import msgspec

from harness.apis.base import Api, ControlCall, Headers, ParsedReply, Response
from harness.apis.endpoint import Endpoint
from harness.endpoints.blocking import exchange
from harness.endpoints.client import TIMEOUT_S, ControlClient
from harness.endpoints.refusals import http_cause
from harness.errors import NoResponse
from harness.generator.grpc.call import GrpcReply, GrpcWriter


class GrpcControlClient(ControlClient):
    def __init__(self, endpoint: Endpoint, api: type[Api]) -> None:
        super().__init__(endpoint)
        self._api = api

    def request(self, place: str, method: str = "GET", timeout_s: float = TIMEOUT_S, json: object = None) -> Response:
        if "://" in place:
            return super().request(place, method, timeout_s, json)
        call = self._api.control_call(place)
        if not call:
            return Response(404, b"gRPC has no such route")
        reader = _Reader(call)
        reply = GrpcReply(reader)
        payload = GrpcWriter(self.endpoint, call.method, None, timeout_s).payload("control", {}, call.request)
        try:
            exchange(self.endpoint, payload, reply, timeout_s)
        except OSError as error:
            raise NoResponse(self.endpoint.redact(str(error))) from None
        if reply.status is None or not reply.ended:
            cause = reply.fault.message if reply.fault else "it timed out"
            other_scheme = "grpc://" if self.endpoint.uses_tls else "grpcs://"
            raise NoResponse(f"{cause} (is this its gRPC port, and should the URL be {other_scheme}?)")
        status, answer = 200, reader.answer
        if reply.fault and not (place == "/health" and reply.fault.cause == "grpc_unimplemented"):
            code = http_cause(reply.fault.cause).removeprefix("http_")
            status = int(code) if code.isdecimal() else 500
            answer = {"error": reply.fault.message}
        return Response(status, self.endpoint.without_keys(msgspec.json.encode(answer)))


class _Reader:
    """Keeps the one message of a control call."""

    inputs = 1
    streamed = False
    has_end_marker = False

    def __init__(self, call: ControlCall) -> None:
        self.answer: object = None
        self._call = call

    def parse(self, data: bytes, headers: Headers) -> ParsedReply:
        self.answer = self._call.as_json(data)
        return ParsedReply(has_output=True)
