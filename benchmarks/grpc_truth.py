"""A fast KServe gRPC server that records its own timing, as `truth.py` does for HTTP. Linux only.

It has just enough of HTTP/2 for small requests. It prints its URL, answers each line on its standard input with the
figures since the last, and exits when that closes.

    python benchmarks/grpc_truth.py LATENCY_MS
"""

import gc
import json
import os
import select
import socket
import statistics
import struct
import sys
from collections import deque
from contextlib import suppress
from time import time

import hpack
from tritonclient.grpc import service_pb2 as messages
from truth import SO_TIMESTAMPNS

HEAD = struct.Struct(">IBI")
REPLIES = {
    b"ModelInfer": messages.ModelInferResponse(outputs=[{"name": "Y"}], raw_output_contents=[bytes(16)]),
    b"ModelMetadata": messages.ModelMetadataResponse(inputs=[{"name": "X", "datatype": "FP32", "shape": [-1, 4]}]),
}
BODIES = {method: reply.ByteSize().to_bytes(5) + reply.SerializeToString() for method, reply in REPLIES.items()}


def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class Client:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.data, self.preface = connection, b"", 24
        self.decoder, self.methods = hpack.Decoder(), {}
        encoder, headers = hpack.Encoder(), [(":status", "200"), ("content-type", "application/grpc")]
        # Only the first reply spells its headers out. Later ones refer to the table, as a real server's do.
        self.blocks = [(encoder.encode(headers), encoder.encode([("grpc-status", "0")])) for _ in range(2)]
        connection.sendall(frame(4, 0, 0, b"") + frame(8, 0, 0, (2**30).to_bytes(4)))

    def read(self, due: deque[tuple[float, "Client", int]]) -> bool:
        try:
            data, ancillary, _, _ = self.connection.recvmsg(65_536, 32)
        except OSError:
            return False
        seconds, nanoseconds = struct.unpack("ll", ancillary[0][2]) if ancillary else (time(), 0)
        self.data, self.preface = self.data + data[self.preface :], 0
        while len(self.data) >= 9 and len(self.data) >= (end := 9 + int.from_bytes(self.data[:3])):
            (head, flags, stream), payload, self.data = HEAD.unpack_from(self.data), self.data[9:end], self.data[end:]
            kind = head & 255
            if kind == 1:
                self.methods[stream] = dict(self.decoder.decode(payload, raw=True))[b":path"].rpartition(b"/")[2]
            elif kind == 0 and flags & 1:
                due.append((seconds + nanoseconds * 1e-9, self, stream))
            elif kind in (4, 6) and not flags & 1:
                self.connection.sendall(frame(kind, 1, 0, payload if kind == 6 else b""))
        return bool(data)

    def answer(self, stream: int) -> None:
        headers, trailers = self.blocks.pop(0) if len(self.blocks) > 1 else self.blocks[0]
        body = BODIES.get(self.methods.pop(stream), bytes(5))
        with suppress(OSError):
            self.connection.send(
                frame(1, 4, stream, headers) + frame(0, 0, stream, body) + frame(1, 5, stream, trailers)
            )


def serve(latency_s: float) -> None:
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
    poll, clients, due, latencies_s = select.epoll(), {}, deque(), []
    poll.register(listener, select.EPOLLIN)
    poll.register(0, select.EPOLLIN)
    print(f"grpc://127.0.0.1:{listener.getsockname()[1]}/v2/models/truth", flush=True)
    while True:
        for descriptor, _ in poll.poll(max(0, due[0][0] + latency_s - time()) if due else -1):
            if descriptor == 0 and not os.read(0, 64):
                return
            if descriptor == 0:
                print(json.dumps({"latency_ms": 1000 * statistics.median(latencies_s)}), flush=True)
                latencies_s.clear()
            elif descriptor == listener.fileno():
                connection = listener.accept()[0]
                clients[connection.fileno()] = Client(connection)
                poll.register(connection, select.EPOLLIN)
            elif not clients[descriptor].read(due):
                clients.pop(descriptor).connection.close()
        while due and due[0][0] + latency_s <= time():
            arrived_s, client, stream = due.popleft()
            latencies_s.append(time() - arrived_s)
            client.answer(stream)


if __name__ == "__main__":
    gc.disable()
    serve(float(sys.argv[1]) / 1000)
