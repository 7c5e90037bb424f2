"""Lets any Python server write a batch log, which `bench --batch-log FILE` reads to split each request's latency.

    log = BatchLogger("batches.jsonl")

    arrival = arrived(request.headers.get("x-request-id"))   # in the handler; pass it along with the input
    with log.batch(arrivals):                                # in the batch function
        outputs = model(inputs)

This file needs only the standard library, so you can copy it into your server. Several processes may share one log.
"""

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

Arrival = tuple[str, float]
"""A request's id, and the time at which it arrived on the machine's monotonic clock."""

MAX_BYTES = 256 * 2**20
PAGE_RECORDS = 2000


def arrived(request_id: str | None) -> Arrival:
    """Note that a request has arrived. `bench` sends each request's id in the header `X-Request-ID`."""
    return request_id or "", time.monotonic()


class BatchLogger:
    def __init__(self, path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> None:
        """The file is emptied whenever it passes `max_bytes`."""
        self.path = Path(path)
        self._max_bytes = max_bytes
        self.path.touch()

    @contextmanager
    def batch(self, arrivals: Iterable[Arrival], **fields: object) -> Iterator[None]:
        """Log the enclosed code as one batch that answers these requests.

        `fields` are optional fields of a batch record, such as `max_size`. On a GPU, wait for the outputs inside the
        block.
        """
        members = list(arrivals)
        worker = threading.get_native_id()
        outcome = "step_failed"
        start_s = time.monotonic()
        try:
            yield
            outcome = "ok"
        finally:
            end_s = time.monotonic()
            batch = {"type": "batch", "start_s": start_s, "end_s": end_s, "requests": [name for name, _ in members]}
            visit = {"type": "visit", "last_output_s": end_s, "worker": worker, "outcome": outcome}
            visits = [visit | {"id": name, "arrived_s": at_s} for name, at_s in dict(members).items()]
            self.write([batch | {"worker": worker} | fields, *visits])

    def write(self, records: Iterable[dict[str, Any]]) -> None:
        """Append records in one write, so that those of several processes do not mix."""
        with self.path.open("ab", buffering=0) as file:
            if file.tell() > self._max_bytes:
                file.truncate(0)
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())

    def page(self, cursor: int = 0, limit: int = PAGE_RECORDS) -> dict[str, Any]:
        """The reply to `GET /telemetry`, for a server whose file `bench` cannot reach."""
        return read_page(self.path, cursor, limit)


def read_page(path: Path, cursor: int, limit: int = PAGE_RECORDS) -> dict[str, Any]:
    """Read a page of the log, whose cursors are positions in the file. A line that is still being written is left."""
    with path.open("rb") as file:
        end_cursor = file.seek(0, os.SEEK_END)
        file.seek(max(0, cursor - 1))
        was_emptied = cursor > 0 and file.read(1) != b"\n"
        start = file.seek(0 if was_emptied else max(0, cursor))
        lines = [line for line in islice(file, max(0, min(limit, PAGE_RECORDS))) if line.endswith(b"\n")]
    return {
        "format": 1,
        "records": list(map(json.loads, lines)),
        "next_cursor": start + sum(map(len, lines)),
        "end_cursor": end_cursor,
        "missed": int(was_emptied),
    }
