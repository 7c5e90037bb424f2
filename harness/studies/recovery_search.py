"""The search for the highest rate from which goodput returns after a spike. Each step follows from the trials so far.

A storm multiplies the load by at most the attempts that a user may make. So it cannot last below the peak throughput
divided by that number, and the search bisects between there and the capacity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from harness.analysis.aftermath import Aftermath, Served, users_of
from harness.analysis.digest import Digest
from harness.analysis.verdicts.rules import Clause
from harness.store.manifest import Manifest
from harness.store.summary import SpikeRecovery, SpikeTrial
from harness.studies.rate_guides import rounded_rps

SPIKE_OF_PEAK = 3
WEAK_SPIKES = 3
"""A spike that does not overload the target is doubled, until this many were too weak."""
SPOILED_TRIALS = 2
PRECISION = 1.12
PRECISION_IF_SLOW = 1.25
SLOW_FRACTION = 0.55
"""Goodput returns ever more slowly near the limit. If it took this fraction of the watch, a wider bracket will do."""
LOWEST_OF_CAPACITY = 1 / 16


class SpikeStep(NamedTuple):
    rate_rps: float
    spike_rps: float


@dataclass(frozen=True)
class RecoverySearch:
    """The state of the search for one target on one profile."""

    capacity_rps: float
    clauses: Sequence[Clause]
    manifest: Manifest
    usual: Served
    tried: Sequence[Aftermath] = ()

    @classmethod
    def of(
        cls, capacity_rps: float, holds: Sequence[Digest], clauses: Sequence[Clause], manifest: Manifest
    ) -> "RecoverySearch":
        """`holds` are the trials at the capacity."""
        users = pd.concat([users_of(each, clauses) for each in holds])
        return cls(capacity_rps, clauses, manifest, Served.of(users))

    def aftermath_of(self, trial: Digest) -> Aftermath:
        return Aftermath(trial, self.clauses, self.usual)

    def after(self, trial: Digest) -> "RecoverySearch":
        return replace(self, tried=[*self.tried, self.aftermath_of(trial)])

    @cached_property
    def recovered(self) -> Aftermath | None:
        """The trial at the highest rate from which goodput returned."""
        own = [each for each in self._judged if each.back_after_s is not None]
        return max(own, key=lambda each: each.rate_rps, default=None)

    @cached_property
    def failed(self) -> list[Aftermath]:
        """The trials in which it did not, from the lowest rate up."""
        return sorted((each for each in self._judged if each.back_after_s is None), key=lambda each: each.rate_rps)

    def next_step(self, peak_rps: float, attempts: int) -> SpikeStep | None:
        """`attempts` is the most that one user makes."""
        if self._is_settled or self._obstacle:
            return None
        spike_rps = SPIKE_OF_PEAK * max(peak_rps, self.capacity_rps) * 2 ** len(self._weak)
        rate_rps = self._next_rps(safe_rps=min(peak_rps / attempts, self.capacity_rps))
        return SpikeStep(rate_rps, min(spike_rps, self._max_rps))

    def conclusion(self) -> SpikeRecovery:
        reason = None
        if not self._is_settled:
            cut_short = "the run ended early" if self.manifest.ended_early else "the --budget left too little time"
            reason = self._obstacle or cut_short
        return SpikeRecovery(
            at_least_rps=self.recovered.rate_rps if self.recovered else None,
            fails_at_rps=self.failed[0].rate_rps if self.failed else None,
            reason=reason,
            trials=[self.outline(each) for each in self.tried],
        )

    @staticmethod
    def outline(each: Aftermath) -> SpikeTrial:
        outline = SpikeTrial(
            rate_rps=each.rate_rps,
            spike_rps=each.spike_rps,
            spike_s=each.spike_s,
            watched_s=each.watched_s,
            was_retried=each.was_retried,
            outcome="not_recovered",
        )
        if each.trial.crashed:
            outline.outcome = "crash"
        elif not each.is_valid:
            outline.outcome = "invalid"
        elif not each.was_tipped:
            outline.outcome = "not_overloaded"
        elif each.back_after_s is not None:
            outline.outcome = "recovered"
            outline.recovery_s = each.back_after_s
        return outline

    @property
    def _judged(self) -> list[Aftermath]:
        return [each for each in self.tried if each.is_valid and each.was_tipped and not each.trial.crashed]

    @property
    def _weak(self) -> list[Aftermath]:
        return [each for each in self.tried if each.is_valid and not each.was_tipped]

    @property
    def _max_rps(self) -> float:
        return self.manifest.question.max_rate_rps or math.inf

    @property
    def _is_settled(self) -> bool:
        if not (best := self.recovered):
            return False
        if not self.failed:
            return best.rate_rps >= self.capacity_rps
        was_slow = (best.back_after_s or 0) > SLOW_FRACTION * best.watch_s
        return self.failed[0].rate_rps / best.rate_rps <= (PRECISION_IF_SLOW if was_slow else PRECISION)

    @property
    def _obstacle(self) -> str | None:
        """Why no further trial would help."""
        if any(each.trial.crashed for each in self.tried):
            return "the target crashed under the spike"
        if self.capacity_rps >= self._max_rps:
            return "--max-rate leaves no room for a spike"
        if sum(not each.is_valid for each in self.tried) >= SPOILED_TRIALS:
            return "the load generator could not send the spike: add --workers, or raise `ulimit -n`"
        if self.failed and not self.recovered and self.failed[0].rate_rps <= LOWEST_OF_CAPACITY * self.capacity_rps:
            return f"goodput did not return at any rate, down to {self.failed[0].rate_rps:g} a second"
        if not self._weak:
            return None
        weak = self._weak[-1]
        if weak.spike_rps >= self._max_rps:
            return "a spike within --max-rate did not overload the target"
        if not (self.clauses or weak.trial.info.patience.latency_s or weak.trial.info.patience.ttft_s):
            return "the spike made too few requests fail, as clients wait it out: give --give-up-after or an --slo"
        if len(self._weak) >= WEAK_SPIKES:
            return f"a spike of {weak.spike_rps:.3g} a second did not overload the target"
        return None

    def _next_rps(self, safe_rps: float) -> float:
        if not self.failed:
            may_storm = not self.recovered and PRECISION**2 * safe_rps < self.capacity_rps
            return rounded_rps(math.sqrt(safe_rps * self.capacity_rps)) if may_storm else self.capacity_rps
        failed_rps = self.failed[0].rate_rps
        if self.recovered:
            return rounded_rps(math.sqrt(self.recovered.rate_rps * failed_rps))
        if failed_rps > PRECISION_IF_SLOW * safe_rps:
            return rounded_rps(math.sqrt(safe_rps * failed_rps))
        return rounded_rps(failed_rps / (PRECISION_IF_SLOW if len(self.failed) < 3 else 2))
