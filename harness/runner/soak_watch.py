"""What is watched during a long trial: the server's memory, and whether the SLO can still be met."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.windows import LONG_S, allowed_fraction
from harness.endpoints.session import Session
from harness.runner.tail import Tail
from harness.store.records import TrialInfo

MEMORY_SAMPLES = 60
EARLIEST_S = 5
"""A trial that is aborted sooner would leave too little to report."""


class _Request(Struct, gc=False):
    phase: str
    due_s: float
    first_output_s: float | None
    last_output_s: float | None
    error: str | None

    def misses(self, clause: Clause) -> bool:
        if self.error or clause.metric.name == "error_rate":
            return bool(self.error)
        at_s = self.first_output_s if clause.metric.name == "ttft" else self.last_output_s
        return at_s is not None and (at_s - self.due_s) * 1000 > clause.limit


class SoakWatch:
    def __init__(
        self, session: Session, info: TrialInfo, records_path: Path, clauses: Sequence[Clause], requests: int
    ) -> None:
        """`clauses` may abort the run, in which `requests` are to be measured over all rounds."""
        self._session, self._info, self._tail = session, info, Tail(records_path)
        self._allowed = [(each, share * requests) for each in clauses if (share := allowed_fraction(each))]
        self._misses: Counter[str] = Counter()
        self._next_sample_s = 0 if info.timing.duration_s >= LONG_S and info.uses_telemetry else math.inf

    def must_abort(self) -> bool:
        info = self._info
        at_s = time.time() - (info.started_unix_s or math.inf)
        if self._next_sample_s <= at_s < info.timing.duration_s:
            self._next_sample_s = at_s + info.timing.duration_s / MEMORY_SAMPLES
            if (used := self._session.memory_bytes()) is not None:
                info.server_memory.append((round(at_s, 3), used))
        if not self._allowed or not EARLIEST_S < at_s < info.timing.duration_s:
            return False
        requests = msgspec.json.Decoder(_Request).decode_lines(self._tail.new_lines())
        for clause, allowed in self._allowed:
            self._misses[clause.text] += sum(each.misses(clause) for each in requests if each.phase == "measured")
            if self._misses[clause.text] > allowed:
                info.aborted_by = clause.text
        return bool(info.aborted_by)
