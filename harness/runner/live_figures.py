"""A running trial's figures, from the ends of the files that it is writing.

This shares a core with the load generator, so it counts bytes, and parses only the latest few records.
"""

import time
from collections import deque

import msgspec
import numpy as np
from msgspec import Struct

from harness.report.text import number
from harness.runner.tail import Tail
from harness.store.folder import TrialFolder
from harness.store.histogram import exact_percentile
from harness.traffic.schedule import SCHEDULE_ROW
from harness.traffic.workload import Workload

PARSED_BYTES = 2**15
RECENT = 500
SILENT_S = 3


class _Request(Struct):
    due_s: float
    ended_s: float
    error: str | None


class _Batch(Struct):
    requests: list[str]


class LiveFigures:
    def __init__(self, folder: TrialFolder, workload: Workload) -> None:
        self._requests, self._batches = Tail(folder.lines_path("requests")), Tail(folder.lines_path("batches"))
        self._concurrency = workload.concurrency
        self._due_s = np.fromfile(folder.schedule_path, SCHEDULE_ROW)["due_s"][:: workload.inputs_per_request].copy()
        self._zero_s = self._heard_s = np.inf
        self._ended = self._ok = 0
        self._counts = deque([(time.monotonic(), 0)], maxlen=5)
        self._latencies_ms: deque[float] = deque(maxlen=RECENT)
        self._sizes: deque[int] = deque(maxlen=RECENT)

    def update(self) -> None:
        now_s, lines = time.monotonic(), self._requests.new_lines()
        self._heard_s = now_s if lines else self._heard_s
        self._ended += lines.count(b"\n")
        self._ok += lines.count(b',"error":null')
        self._counts.append((now_s, self._ok))
        latest = lines[lines.rfind(b"\n", 0, max(0, len(lines) - PARSED_BYTES)) + 1 :]
        for request in msgspec.json.Decoder(_Request).decode_lines(latest):
            self._zero_s = min(self._zero_s, now_s - request.ended_s)
            self._last_end_s = request.ended_s
            if not request.error:
                self._latencies_ms.append((request.ended_s - request.due_s) * 1000)
        batches = msgspec.json.Decoder(_Batch).decode_lines(self._batches.new_lines(PARSED_BYTES))
        self._sizes.extend(len(batch.requests) for batch in batches)
        # Records arrive in batches, so while they keep arriving the count is exact only at the last record's time.
        if self._ended:
            at_s = self._last_end_s if lines else now_s - self._zero_s
            self._in_flight = self._concurrency or max(0, int(np.searchsorted(self._due_s, at_s)) - self._ended)

    def __str__(self) -> str:
        if not self._ended:
            return "no reply yet"
        (then_s, before), (now_s, ok) = self._counts[0], self._counts[-1]
        p50, p99 = (number(exact_percentile(np.sort(self._latencies_ms), percent)) for percent in (50, 99))
        figures = [
            f"{number((ok - before) / (now_s - then_s))}/s",
            f"{self._in_flight:,} in flight",
            f"latency p50 {p50} p99 {p99} ms",
        ]
        figures.append(f"{self._ended - ok:,} failed")
        if self._in_flight and (silent_s := now_s - self._heard_s) > max(
            SILENT_S, 2 * max(self._latencies_ms, default=0) / 1000
        ):
            figures.insert(0, f"NO REPLY for {silent_s:.0f} s")
        return ", ".join(figures + ([f"batch {np.mean(self._sizes):.1f}"] if self._sizes else []))
