"""A small standalone batching server. It serves a batch log, so that batchlens can break down its latency in full.

    python small_batcher.py PORT WAIT_MS

It needs only the standard library. The lines marked `log` are all the code that the batch log needs.
"""

import json
import queue
import sys
import threading
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

MAX_BATCH_SIZE = 16

waiting: queue.Queue[tuple[str, float, str, Future[int]]] = queue.Queue()
log: list[dict[str, object]] = []  # A long-running server should drop old records, and report their number as `missed`.


def run_batches(wait_s: float) -> None:
    while True:
        batch = [waiting.get()]
        while len(batch) < MAX_BATCH_SIZE:
            try:
                batch.append(waiting.get(timeout=max(0, batch[0][1] + wait_s - time.monotonic())))
            except queue.Empty:
                break
        start_s = time.monotonic()
        time.sleep(0.004 + 0.0005 * len(batch))  # This stands in for the model's forward pass.
        end_s = time.monotonic()
        log.append(
            {"type": "batch", "start_s": start_s, "end_s": end_s, "requests": [each[0] for each in batch]}
        )  # log
        for request_id, arrived_s, text, result in batch:
            log.append({"type": "visit", "id": request_id, "arrived_s": arrived_s, "last_output_s": end_s})  # log
            result.set_result(len(text))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        text = json.loads(self.rfile.read(int(self.headers["content-length"])))["text"]
        result: Future[int] = Future()
        waiting.put((self.headers.get("x-request-id", ""), time.monotonic(), text, result))
        self.reply(200, {"score": result.result()})

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path != "/telemetry":
            return self.reply(200 if url.path == "/health" else 404, {})
        query = {name: int(values[0]) for name, values in parse_qs(url.query).items()}  # log (from here on)
        cursor = query.get("cursor", 0)
        records = log[cursor : cursor + query.get("limit", 10_000)]
        return self.reply(
            200, {"format": 1, "records": records, "next_cursor": cursor + len(records), "end_cursor": len(log)}
        )

    def reply(self, status: int, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response_only(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    threading.Thread(target=run_batches, args=[float(sys.argv[2]) / 1000], daemon=True).start()
    ThreadingHTTPServer.request_queue_size = 1024
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
