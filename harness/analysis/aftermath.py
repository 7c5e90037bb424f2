"""What followed the spike of a recovery trial.

    | spike |  its users still try  |                  the rest of the watch                  |
                                         [ window ] -> goodput is back in the first window in
                                                       which new users are served as at capacity

A user is served well if the first attempt succeeds within the SLO's time limits. Everything is read from the records,
whatever their phase, so a look at a running trial and the final verdict follow the same rule.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.attempts import attempts_of, due_between
from harness.analysis.digest import Digest
from harness.analysis.verdicts.clauses import meets_limits
from harness.analysis.verdicts.rules import Clause
from harness.store.records import GENERATOR_LIMIT

WINDOWS = 10
"""The watch is cut into this many windows."""
LEAST_USERS = 10
"""A window is longer if this many users take longer to arrive."""
LIFE_WINDOWS = 3
"""The users of the spike may go on trying for about this many windows."""
BACK_FRACTION = 0.9
"""Goodput is back above this fraction of the usual."""
TIPPED_FRACTION = 0.5
"""Goodput was lost below this fraction of the usual."""
STORM_FRACTION = 0.25
"""Goodput is stuck if less than this fraction of the attempts succeed."""
LATE_SEND_FRACTION = 0.05
"""The load counts as sent on time if the sends lag by less than this fraction of a window."""


class Served(NamedTuple):
    """The fractions of users whose first attempt succeeded, and did so within the SLO's time limits."""

    ok: float
    good: float

    @classmethod
    def of(cls, users: pd.DataFrame) -> "Served":
        return cls(float(users.ok.mean()), float(users.is_good.mean()))

    def reaches(self, fraction: float, usual: "Served") -> bool:
        return self.ok >= fraction * usual.ok and self.good >= fraction * usual.good


def users_of(trial: Digest, clauses: Sequence[Clause]) -> pd.DataFrame:
    """The first attempts of the traffic that the trial's rate counts."""
    attempts = attempts_of(trial.paced)
    return attempts.assign(is_good=meets_limits(clauses, trial.paced))[attempts.is_first]


@dataclass(frozen=True)
class Aftermath:
    trial: Digest
    clauses: Sequence[Clause]
    usual: Served
    """How users were served at the target's capacity, without a spike."""

    @property
    def rate_rps(self) -> float:
        return self.trial.info.stages[1].rate

    @property
    def spike_rps(self) -> float:
        return self.trial.info.stages[0].rate

    @property
    def spike_s(self) -> float:
        return self.trial.info.stages[0].length_s

    @property
    def watch_s(self) -> float:
        return self.trial.info.stages[1].length_s

    @property
    def is_valid(self) -> bool:
        """Whether the load was sent as planned. No latency is reported, so milliseconds of lag do not matter."""
        requests = self.trial.requests
        is_whole = self.trial.info.expected_requests == len(requests) and not (requests.error == GENERATOR_LIMIT).any()
        return is_whole and requests.send_lag_ms.quantile(0.9) / 1000 < LATE_SEND_FRACTION * self._window_s

    @cached_property
    def was_tipped(self) -> bool:
        """Whether the spike cost most of the goodput. Clients that can give up must have had cause to."""
        late = due_between(self._users, self.spike_s / 2, self.spike_s + self._window_s / 2)
        if late.empty:
            return False
        served = Served.of(late)
        patience = self.trial.info.patience
        if patience.latency_s or patience.ttft_s:
            return served.ok < BACK_FRACTION * self.usual.ok and not served.reaches(TIPPED_FRACTION, self.usual)
        return not served.reaches(TIPPED_FRACTION, self.usual)

    @property
    def was_retried(self) -> bool:
        return not self._attempts.is_first.all()

    @cached_property
    def back_after_s(self) -> float | None:
        """The time from the spike's end to the first window of good service, if the last one seen is good too."""
        if self.trial.crashed or self._seen_s < self._after(LIFE_WINDOWS) or not self._is_good_until(self._seen_s):
            return None
        ends_s = np.arange(self.spike_s + self._window_s, self._seen_s, self._window_s / 4)
        first_end_s = next(filter(self._is_good_until, ends_s.tolist()), self._seen_s)
        return max(0.0, first_end_s - self._window_s - self.spike_s)

    @property
    def is_stuck(self) -> bool:
        """Whether the spike's users have left, and the queue shrinks too slowly to be gone by the watch's end.

        Only a stream's first output shows how long the queue is. Without any, a backlog may be draining unseen.
        """
        if self._seen_s < self._after(LIFE_WINDOWS + 2):
            return False
        before = self._window(self._attempts, self._seen_s - self._window_s)
        last = self.last_attempts
        if not (before.has_stream.mean() > 0.5 and last.has_stream.mean() > 0.5):
            return False
        windows_left = (self.watch_s - self.watched_s) / self._window_s
        easing_s = before.wait_s.mean() - last.wait_s.mean()
        return bool(last.ok.mean() < STORM_FRACTION and last.wait_s.mean() > windows_left * easing_s)

    @property
    def is_answered(self) -> bool:
        if self._seen_s < self._after(LIFE_WINDOWS):
            return False
        return not self.was_tipped or self.back_after_s is not None or self.is_stuck

    @property
    def watched_s(self) -> float:
        return max(0.0, self._seen_s - self.spike_s)

    @property
    def last_attempts(self) -> pd.DataFrame:
        return self._window(self._attempts, self._seen_s)

    @cached_property
    def _attempts(self) -> pd.DataFrame:
        return attempts_of(self.trial.paced)

    @cached_property
    def _users(self) -> pd.DataFrame:
        return users_of(self.trial, self.clauses)

    @property
    def _window_s(self) -> float:
        return max(self.watch_s / WINDOWS, min(LEAST_USERS / self.rate_rps, self.watch_s / 2))

    def _after(self, windows: int) -> float:
        return self.spike_s + windows * self.watch_s / WINDOWS

    @cached_property
    def _seen_s(self) -> float:
        """Up to when every attempt's fate is known. Of the latest ones, only the quick have ended."""
        if self._users.empty:
            return 0
        attempts = self._attempts
        now_s = self._attempts.ended_s.max()
        slowest_s = attempts.took_s[attempts.ended_s >= now_s - self._window_s / 2].max()
        return float(min(self.spike_s + self.watch_s, self._users.due_s.max(), now_s - slowest_s))

    def _window(self, attempts: pd.DataFrame, end_s: float) -> pd.DataFrame:
        return due_between(attempts, end_s - self._window_s, end_s)

    def _is_good_until(self, end_s: float) -> bool:
        return Served.of(self._window(self._users, end_s)).reaches(BACK_FRACTION, self.usual)
