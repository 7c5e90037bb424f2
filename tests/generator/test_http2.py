"""Our side of HTTP/2, against the h2 library as the server. h2 raises an error at any breach of the protocol."""

import os

import h2.config
import h2.connection
import h2.events
import pytest
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame
from hypothesis import given
from hypothesis import strategies as st

from harness.apis.endpoint import Endpoint
from harness.generator.grpc.call import GrpcReply, GrpcWriter
from harness.generator.grpc.http2 import Http2
from tests.support.replies import api_for

HEADERS = [(":status", "200"), ("content-type", "application/grpc")]
OUTPUT = b"\0\0\0\0\2\x2a\0"


class Pair:
    def __init__(self, **settings):
        self.client, self.server = Http2(), h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
        self.server.initiate_connection()
        self.server.update_settings({SettingCodes[name.upper()]: value for name, value in settings.items()})
        self.stream = -1

    def request(self, body=b"x", **headers):
        """Return the headers and the body that the server got."""
        writer = GrpcWriter(Endpoint(origin="grpc://host", headers=headers), "/a/b", None, 1.5)
        self.client.start(writer.payload("id", {}, body))
        self.stream += 2
        self.reply, events = GrpcReply(api_for("kserve-grpc")), []
        while data := self.client.take_outgoing():
            for event in self.server.receive_data(data):
                events.append(event)
                if isinstance(event, h2.events.DataReceived):
                    self.server.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            self.deliver()
        assert any(isinstance(each, h2.events.StreamEnded) for each in events)
        [head] = (dict(each.headers) for each in events if isinstance(each, h2.events.RequestReceived))
        return head, b"".join(each.data for each in events if isinstance(each, h2.events.DataReceived))

    def answer(self, body=OUTPUT, trailers=(("grpc-status", "0"),), headers=HEADERS, read_bytes=2**16):
        self.server.send_headers(self.stream, headers)
        for start in range(0, len(body), 16_000):
            self.server.send_data(self.stream, body[start : start + 16_000], pad_length=3)
        self.server.send_headers(self.stream, trailers, end_stream=True)
        self.deliver(read_bytes)
        return self.reply.fault and self.reply.fault.cause

    def deliver(self, read_bytes=2**16):
        data = self.server.data_to_send()
        for start in range(0, len(data), read_bytes):
            if piece := self.client.feed(data[start : start + read_bytes]):
                self.reply.feed(piece, 1)


@pytest.mark.parametrize("settings", [{}, {"header_table_size": 0, "max_concurrent_streams": 1}])
def test_large_requests_and_headers_arrive_whole_one_after_another(settings):
    pair = Pair(**settings)
    for size in (0, 16_379, 300_000, 5):
        headers, body = pair.request(sent := os.urandom(size), Token="k" * 20_000)
        assert body == size.to_bytes(5) + sent
        assert (headers[b"token"], headers[b"grpc-timeout"]) == (b"k" * 20_000, b"1500m")
        assert pair.answer() is None
        assert pair.client.is_ready


@pytest.mark.parametrize("read_bytes", [1, 7, 2**16])
def test_a_reply_reads_the_same_however_it_is_cut(read_bytes):
    (pair := Pair()).request()
    pair.server.ping(b"12345678")
    trailers = [("grpc-status", "8"), ("grpc-message", "too%20many %C3%A9"), ("more", os.urandom(12_000).hex())]
    assert pair.answer(b"", trailers, read_bytes=read_bytes) == "grpc_resource_exhausted"
    assert pair.reply.fault.message == "too many é"
    [ack] = pair.server.receive_data(pair.client.take_outgoing())
    assert ack.ping_data == b"12345678"


@pytest.mark.slow
def test_a_connection_never_runs_out_of_window():
    pair = Pair()
    for _ in range(20):
        pair.request()
        pair.answer(bytes(2**20))
    assert pair.server.outbound_flow_control_window > 2**31 - 2**24


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"body": OUTPUT[:-1]}, "cut_stream"),
        ({"trailers": [("other", "0")]}, "cut_stream"),
        ({"trailers": [("grpc-status", "14")]}, "grpc_unavailable"),
        ({"trailers": [("grpc-status", "99")]}, "grpc_unknown"),
        ({"body": b""}, "empty_reply"),
        ({"body": b"\1" + OUTPUT[1:]}, "malformed_reply"),
        ({"body": b"\0\0\0\0\1\xff"}, "malformed_reply"),
        ({"headers": [(":status", "502")], "trailers": [("a", "b")]}, "http_502"),
        ({"headers": [(":status", "200")], "trailers": [("a", "b")]}, "malformed_reply"),
    ],
)
def test_only_a_whole_message_with_a_good_status_is_a_success(answer, cause):
    (pair := Pair()).request()
    assert pair.answer(**answer) == cause


def test_a_refused_stream_is_shed():
    (pair := Pair()).request()
    pair.server.reset_stream(1, 7)
    pair.deliver()
    assert pair.reply.fault.cause == "grpc_unavailable"


def test_a_graceful_shutdown_lets_a_begun_request_end_and_tells_of_an_ignored_one():
    (pair := Pair()).request()
    assert pair.client.feed(GoAwayFrame(last_stream_id=1).serialize()) is None
    assert pair.answer() is None
    assert not pair.client.is_ready
    (pair := Pair()).request()
    assert pair.client.feed(GoAwayFrame(last_stream_id=0).serialize()).was_ignored


@given(st.lists(st.tuples(st.integers(0, 10), st.integers(0, 255), st.integers(0, 1), st.binary(max_size=12))))
def test_no_frame_raises_an_error(frames):
    (pair := Pair()).request()
    for kind, flags, stream, payload in frames:
        frame = len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload
        if piece := pair.client.feed(frame):
            pair.reply.feed(piece, 1)
    assert not pair.reply.ended or pair.reply.fault
