"""A digest: a trial, with the conclusions that follow from it alone.

Studies, verdicts and reports all read these properties, so each rule is computed once and in one place.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.bursts import BurstTimes, burst_times
from harness.analysis.fleet.placement import Placement, place
from harness.analysis.join import busy_fractions, split_latencies
from harness.analysis.overload import backlog_keeps_growing, leaves_backlog, sheds_load
from harness.analysis.queue_fit import QueueFit, fit_queue
from harness.analysis.reply_problems import WorkDone
from harness.analysis.validity import trial_problems
from harness.stats.pairs import Unit
from harness.store.records import CANCELLED, RETRIED
from harness.store.result import Problem
from harness.store.trial import Trial

SATURATED_FRACTION = 0.9
MEMORIES_TO_MEASURE = 15
REQUESTS_PER_USER = 2


class Digest(Trial):
    @classmethod
    def of(cls, trial: Trial) -> "Digest":
        return cls(*(getattr(trial, each.name) for each in fields(trial)))

    @cached_property
    def problems(self) -> list[Problem]:
        return self._parent.problems if self.tenants else list(trial_problems(self))

    @cached_property
    def is_valid(self) -> bool:
        """Whether the figures describe a running target, and not a crash or the limits of the generator."""
        if self.info.role == "bursts":  # A burst's requests cannot all be sent on time, and need not be.
            return not self.crashed and self.info.expected_requests == len(self.records)
        if self.info.fills_queue:
            return not self.crashed and not self.is_generator_bound
        return not any(problem.invalidates for problem in self.problems)

    @property
    def crashed(self) -> bool:
        return self.info.target_exit_code is not None or self.info.target_went_silent

    @cached_property
    def is_overloaded(self) -> bool:
        return sheds_load(self) or (backlog_keeps_growing(self) and not self.has_headroom)

    @property
    def has_headroom(self) -> bool:
        """Whether the queue model shows that it keeps up. The backlog of long requests swings widely by chance."""
        return bool(self.queue_fit and self.queue_fit.utilisation < SATURATED_FRACTION)

    @cached_property
    def split(self) -> pd.DataFrame:
        """Each request's latency, split into its causes by the batch log."""
        return split_latencies(self)

    @cached_property
    def work_done(self) -> WorkDone:
        return WorkDone(self.succeeded)

    @cached_property
    def has_failed(self) -> "pd.Series[bool]":
        """For every user's request of any phase, unless the generator cancelled it, or it was meant to be refused."""
        requests = self.requests
        is_left_out = requests.error.isin([CANCELLED]) | (requests.phase == RETRIED) | requests.is_meant_refusal
        return requests.error[~is_left_out].notna()

    @cached_property
    def bursts(self) -> list[BurstTimes]:
        return burst_times(self, self.placement) if self.info.role == "bursts" else []

    @cached_property
    def queue_fit(self) -> QueueFit | None:
        return self._parent.queue_fit if self.tenants else fit_queue(self, self.placement)

    @cached_property
    def placement(self) -> Placement | None:
        """Which replica served each request. It is None if nothing shows more than one."""
        return self._parent.placement if self.tenants else place(self)

    @cached_property
    def paced(self) -> "Digest":
        """The part of the traffic that the trial's rate counts."""
        return self.seen_by([self.info.raised_tenant]) if self.info.raised_tenant else self

    def seen_by(self, tenants: Iterable[str] | None) -> Self:
        """Each view is made once, since every look at the data needs it again."""
        if tenants is None:
            return self
        names = frozenset(tenants)
        if names not in self._views:
            self._views[names] = super().seen_by(names)
            vars(self._views[names])["_parent"] = self
        return self._views[names]

    @cached_property
    def _views(self) -> dict[frozenset[str], Self]:
        return {}

    @cached_property
    def _parent(self) -> "Digest":
        """For a view, the trial that it is of. Its tenants met the same generator and queue as everyone."""
        return replace(self, tenants=None)

    @cached_property
    def units(self) -> dict[Hashable, list[Unit]]:
        """Where `Metric.units` keeps its results, since every look at the data needs them again."""
        return {}

    @cached_property
    def settling_s(self) -> float:
        """How long the target's queue remembers its state: the autocorrelation time of the requests in flight.

        One slow moment of the machine looks like a long memory. So if a typical third of the trial holds many times
        its own memory, that one counts.
        """
        requests = self.requests
        duration_s = self.info.timing.duration_s
        times_s, step_s = np.linspace(0, duration_s, 999, retstep=True)
        sent = np.searchsorted(np.sort(requests.due_s), times_s)
        ended = np.searchsorted(np.sort(requests.ended_s), times_s)
        in_flight = sent - ended
        thirds = [_autocorrelation_steps(each) for each in np.split(in_flight, 3)]
        typical_s = float(np.median(thirds) * step_s)
        if MEMORIES_TO_MEASURE * typical_s < duration_s / 3:
            return typical_s
        return max(typical_s, _autocorrelation_steps(in_flight) * float(step_s))

    @property
    def has_steady_throughput(self) -> bool:
        """Whether a closed loop completed enough requests for each user that its throughput means something."""
        return len(self.completed_in_window) >= REQUESTS_PER_USER * (self.info.concurrency or 1)

    @property
    def is_drained(self) -> bool:
        """Whether every request of a warm session's trial ran to its end, so that the whole trial can be timed."""
        is_whole_and_warm = self.info.start is not None and not self.info.partial
        return is_whole_and_warm and len(self.requests) > 0 and bool(self.requests.ok.all())

    @cached_property
    def peak_rps(self) -> float:
        """A closed loop's throughput, as the slope of completions over time. A count would move in whole batches."""
        times_s = np.sort(self.completed_in_window.last_output_s)
        if not self.has_steady_throughput and self.is_drained:
            return len(self.requests) / float(self.requests.ended_s.max() - self.requests.due_s.min())
        if not self.has_steady_throughput or times_s[0] == times_s[-1]:
            return self.throughput_rps
        max_rps = (len(times_s) + (self.info.concurrency or 0)) / self.info.timing.duration_s
        return min(float(np.polyfit(times_s, np.arange(len(times_s)), 1)[0]), max_rps)

    @cached_property
    def is_generator_bound(self) -> bool:
        """Whether the generator limited a closed loop's throughput. It did not if the device was kept busy."""
        if self.info.generator_cpu_fraction is None:
            return True
        if max(busy_fractions(self), default=0) >= SATURATED_FRACTION:
            return False
        is_cpu_bound = self.info.generator_cpu_fraction > SATURATED_FRACTION
        return is_cpu_bound or any(problem.invalidates for problem in self.problems)


def _autocorrelation_steps(series: NDArray[np.intp]) -> float:
    deviations = series - series.mean()
    covariances = np.correlate(deviations, deviations, "full")[len(series) - 1 :]
    positive = covariances[: np.argmax(np.r_[covariances, 0] <= 0)]
    return float(positive.sum() / positive[0]) if len(positive) else 0


def trials_of(digests: Sequence[Digest], target: str, profile: str) -> list[Digest]:
    return [each for each in digests if (each.info.target, each.info.profile) == (target, profile)]


def finished(digests: Sequence[Digest]) -> list[Digest]:
    """A partial trial counts towards its result, but towards no comparison or verdict."""
    return [each for each in digests if not each.info.partial]


def rounds_in(holds: Sequence[Digest]) -> int:
    """The trials that the generator spoiled are replaced, so they do not count."""
    return sum(each.info.rounds for each in holds if each.is_valid)


def usable(holds: Sequence[Digest]) -> list[Digest]:
    """A study replaces a hold that the generator spoiled, so that is left out, unless most are. A crash never is."""
    kept = [each for each in holds if each.is_valid or each.crashed or each.info.partial]
    return kept if 2 * len(kept) >= len(holds) else list(holds)


def mostly_overloaded(rounds: Sequence[Digest], valid_only: bool = False) -> bool:
    """A target is overloaded if at least half of its rounds are. Verdicts count only valid rounds against it."""
    overloaded = sum(each.is_overloaded for each in rounds if each.is_valid or not valid_only)
    return overloaded > 0 and 2 * overloaded >= len(rounds)


def falls_behind(rounds: Sequence[Digest]) -> bool:
    """Whether there is any sign of overload. This is too weak to fail a target, but enough to deny it a pass."""
    has_backlog = leaves_backlog(rounds) and not all(each.has_headroom for each in rounds)
    return has_backlog or any(each.is_overloaded for each in rounds)
