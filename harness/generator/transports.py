"""The parts that differ between HTTP and gRPC."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from harness.apis.base import Api
from harness.apis.endpoint import Endpoint
from harness.apis.trace_context import TRACEPARENT, traceparent
from harness.generator.http import HttpReply, HttpWriter
from harness.generator.reply import Reply


class Writer(Protocol):
    """Turns the bodies of one route into what a connection sends."""

    def payload(self, request_id: str, headers: Mapping[str, str], body: bytes) -> bytes: ...


class TracedWriter(NamedTuple):
    writer: Writer
    record_suffix: str

    def payload(self, request_id: str, headers: Mapping[str, str], body: bytes) -> bytes:
        traced = {**headers, TRACEPARENT: traceparent(request_id + self.record_suffix)}
        return self.writer.payload(request_id, traced, body)


class Transport(NamedTuple):
    writer: Callable[[Endpoint, str, Api, float], Writer]
    """Takes the route's path, and the timeout in seconds."""
    reply: Callable[[Api, bool], Reply]
    """Takes whether to keep the reply's last message."""


def transport_of(endpoint: Endpoint) -> Transport:
    if not endpoint.is_grpc:
        return Transport(HttpWriter, HttpReply)
    from harness.generator.grpc.call import GrpcReply, GrpcWriter

    return Transport(GrpcWriter, GrpcReply)
