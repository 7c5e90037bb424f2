"""The figures of a trial whose load is running. The report's own code computes them, from the latest records."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pandas as pd
from msgspec import Struct

from harness.analysis.result import distribution
from harness.runner.export.figures import TIMES, Figure, of_distribution
from harness.store.records import CANCELLED, RETRIED, RequestRecord, TrialInfo
from harness.store.tables import parse_lines, schema_of
from harness.store.trial import Trial

RECENT_S, RECENT_RECORDS = 30, 2000
"""The span that the live times and rates cover. Under quick load it is shorter, to keep to these records."""
SETTLED_S = 1
"""The span ends this long ago, since a record reaches its file a little after its request has ended."""
BLOCK_BYTES = 2**18


class _Ending(Struct, gc=False):
    phase: str
    ended_s: float
    error: str | None
    turn: int | None = None


class LiveTrial:
    def __init__(self, info: TrialInfo, records_path: Path) -> None:
        """The file stays open, so it can be read to its end after the trial has replaced it with a Parquet file."""
        self.info = info
        self.has_ended = False
        self._file = records_path.open("rb")
        self._unfinished_line = b""
        self._recent: deque[tuple[float, bytes]] = deque()
        self._forgotten_s = -math.inf
        self._has_turns = False

    def close(self) -> None:
        self._file.close()

    def catch_up(self) -> Counter[str]:
        """Read the new records, and count them by outcome."""
        outcomes = Counter(ok=0, failed=0)
        decoder = msgspec.json.Decoder(_Ending)
        while block := self._file.read(BLOCK_BYTES):
            *lines, self._unfinished_line = (self._unfinished_line + block).split(b"\n")
            for line in lines:
                ending = decoder.decode(line)
                if ending.phase != RETRIED and ending.error != CANCELLED:
                    outcomes["failed" if ending.error else "ok"] += 1
                    self._recent.append((ending.ended_s, line))
                    self._has_turns |= ending.turn is not None
            self._forget_old_records()
        return outcomes

    def _forget_old_records(self) -> None:
        """However quick the load, enough stay for a span of `SETTLED_S`."""
        while len(self._recent) > RECENT_RECORDS and self._recent[0][0] < self._recent[-1][0] - 2 * SETTLED_S:
            ended_s, _ = self._recent.popleft()
            self._forgotten_s = max(self._forgotten_s, ended_s)

    def recent_figures(self, now_unix_s: float) -> Iterator[Figure]:
        """Only unbroken load at the user's pace has any, as in a report."""
        info = self.info
        if not info.gives_results or info.started_unix_s is None:
            return
        end_s = now_unix_s - info.started_unix_s - SETTLED_S
        start_s = max(end_s - RECENT_S, -info.timing.warmup_s, self._forgotten_s)
        if end_s <= start_s:
            return
        labels = {"target": info.target, "profile": info.profile}
        yield Figure("live_span_start_unix_s", labels, info.started_unix_s + start_s)
        yield Figure("live_span_end_unix_s", labels, info.started_unix_s + end_s)
        if info.rate_rps and self._has_a_steady_rate_of_requests():
            yield Figure("live_rate_rps", labels, info.rate_rps)
        lines = [line for ended_s, line in self._recent if start_s < ended_s <= end_s]
        # Every one counts as measured, so that token figures are withheld by the same rule as a result's.
        trial = Trial(info, _records_in(lines).assign(phase="measured"))
        succeeded = trial.succeeded
        yield Figure("live_throughput_rps", labels, len(succeeded) / (end_s - start_s))
        yield Figure("live_failed_rps", labels, (len(lines) - len(succeeded)) / (end_s - start_s))
        if len(succeeded) and succeeded.tokens.notna().all():
            yield Figure("live_output_tokens_per_s", labels, succeeded.tokens.sum() / (end_s - start_s))
        for name in TIMES:
            if name.removesuffix("_ms") not in trial.withheld:
                yield from of_distribution(f"live_{name}", labels, distribution([succeeded[name]]))

    def _has_a_steady_rate_of_requests(self) -> bool:
        """The trial's rate may vary, or be one tenant's. Only its records show whether it counts conversations."""
        info = self.info
        return bool(self._recent) and not (self._has_turns or info.spikes or info.stages or info.raised_tenant)


def _records_in(lines: list[bytes]) -> pd.DataFrame:
    schema = schema_of(RequestRecord)
    table = parse_lines(b"\n".join(lines), schema) if lines else schema.empty_table()
    records: pd.DataFrame = table.to_pandas(use_threads=False)
    return records
