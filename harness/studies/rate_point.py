"""What a capacity search has tried so far: the trials at each rate, and whether the target met its SLO there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harness.analysis.conversations import count_of_conversations
from harness.analysis.digest import Digest, falls_behind, rounds_in
from harness.analysis.metric import TIMES, as_covered
from harness.analysis.overload import filled_s, is_throttled
from harness.analysis.verdicts.clauses import min_requests, slo_checks
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import Clause
from harness.store.manifest import Manifest
from harness.store.records import Role
from harness.store.summary import CRASH, GENERATOR, NO_REQUESTS, QUOTA, SATURATION, Check, Verdict


class Step(NamedTuple):
    role: Role
    rate_rps: float


@dataclass(frozen=True)
class Point:
    """The trials at one rate: a single search trial, or the rounds of a confirmation."""

    step: Step
    trials: list[Digest]
    clauses: Sequence[Clause]
    manifest: Manifest

    @cached_property
    def checks(self) -> list[Check]:
        info = self.trials[0].info
        return slo_checks(info.target, info.profile, self.clauses, self.trials, self.manifest, len(self.clauses))

    @property
    def verdict(self) -> Verdict | None:
        return worst(check.verdict for check in self.checks)

    @property
    def rounds(self) -> int:
        return rounds_in(self.trials)

    @property
    def is_unproven(self) -> bool:
        """Whether it is a confirmation that only lacks the evidence to pass or fail."""
        return self.step.role == "measured" and self.verdict == "inconclusive" and self.missed != QUOTA

    @cached_property
    def is_saturated(self) -> bool:
        """A small tenant that starves is lost in the noise of the whole, so each is also judged alone."""
        covered = self._covered
        names = covered[0].tenants or [each.name for each in covered[0].info.tenants]
        alone = ([trial.seen_by([name]) for trial in covered] for name in names)
        return falls_behind(covered) or any(map(falls_behind, alone))

    @cached_property
    def _covered(self) -> list[Digest]:
        return as_covered([each.metric for each in self.clauses], self.trials)

    @property
    def served_rps(self) -> float:
        seconds = sum(map(filled_s, self.trials))
        served = sum(count_of_conversations(trial.paced.completed_in_window, trial.info) for trial in self.trials)
        return served / seconds if seconds else 0

    @property
    def is_hopeful(self) -> bool:
        """Whether every estimate is within its limit, even if its confidence interval is not yet."""
        return all(check.value is not None and check.limit and check.value < check.limit for check in self.checks)

    @property
    def needed_rounds(self) -> float:
        """About how many rounds it would take to pass every clause at this rate."""
        return max(check.needed_rounds or 0 for check in self.checks) if self.is_hopeful else math.inf

    @property
    def headroom(self) -> float:
        """The smallest ratio of a time clause's limit to its value in the last trial."""
        times = [each for each in self.clauses if each.metric.name in TIMES]
        return min(
            (each.limit / each.metric.of(each.metric.sample(self.trials[-1])) for each in times), default=math.inf
        )

    @property
    def has_too_few_samples(self) -> bool:
        """Whether there are too few requests or rounds to pass at all, which a lower rate would not fix.

        A clause that has its samples and is over its limit calls for a lower rate, whatever the others lack.
        """
        judged = list(zip(self.clauses, self.checks, strict=False))
        sampled = [(clause, check) for clause, check in judged if not self._lacks_samples(clause, check)]
        is_over = any(check.value is not None and not clause.is_met_by(check.value) for clause, check in sampled)
        return len(sampled) < len(judged) and not is_over

    def _lacks_samples(self, clause: Clause, check: Check) -> bool:
        if check.needed_rounds and check.high is not None and clause.is_met_by(check.high):
            return True
        samples = sum(len(clause.metric.sample(trial)) for trial in self.trials)
        return bool(check.needed_requests) and samples < min_requests(clause)

    @cached_property
    def missed(self) -> str | None:
        """Why the target missed this rate, or None if it met it."""
        if any(trial.crashed for trial in self.trials):
            return CRASH
        if any(map(is_throttled, self._covered)):
            return QUOTA
        if self.step.role == "measured":
            undecided = [
                each for kind in ("fail", "invalid", "inconclusive") for each in self.checks if each.verdict == kind
            ]
            if not undecided:
                return None
            if self.verdict == "invalid":
                return GENERATOR
            return undecided[0].rule if undecided[0].metric else SATURATION
        [trial] = self.trials
        if not trial.is_valid:
            return GENERATOR
        if trial.measured.empty:
            return NO_REQUESTS
        excess = {clause.text: clause.metric.of(clause.metric.sample(trial)) / clause.limit for clause in self.clauses}
        over = {text: ratio for text, ratio in excess.items() if ratio > 1}
        if over:
            return max(over, key=over.__getitem__)
        return SATURATION if self.is_saturated or trial.succeeded.empty else None


@dataclass(frozen=True)
class Tries:
    in_order: list[Point]
    """The point as it stood after each trial."""

    @property
    def last(self) -> Point:
        return self.in_order[-1]

    @cached_property
    def points(self) -> list[Point]:
        """The latest of each step, by rate."""
        return sorted({each.step: each for each in self.in_order}.values(), key=lambda point: point.step.rate_rps)

    @property
    def searched(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "search"]

    @property
    def confirmations(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "measured"]

    @property
    def confirmed(self) -> Point | None:
        return next((point for point in reversed(self.confirmations) if point.verdict == "pass"), None)

    @property
    def met(self) -> Point | None:
        """The highest step of the search that met the SLO."""
        return next((point for point in reversed(self.searched) if not point.missed), None)

    @property
    def missed(self) -> Point | None:
        """The next step above that."""
        met_rps = self.met.step.rate_rps if self.met else 0
        return next((point for point in self.searched if point.step.rate_rps > met_rps), None)

    @property
    def found_rps(self) -> float:
        """The highest rate met, capped at the throughput under saturation, as a short trial hides slight overload."""
        assert self.met
        valid = [point for point in self.searched if point.missed != GENERATOR]
        if not any(point.is_saturated for point in valid):
            return self.met.step.rate_rps
        return min(self.met.step.rate_rps, max(point.served_rps for point in valid) or math.inf)

    @property
    def reported(self) -> Point:
        """The highest confirmed rate, else the lowest unconfirmed, else the highest met, else the lowest tried."""
        return self.confirmed or next(iter(self.confirmations), None) or self.met or self.points[0]
