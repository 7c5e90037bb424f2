"""A malformed, oversized or slow request gets a 4xx status or a closed connection, and the server keeps serving."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.support.commands import serving

pytestmark = pytest.mark.load

POST = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n"
GOOD = POST + b'content-length: 15\r\n\r\n{"prompt": "a"}'
CLOSED = None
CASES = {
    "not HTTP": ([b"\x16\x03\x01\x02\x00\xff" * 20], 400),
    "two lengths": ([POST + b"content-length: 1\r\ncontent-length: 2\r\n\r\nab"], 400),
    "a bad chunk": ([POST + b"transfer-encoding: chunked\r\n\r\nzz\r\n"], 400),
    "deep JSON": ([POST + b'content-length: 100005\r\n\r\n{"a":' + b"[" * 100_000], 400),
    "a huge body": ([POST + b"content-length: 5000000\r\n\r\n" + b" " * 5_000_000], 413),
    "an endless header": ([POST + b"x: " + b"a" * 2**24], CLOSED),
    "silence": ([], CLOSED),
    "half a head": ([POST], CLOSED),
    "half a body": ([GOOD[:-3]], CLOSED),
    "a byte at a time": ([bytes([each]) for each in GOOD], CLOSED),
    "a pause, and no more": ([GOOD[:20], GOOD[20:]], 200),
}


def status_of(url, parts):
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection, suppress(ConnectionError):
        for part in parts:
            connection.sendall(part)
            time.sleep(0.5)
        if reply := connection.recv(100):
            return int(reply.split()[1])
    return CLOSED


def assert_one_reply_to_a_request_and_a_half(url):
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection, suppress(ConnectionError):
        connection.sendall(GOOD + GOOD[:-3])
        assert connection.makefile("rb").read().count(b"HTTP/1.1 ") == 1


def test_bad_and_slow_requests_are_rejected_but_a_slow_response_is_not_cut_off():
    with (
        serving("dynamic:model=synthetic,max_wait_ms=0") as url,
        serving("none:model=synthetic,fixed_ms=17000") as slow,
    ):
        with ThreadPoolExecutor(len(CASES) + 2) as pool:
            pipelined = pool.submit(assert_one_reply_to_a_request_and_a_half, url)
            patient = pool.submit(status_of, slow, [GOOD])
            statuses = dict(zip(CASES, pool.map(lambda case: status_of(url, case[0]), CASES.values()), strict=True))
        assert statuses == {name: status for name, (_, status) in CASES.items()}
        pipelined.result()
        assert patient.result() == 200
        assert status_of(url, [GOOD]) == 200


def test_a_client_that_awaits_100_continue_or_pipelines_gets_every_reply():
    head, body = GOOD.split(b"\r\n\r\n")
    with (
        serving("none:model=synthetic") as url,
        socket.create_connection(("127.0.0.1", httpx.URL(url).port), 30) as connection,
    ):
        connection.sendall(head + b"\r\nexpect: 100-continue\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body + GOOD + head + b"\r\nconnection: close\r\n\r\n" + body)
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 3
