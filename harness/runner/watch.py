"""Follows a trial while its load runs: its figures so far, the server's telemetry, and whether to abort it."""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.windows import LONG_S, allowed_fraction
from harness.endpoints.batch_log import BatchLogClient
from harness.endpoints.metrics import Scraper
from harness.endpoints.session import Session
from harness.report.text import number
from harness.servers.catalog import server_named
from harness.store.folder import TrialFolder
from harness.store.histogram import exact_percentile
from harness.store.records import HANG_UPS, RETRIED, TrialInfo
from harness.traffic.schedule import SCHEDULE_ROW
from harness.traffic.workload import Workload

PARSED_BYTES = 2**15
RECENT = 500
SILENT_S = 3
SCRAPES_IN_A_WINDOW, MAX_SCRAPE_GAP_S = 40, 1.5
MEMORY_SAMPLES = 60
EARLIEST_S = 5
"""A trial that is aborted sooner would leave too little to report."""


class _Request(Struct, gc=False):
    phase: str
    due_s: float
    first_output_s: float | None
    last_output_s: float | None
    ended_s: float
    error: str | None

    def misses(self, clause: Clause) -> bool:
        if self.error or clause.metric.name == "error_rate":
            return bool(self.error)
        at_s = self.first_output_s if clause.metric.name == "ttft" else self.last_output_s
        return at_s is not None and (at_s - self.due_s) * 1000 > clause.limit


class _Batch(Struct):
    requests: list[str]


class _Tail:
    """Follows a file of lines while it is being written."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen_bytes = 0

    def new_lines(self, at_most_bytes: int | None = None) -> bytes:
        if not self._path.exists():
            return b""
        with self._path.open("rb") as file:
            start = max(self._seen_bytes, self._path.stat().st_size - at_most_bytes if at_most_bytes else 0)
            file.seek(start)
            data = file.read()
        is_cut = start > self._seen_bytes
        self._seen_bytes = start + data.rfind(b"\n") + 1
        return data[data.find(b"\n") + 1 if is_cut else 0 : data.rfind(b"\n") + 1]


class LiveFigures:
    """This shares a core with the load generator, so it counts bytes, and parses only the latest few records."""

    def __init__(self, folder: TrialFolder, workload: Workload) -> None:
        self._requests = _Tail(folder.lines_path("requests"))
        self._batches = _Tail(folder.lines_path("batches"))
        self._concurrency, self._has_turns = workload.concurrency, workload.has_sessions
        self._due_s = np.fromfile(folder.schedule_path, SCHEDULE_ROW)["due_s"][:: workload.inputs_per_request].copy()
        self._zero_s = self._heard_s = np.inf
        self._ended = self._ok = 0
        self._counts = deque([(time.monotonic(), 0)], maxlen=5)
        self._latencies_ms: deque[float] = deque(maxlen=RECENT)
        self._sizes: deque[int] = deque(maxlen=RECENT)

    def update(self) -> None:
        now_s = time.monotonic()
        lines = self._requests.new_lines()
        self._heard_s = now_s if lines else self._heard_s
        self._ended += lines.count(b"\n") - lines.count(f'"phase":"{RETRIED}"'.encode())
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

    @property
    def slowest_s(self) -> float:
        """The longest latency among the latest replies, or 0 before the first."""
        return max(self._latencies_ms, default=0) / 1000

    def __str__(self) -> str:
        if not self._ended:
            return "no reply yet"
        then_s, before = self._counts[0]
        now_s, ok = self._counts[-1]
        p50, p99 = (number(exact_percentile(np.sort(self._latencies_ms), percent)) for percent in (50, 99))
        figures = [f"{number((ok - before) / (now_s - then_s))}/s"]
        if not self._has_turns:  # The schedule does not say when a later turn was sent.
            figures.append(f"{self._in_flight:,} in flight")
        figures += [f"latency p50 {p50} p99 {p99} ms", f"{self._ended - ok:,} failed"]
        silent_s = now_s - self._heard_s
        if not (self._concurrency or self._has_turns) and self._ended < len(self._due_s):
            silent_s = min(silent_s, now_s - self._zero_s - self._due_s[self._ended])  # It may have been idle.
        if self._in_flight and silent_s > max(SILENT_S, 2 * self.slowest_s):
            figures.insert(0, f"NO REPLY for {silent_s:.0f} s")
        if self._sizes:
            figures.append(f"batch {np.mean(self._sizes):.1f}")
        return ", ".join(figures)


class HoldWatch:
    """Watches unbroken load. A slice has no watch, since the server's figures for broken load would mislead."""

    def __init__(
        self,
        session: Session,
        batch_log: BatchLogClient,
        folder: TrialFolder,
        info: TrialInfo,
        round_s: float,
        clauses: Sequence[Clause],
        requests: int,
    ) -> None:
        """`round_s` is the length of one round, after which a look may end the hold.

        `clauses` may abort the run, in which `requests` are to be measured over all rounds.
        """
        self._round_s = round_s
        self._session, self._batch_log, self._info = session, batch_log, info
        self._scraper = Scraper(session.client, session.metrics, folder.lines_path("metrics"))
        self._requests = _Tail(folder.lines_path("requests"))
        self._allowed = [(each, share * requests) for each in clauses if (share := allowed_fraction(each))]
        self._misses: Counter[str] = Counter()
        self._next_sample_s = 0 if info.timing.duration_s >= LONG_S and info.uses_telemetry else math.inf
        self._scraped_s = -math.inf
        self._gap_after_hang_up_s = server_named(session.metrics.table.name if session.metrics else None).scrape_gap_s
        self._unsearched = _Tail(folder.lines_path("requests"))
        self._has_hang_up = False
        info.device, info.scrapes = batch_log.device, self._scraper.scrapes

    def scrape(self) -> None:
        self._scraper.scrape()
        self._scraped_s = time.monotonic()

    def copy_telemetry(self, may_end_early: bool) -> None:
        """A window that may end at any moment is scraped at every call, unless that would keep abandoned work alive."""
        self._batch_log.catch_up()
        gap_s = 0 if may_end_early else min(self._round_s / SCRAPES_IN_A_WINDOW, MAX_SCRAPE_GAP_S)
        if self._must_keep_quiet():
            gap_s = max(gap_s, self._gap_after_hang_up_s)
        if time.monotonic() >= self._scraped_s + gap_s:
            self.scrape()

    def _must_keep_quiet(self) -> bool:
        """Whether a client has left a server that cannot notice it while it is scraped often."""
        if self._gap_after_hang_up_s and not self._has_hang_up:
            lines = self._unsearched.new_lines()
            self._has_hang_up = any(f',"error":"{cause}"'.encode() in lines for cause in HANG_UPS)
        return self._has_hang_up

    def finish(self) -> None:
        self._scraper.scrape(waits_for_all=True)  # first, since a frozen replica's log would make it late
        self._batch_log.finish()
        self._info.telemetry_gaps, self._info.scrapes = self._batch_log.gaps, self._scraper.scrapes

    def must_abort(self) -> bool:
        """Sample a long trial's server memory, and return whether the SLO can no longer be met."""
        info = self._info
        at_s = time.time() - (info.started_unix_s or math.inf)
        if self._next_sample_s <= at_s < info.timing.duration_s:
            self._next_sample_s = at_s + self._round_s / MEMORY_SAMPLES
            used = self._session.memory_bytes(may_scrape=not self._must_keep_quiet())
            if used is not None:
                info.server_memory.append((round(at_s, 3), used))
        if not self._allowed or not EARLIEST_S < at_s < info.timing.duration_s:
            return False
        requests = msgspec.json.Decoder(_Request).decode_lines(self._requests.new_lines())
        for clause, allowed in self._allowed:
            self._misses[clause.text] += sum(each.misses(clause) for each in requests if each.phase == "measured")
            if self._misses[clause.text] > allowed:
                info.aborted_by = clause.text
        return bool(info.aborted_by)
