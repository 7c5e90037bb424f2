"""Judges a hold after each of its rounds, while its load goes on."""

import math
import os
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.runner.progress import Progress
from harness.store.folder import TrialFolder
from harness.store.partial import ending_at
from harness.store.records import TrialInfo
from harness.studies.looks import DELAY_LATENCIES
from harness.studies.study import Looks
from harness.values import span

NICENESS = 10


class LiveLooks:
    """A look only chooses when to stop. The verdict comes from the whole records, once the load has ended."""

    def __init__(self, looks: Looks, folder: TrialFolder, info: TrialInfo, progress: Progress) -> None:
        self.rounds = looks.rounds[-1]
        """The rounds that the hold lasts, as far as is known."""
        self._looks, self._folder, self._info, self._progress = looks, folder, info, progress
        self._coming = deque(looks.rounds[:-1])
        self._delay_s = looks.delay_s
        self._look: Future[bool | None] | None = None

    @property
    def window_s(self) -> float:
        return self.rounds * self._looks.round_s

    def has_just_answered(self) -> bool:
        """Start the next look once it is due, and take its answer once there is one. This never blocks."""
        if not self._coming:
            return False
        rounds = self._coming[0]
        end_s = rounds * self._looks.round_s
        if not self._look:
            if self._now_s() >= end_s + self._delay_s:
                pool = ThreadPoolExecutor(1, initializer=yield_to_the_load)
                self._look = pool.submit(self._is_answered, rounds, end_s)
                pool.shutdown(wait=False)
            return False
        if not self._look.done():
            return False
        is_answered = self._look.result()
        self._look = None
        if is_answered:
            self.rounds = rounds
            self._coming.clear()
        elif is_answered is not None:
            if self._info.gives_results:
                self._progress.say(f"    not decided after {span(end_s)}, so the hold goes on")
            self._coming.popleft()
        return bool(is_answered)

    def _is_answered(self, rounds: int, end_s: float) -> bool | None:
        """It is None if requests take longer than was planned for, so that the look must wait some more."""
        so_far = self._folder.read_records()
        info = replace(self._info, partial=False, rounds=rounds, expected_requests=len(so_far.records))
        hold = ending_at(Digest(info, so_far.records, stored_gaps=so_far.stored_gaps), end_s)
        delay_s = DELAY_LATENCIES * hold.succeeded.latency_ms.mean() / 1000
        if self._now_s() < end_s + delay_s:
            self._delay_s = delay_s
            return None
        return self._looks.is_answered(hold)

    def _now_s(self) -> float:
        return time.time() - (self._info.started_unix_s or math.inf)


def yield_to_the_load() -> None:
    """Only on Linux does a thread have a priority of its own."""
    if sys.platform == "linux":
        os.nice(NICENESS)
