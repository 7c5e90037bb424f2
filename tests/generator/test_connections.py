"""Connection reuse, against servers that close, or fail to close, at awkward moments."""

import socketserver
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support.commands import bench
from tests.support.replies import DONE, HEAD, delta
from tests.support.streams import END, chunk

pytestmark = pytest.mark.load
REPLY = HEAD + chunk(delta("stop", content="a")) + chunk(DONE)


@contextmanager
def server(answer):
    """`answer` gets the socket and the number of earlier requests on it, and returns whether to keep it open."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with suppress(OSError):
                for number in range(10_000):
                    first, *lines = list(iter(lambda: self.rfile.readline().strip(), b"")) or [b""]
                    if not first.startswith(b"POST"):
                        return self.wfile.write(b"HTTP/1.1 404 -\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
                    headers = dict(line.lower().split(b": ", 1) for line in lines)
                    self.rfile.read(int(headers[b"content-length"]))
                    if not headers[b"x-request-id"].startswith(b"preflight"):
                        seen.append((self.client_address, first.split()[1].decode()))
                    if not answer(self.connection, number):
                        break
            return None

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as listener:
        listener.daemon_threads = True
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{listener.server_address[1]}", seen
        listener.shutdown()


def test_a_request_that_meets_a_closing_connection_is_sent_again(tmp_path):
    with server(lambda socket, earlier: not earlier and not socket.sendall(REPLY + END)) as (url, seen):
        run = bench(f"run {url} --model m --rate 30 --requests 60", tmp_path)
    resent = run.table("requests").was_resent.sum()
    assert run.result["errors"] == {}
    assert resent == len(seen) - 60 > 0
    assert "resent" in run.problems


def test_a_server_that_drops_every_request_still_fails_them(tmp_path):
    with server(lambda socket, earlier: False) as (url, seen):
        run = bench(f"run {url} --model m --rate 30 --requests 20", tmp_path)
    assert run.result["errors"] == {"reset": 20}
    assert len(seen) <= 40


def test_one_user_keeps_one_connection_however_slow_the_replies(tmp_path):
    with server(lambda socket, earlier: not (time.sleep(2.1) or socket.sendall(REPLY + END))) as (url, seen):
        bench(f"run {url} --model m --concurrency 1 --requests 3", tmp_path)
    assert len(seen) == 3
    assert len({address for address, _ in seen}) == 1


def test_a_request_ends_at_done_even_if_the_body_does_not(tmp_path):
    with server(lambda socket, earlier: not socket.sendall(REPLY)) as (url, _):
        run = bench(f"run {url} --model m --concurrency 1 --requests 20 --timeout 20", tmp_path)
    assert run.result["requests"]["ok"] == 20
    assert run.table("requests").ended_s.max() < 10


def test_a_query_is_sent_as_given_and_its_key_is_not_stored(tmp_path):
    path = "/openai/deployments/d/chat/completions?api-version=2024-10-21&key=hunter2%2Bhunter2"
    with server(lambda socket, earlier: not socket.sendall(REPLY + END)) as (url, seen):
        run = bench(f"run '{url}{path}' --model m --rate 30 --requests 5", tmp_path)
    assert {each for _, each in seen} == {path}
    assert run.result["target"].endswith("?api-version=2024-10-21&key=...")
    assert "hunter2" not in run.stdout + run.stderr
    assert [each for each in run.folder.rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()] == []
