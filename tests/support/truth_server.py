"""An OpenAI-compatible server whose timing is set by flags, and which counts what really happened.

It shares no code with the product. `GET /truth` gives its own view. It listens on loopback, prints its URL, and
exits when its standard input closes.
"""

import argparse
import asyncio
import json
import os
import ssl
import time

QUIRKS = ["role-first", "bundled", "no-usage", "error-in-stream", "cut", "overload", "close", "echo-key", "hang"]
QUIRKS += ["silent-close", "buffered", "two-models", "short"]
FAULTS = ["reset", "limited", "shed-in-stream", "garbage", "endless", "heartbeats", "huge", "bad-tls"]


class Server:
    def __init__(self, options):
        self.options, self.quirks = options, set(options.quirk)
        self.arrivals_s, self.ttft_ms, self.latency_ms, self.bodies = [], [], [], []
        self.peers, self.headers = {}, {}
        self.connections_before_load = 0
        self.connections = self.failed = self.in_flight = self.peak_in_flight = 0

    async def serve(self, reader, writer):
        self.connections += 1
        self.peers[writer.get_extra_info("peername")[0]] = True
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                method, path, _ = first.split()
                if method == "GET":
                    self.look_up(path, writer)
                elif not await self.complete(path, headers, json.loads(body), writer):
                    break
        except (asyncio.IncompleteReadError, OSError):
            pass
        writer.close()

    def look_up(self, path, writer):
        if path == "/truth":
            self.reply(
                writer, 200, {key: value for key, value in vars(self).items() if key not in ("options", "quirks")}
            )
        elif path == "/v1/models":
            self.reply(writer, 200, {"data": [{"id": "truth"}] + [{"id": "other"}] * ("two-models" in self.quirks)})
        else:
            self.reply(writer, 404, {})

    def reply(self, writer, status, value):
        body = json.dumps(value).encode()
        writer.write(
            b"HTTP/1.1 %d -\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % (status, len(body))
            + body
        )

    async def complete(self, path, headers, body, writer):
        """Returns whether to keep the connection."""
        options = self.options
        # The preflight request is not part of the load, so it is not counted.
        if headers.get("x-request-id", "").startswith("preflight"):
            self.reply(writer, 200, {"choices": [{"text": "a"}]})
            return True
        self.arrivals_s.append(time.monotonic())
        self.bodies.append(body)
        self.connections_before_load = self.connections_before_load or self.connections
        self.headers = headers
        if options.stall_s and self.arrivals_s[-1] - self.arrivals_s[0] >= options.stall_at_s:
            time.sleep(options.stall_s)  # The whole server freezes, once.
            options.stall_s = 0
        unlucky = len(self.arrivals_s) % 4 == 0
        self.failed += unlucky and bool(self.quirks & {"overload", "cut", "error-in-stream", "hang"})
        if "echo-key" in self.quirks:
            self.reply(
                writer, 401, {"error": {"message": f"\x1b[31m<b>bad</b> | key {headers['authorization'][7:]} {body}"}}
            )
            return True
        if unlucky and "overload" in self.quirks:
            self.reply(writer, 503, {"error": {"message": "queue full"}})
            return True
        if unlucky and self.quirks & set(FAULTS):
            return await self.misbehave(writer)
        if unlucky and "hang" in self.quirks:
            await asyncio.sleep(60)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            return await self.generate("chat" in path, body, writer, unlucky)
        finally:
            self.in_flight -= 1

    async def misbehave(self, writer):
        [fault] = self.quirks
        if fault == "limited":
            self.reply(writer, 429, {"error": {"message": "slow down"}})
        elif fault == "garbage":
            writer.write(b"SSH-2.0-OpenSSH\r\n")
        elif fault == "bad-tls":
            os.write(writer.get_extra_info("socket").fileno(), b"\x17\x03\x03\x00\x20" + b"?" * 32)
        elif fault != "reset":
            kind = b"application/json" if fault == "huge" else b"text/event-stream"
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: %s\r\n\r\n" % kind)
            if fault == "shed-in-stream":
                writer.write(b'data: {"error": {"message": "full", "code": 503}}\n\ndata: [DONE]\n\n')
                return False
            pieces = {"endless": b'data: {"choices": [{"text": "a"}]}\n\n', "heartbeats": b":\n\n"}
            while True:
                writer.write(pieces.get(fault, b" " * 2**23))
                await writer.drain()
                await asyncio.sleep(0.02)
        return False

    async def generate(self, chat, body, writer, unlucky):
        options, started_s = self.options, time.monotonic()
        tokens = 2 if "short" in self.quirks else body["max_tokens"]
        usage = {"prompt_tokens": len((body["messages"][0]["content"] if chat else body["prompt"]).split())}
        usage = None if "no-usage" in self.quirks else {**usage, "completion_tokens": tokens}

        async def until_token(index):
            await asyncio.sleep(started_s + (options.ttft_ms + options.itl_ms * index) / 1000 - time.monotonic())
            return (time.monotonic() - started_s) * 1000

        if not body["stream"]:
            self.latency_ms.append(await until_token(tokens - 1))
            content = {"message": {"content": " a" * tokens}} if chat else {"text": " a" * tokens}
            self.reply(writer, 200, {"choices": [{**content, "finish_reason": "length"}], "usage": usage})
            return True

        held = []

        def event(value):
            data = b"data: %s\n\n" % (value if isinstance(value, bytes) else json.dumps(value).encode())
            (held.append if "buffered" in self.quirks else writer.write)(b"%x\r\n%s\r\n" % (len(data), data))

        closing = b"connection: close\r\n" if "close" in self.quirks else b""
        writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n%s\r\n" % closing
        )
        if "role-first" in self.quirks:
            event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        bundle = 4 if "bundled" in self.quirks else 1
        for index in range(0, tokens, bundle):
            elapsed_ms = await until_token(index)
            self.ttft_ms += [elapsed_ms] * (index == 0)
            content = {"delta": {"content": " a" * bundle}} if chat else {"text": " a" * bundle}
            event({"choices": [{**content, "finish_reason": "length" if index + bundle >= tokens else None}]})
            if unlucky and "cut" in self.quirks:
                return False
            if unlucky and "error-in-stream" in self.quirks:
                event({"error": {"message": "engine died"}})
                break
        else:
            self.latency_ms.append(elapsed_ms)
            event({"choices": [], "usage": usage})
        event(b"[DONE]")
        writer.write(b"".join(held) + b"0\r\n\r\n")
        return not self.quirks & {"close", "silent-close"}


async def main(options):
    tls = None
    if options.pem:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(options.pem)
    listener = await asyncio.start_server(Server(options).serve, options.host, 0, backlog=4096, ssl=tls)
    asyncio.get_running_loop().add_reader(0, os._exit, 0)
    print(f"{'https' if tls else 'http'}://{options.host}:{listener.sockets[0].getsockname()[1]}", flush=True)
    await asyncio.sleep(900)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--host", default="127.0.0.1")
    flags.add_argument("--ttft-ms", type=float, default=20)
    flags.add_argument("--itl-ms", type=float, default=5)
    flags.add_argument("--stall-at-s", type=float, default=0)
    flags.add_argument("--stall-s", type=float, default=0)
    flags.add_argument("--quirk", action="append", choices=QUIRKS + FAULTS, default=[])
    flags.add_argument("--pem", help="a key and certificate: serve HTTPS")
    asyncio.run(main(flags.parse_args()))
