"""The least that grpcio or h2 must do to send an open loop under gevent, for `grpc_accuracy.py`.

    python benchmarks/grpc_libraries.py grpcio|h2 URL RATE SECONDS

Both get one ready-made request, the generator's own timer, and one connection. Neither writes a record.
"""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import json
import random
import socket
import statistics
import sys
from collections.abc import Callable
from time import monotonic, process_time
from urllib.parse import urlsplit

import gevent

from harness.generator.clock import Alarm

METHOD, BODY = "/inference.GRPCInferenceService/ModelInfer", bytes(64)
Send = Callable[[float], object]
latencies_s: list[float] = []


def with_grpcio(address: str) -> Send:
    import grpc
    import grpc.experimental.gevent

    grpc.experimental.gevent.init_gevent()
    call = grpc.insecure_channel(address).unary_unary(METHOD)
    call(BODY)

    def send(due_s: float) -> None:
        call(BODY, timeout=120, metadata=[("x-request-id", str(due_s))])
        latencies_s.append(monotonic() - due_s)

    return lambda due_s: gevent.spawn(send, due_s)


def with_h2(address: str) -> Send:
    import h2.config
    import h2.connection
    import h2.events

    host, _, port = address.partition(":")
    connection, started_s = socket.create_connection((host, int(port))), {}
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    unchecked = dict.fromkeys(
        ["validate_inbound_headers", "validate_outbound_headers", "normalize_outbound_headers"], False
    )
    http2 = h2.connection.H2Connection(h2.config.H2Configuration(**unchecked))
    http2.initiate_connection()
    http2.increment_flow_control_window(2**30)
    headers = [(":method", "POST"), (":scheme", "http"), (":path", METHOD), (":authority", address), ("te", "trailers")]
    headers += [("grpc-timeout", "120S"), ("content-type", "application/grpc")]

    def read() -> None:
        while data := connection.recv(65_536):
            read_s = monotonic()
            ended = [each for each in http2.receive_data(data) if isinstance(each, h2.events.StreamEnded)]
            latencies_s.extend(read_s - started_s.pop(each.stream_id) for each in ended)

    def send(due_s: float) -> None:
        started_s[stream := http2.get_next_available_stream_id()] = due_s
        http2.send_headers(stream, [*headers, ("x-request-id", f"trial-{stream}")])
        http2.send_data(stream, len(BODY).to_bytes(5) + BODY, end_stream=True)
        connection.send(http2.data_to_send())

    gevent.spawn(read)
    return send


def main(library: str, url: str, rate: float, seconds: float) -> None:
    send = {"grpcio": with_grpcio, "h2": with_h2}[library](urlsplit(url).netloc)
    began_s, began_cpu_s, sent = monotonic(), process_time(), []

    def ring() -> None:
        sent.append(send(due_s := alarm.at_s))
        alarm.set(due_s + random.expovariate(rate)) if monotonic() < began_s + seconds else alarm.close()

    (alarm := Alarm(ring)).set(began_s)
    gevent.sleep(seconds)
    cpu_fraction = (process_time() - began_cpu_s) / (monotonic() - began_s)
    while len(latencies_s) < len(sent) and monotonic() < began_s + 4 * seconds:
        gevent.sleep(0.05)
    print(json.dumps({"latency_ms": 1000 * statistics.median(latencies_s), "cpu_fraction": cpu_fraction}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), float(sys.argv[4]))
