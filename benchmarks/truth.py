"""A fast OpenAI-compatible server that records its own timing, as ground truth for load testers. Linux only.

It measures from the kernel's timestamp on a request to just before it writes a token. Its own delays are therefore part
of the ground truth, and never count as a load tester's error. `GET /truth` returns the figures since the last call. The
server listens on loopback, prints its URL, and exits when its standard input closes.

    python benchmarks/truth.py TTFT_MS ITL_MS
"""

import gc
import heapq
import json
import os
import resource
import select
import socket
import statistics
import struct
import sys
from array import array
from time import time

import httptools
import msgspec

SO_TIMESTAMPNS = 35
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class Body(msgspec.Struct):
    stream: bool = False
    max_tokens: int = 16
    max_completion_tokens: int | None = None


def whole(value: object) -> bytes:
    body = json.dumps(value).encode()
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def event(value: object) -> bytes:
    data = b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())
    return b"%x\r\n%s\r\n" % (len(data), data)


def writes(chat: bool, stream: bool, tokens: int) -> list[bytes]:
    """Return the bytes to write at each token's time. A reply that is not streamed is one write, at the last token."""
    kind = ("chat.completion.chunk" if stream else "chat.completion") if chat else "text_completion"
    envelope = {"id": "cmpl-1", "object": kind, "created": 0, "model": "truth"}
    usage = {"usage": {"prompt_tokens": 32, "completion_tokens": tokens, "total_tokens": 32 + tokens}}

    def message(text: str, finish_reason: str | None) -> dict[str, object]:
        content = {"delta" if stream else "message": {"role": "assistant", "content": text}} if chat else {"text": text}
        return envelope | {"choices": [{"index": 0, **content, "finish_reason": finish_reason}]}

    if not stream:
        return [whole(message(" the" * tokens, "length") | usage)]
    ending = event(envelope | {"choices": []} | usage) + event(b"[DONE]") + b"0\r\n\r\n"
    return [event(message(" the", None))] * (tokens - 1) + [event(message(" the", "length")) + ending]


class Server:
    def __init__(self, ttft_s: float, itl_s: float) -> None:
        self.ttft_s, self.itl_s = ttft_s, itl_s
        self.timers: list[tuple[float, int, Client]] = []
        self.replies: dict[tuple[bool, bool, int], list[bytes]] = {}
        self.in_flight = 0
        self.reset()

    def reset(self) -> None:
        self.arrivals_s, self.ttfts_s, self.latencies_s, self.peak_in_flight = array("d"), array("d"), array("d"), 0

    def truth(self) -> dict[str, object]:
        arrivals_s = self.arrivals_s
        figures = {
            "requests": len(arrivals_s),
            "rps": len(arrivals_s) / (max(arrivals_s) - min(arrivals_s)) if len(arrivals_s) > 1 else None,
            "ttft_ms": statistics.median(self.ttfts_s) * 1000 if self.ttfts_s else None,
            "latency_ms": statistics.median(self.latencies_s) * 1000 if self.latencies_s else None,
            "peak_in_flight": self.peak_in_flight,
        }
        self.reset()
        return figures

    def serve(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Accepted sockets inherit both options.
        listener.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        poll, clients, timers = select.epoll(), {}, self.timers
        poll.register(listener, select.EPOLLIN)
        poll.register(0, select.EPOLLIN)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        while True:
            for descriptor, _ in poll.poll(max(0, timers[0][0] - time()) if timers else -1):
                if descriptor == 0:
                    os._exit(0)
                if descriptor == listener.fileno():
                    connection = listener.accept()[0]
                    clients[connection.fileno()] = Client(self, connection)
                    poll.register(connection, select.EPOLLIN)
                elif not clients[descriptor].read():
                    clients.pop(descriptor).connection.close()
            now_s = time()
            while timers and timers[0][0] <= now_s:
                heapq.heappop(timers)[2].write()


class Client:
    def __init__(self, server: Server, connection: socket.socket) -> None:
        self.server, self.connection = server, connection
        self.parser = httptools.HttpRequestParser(self)
        self.url = self.body = b""

    def read(self) -> bytes:
        try:
            data, ancillary, _, _ = self.connection.recvmsg(65_536, 32)
        except OSError:
            return b""
        seconds, nanoseconds = struct.unpack("ll", ancillary[0][2]) if ancillary else (time(), 0)
        self.read_s = seconds + nanoseconds * 1e-9
        self.is_load = b"x-request-id: preflight" not in data
        self.parser.feed_data(data)
        return data

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        server, url, body, self.url, self.body = self.server, self.url, self.body, b"", b""
        if not body:
            self.connection.sendall(whole(server.truth() if url == b"/truth" else {"data": [{"id": "truth"}]}))
            return
        request = msgspec.json.decode(body, type=Body)
        key = (b"chat" in url, request.stream, request.max_completion_tokens or request.max_tokens)
        if key not in server.replies:
            server.replies[key] = writes(*key)
        self.arrived_s, self.writes, self.written = self.read_s, server.replies[key], 0
        if self.is_load:
            server.arrivals_s.append(self.arrived_s)
        server.in_flight += 1
        server.peak_in_flight = max(server.peak_in_flight, server.in_flight)
        if request.stream:
            self.connection.sendall(STREAM_HEAD)
        self.due_s = self.arrived_s + server.ttft_s + server.itl_s * (key[2] - len(self.writes))
        heapq.heappush(server.timers, (self.due_s, id(self), self))

    def write(self) -> None:
        server = self.server
        if not self.written:
            server.ttfts_s.append(time() - self.arrived_s)
        self.written += 1
        if self.written == len(self.writes):
            server.latencies_s.append(time() - self.arrived_s)
            server.in_flight -= 1
        else:
            self.due_s += server.itl_s
            heapq.heappush(server.timers, (self.due_s, id(self), self))
        try:  # noqa: SIM105 (suppress costs more than the write's share of Python)
            self.connection.send(self.writes[self.written - 1])
        except OSError:
            pass


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()
    Server(float(sys.argv[1]) / 1000, float(sys.argv[2]) / 1000).serve()
