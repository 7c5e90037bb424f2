"""The search for the highest rate that meets an SLO. Each step follows from the trials so far.

The search raises the rate until one misses, and then bisects, using one schedule and point estimates. That favours
lucky trials, so a slightly lower rate is then confirmed on fresh schedules with confidence intervals. If the
confirmation fails, a lower rate is tried.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from harness.analysis.digest import Digest, falls_behind
from harness.analysis.overload import filled_s
from harness.analysis.verdicts.clauses import min_requests, slo_checks
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import Clause
from harness.store.records import Question, Role
from harness.store.summary import (
    CRASH,
    GENERATOR,
    MAX_RATE,
    NO_REQUESTS,
    SATURATION,
    UNFINISHED,
    Capacity,
    Check,
    Verdict,
)

CLIMB, PRECISION, HALVINGS = 1.5, 1.06, 4
STEP_DOWN, ATTEMPTS = 0.93, 4
MAX_STEPS, STRAY_FAILURES = 40, 2


class Step(NamedTuple):
    role: Role
    rate_rps: float


@dataclass(frozen=True)
class Point:
    """The trials at one rate: a single search trial, or the rounds of a confirmation."""

    step: Step
    trials: list[Digest]
    clauses: Sequence[Clause]

    @cached_property
    def checks(self) -> list[Check]:
        info = self.trials[0].info
        return slo_checks(info.target, info.profile, self.clauses, self.trials, 1, len(self.clauses))

    @property
    def verdict(self) -> Verdict | None:
        return worst(check.verdict for check in self.checks)

    @cached_property
    def is_saturated(self) -> bool:
        return falls_behind(self.trials)

    @property
    def served_rps(self) -> float:
        seconds = sum(map(filled_s, self.trials))
        return sum(len(trial.completed_in_window) for trial in self.trials) / seconds if seconds else 0

    @property
    def has_too_few_samples(self) -> bool:
        """Whether there are too few requests or rounds to pass at all, which a lower rate would not fix."""
        return any(
            (check.needed_rounds and check.high is not None and clause.is_met_by(check.high))
            or (
                check.needed_requests
                and sum(len(clause.metric.sample(trial)) for trial in self.trials) < min_requests(clause)
            )
            for clause, check in zip(self.clauses, self.checks, strict=False)
        )

    @cached_property
    def missed(self) -> str | None:
        """Why the target missed this rate, or None if it met it."""
        if any(trial.crashed for trial in self.trials):
            return CRASH
        if self.step.role == "measured":
            undecided = [
                each for kind in ("fail", "invalid", "inconclusive") for each in self.checks if each.verdict == kind
            ]
            if not undecided:
                return None
            return GENERATOR if self.verdict == "invalid" else undecided[0].rule if undecided[0].metric else SATURATION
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


class RateSearch:
    """The state of the search for one target on one profile."""

    def __init__(self, clauses: Sequence[Clause], question: Question, trials: Sequence[Digest] = ()) -> None:
        self._clauses = clauses
        self._question = question
        self._points: dict[Step, Point] = {}
        self._tries: list[Step] = []
        for trial in trials:
            self.add(trial)

    def add(self, trial: Digest) -> None:
        if not trial.info.fills_queue and trial.info.rate_rps:
            self._tries.append(step := Step(trial.info.role, trial.info.rate_rps))
            before = self._points[step].trials if step in self._points and step.role == "measured" else []
            self._points[step] = Point(step, [*before, trial], self._clauses)

    @property
    def points(self) -> list[Point]:
        return sorted(self._points.values(), key=lambda point: point.step.rate_rps)

    @property
    def rounds(self) -> int:
        return sum(step.role == "measured" for step in self._tries)

    @property
    def reported(self) -> Point:
        """The point to report: the last confirmation, else the highest rate that was met, else the lowest tried."""
        return next(iter(self._confirmations), None) or self._met or self.points[0]

    def next_step(self) -> Step | None:
        """Return the next step, or None when the search is over. At least one trial must have been added."""
        if rate_rps := self._next_search_rps():
            return Step("search", rate_rps)
        if not (self._clauses and self._met):
            return None
        if not self._confirmations:
            return Step("measured", rounded_rps(self._found_rps * (STEP_DOWN if self._missed else 1)))
        last, analysis_rounds = self._confirmations[0], self._question.analysis_rounds
        if len(last.trials) not in analysis_rounds:
            return last.step
        is_hopeful = last.verdict == "inconclusive" and all(
            check.value is not None and check.limit and check.value < check.limit for check in last.checks
        )
        if is_hopeful and len(last.trials) < analysis_rounds[-1]:
            return last.step
        if (
            last.verdict == "pass"
            or (last.verdict == "inconclusive" and last.has_too_few_samples)
            or len(self._confirmations) == ATTEMPTS
        ):
            return None
        return Step("measured", rounded_rps(last.step.rate_rps * STEP_DOWN ** len(self._confirmations)))

    def conclusion(self) -> Capacity:
        info, last = self.reported.trials[0].info, next(iter(self._confirmations), None)
        above = [point.missed for point in (*self._confirmations, self._missed) if point and point.missed]
        limited_by = next((each for each in above if each != GENERATOR), MAX_RATE)
        # One invalid confirmation is treated as transient if the search had valid trials at a higher rate.
        if GENERATOR in above and (above[-1] == GENERATOR or above.count(GENERATOR) > 1):
            limited_by = GENERATOR
        found_rps: float | None = self._found_rps if self._met else None
        verdict: Verdict | None = None
        if self.next_step():
            found_rps, verdict, limited_by = None, "inconclusive", UNFINISHED
        elif last:
            found_rps, verdict = last.step.rate_rps if last.verdict == "pass" else None, last.verdict
        elif not self._met:
            verdict = "inconclusive" if limited_by == NO_REQUESTS else "fail" if self._clauses else "invalid"
        if limited_by == GENERATOR:
            verdict = "invalid"
        max_rps, launch_rps = None if limited_by == GENERATOR else found_rps, self._question.launch_rate_rps
        return Capacity(
            target=info.target,
            profile=info.profile,
            max_rps=max_rps,
            at_least_rps=found_rps if limited_by in (GENERATOR, MAX_RATE) else None,
            limited_by=limited_by,
            verdict=verdict,
            launch_rate_rps=launch_rps,
            headroom=max_rps / launch_rps - 1 if max_rps and launch_rps else None,
            replicas=math.ceil(launch_rps / max_rps) if max_rps and launch_rps else None,
        )

    @property
    def _searched(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "search"]

    @property
    def _confirmations(self) -> list[Point]:
        """The confirmations, with the latest (which has the lowest rate) first."""
        return [point for point in self.points if point.step.role == "measured"]

    @property
    def _met(self) -> Point | None:
        return next((point for point in reversed(self._searched) if not point.missed), None)

    @property
    def _missed(self) -> Point | None:
        met_rps = self._met.step.rate_rps if self._met else 0
        return next((point for point in self._searched if point.step.rate_rps > met_rps), None)

    @property
    def _found_rps(self) -> float:
        """The highest rate met, capped at the throughput under saturation, as a short trial hides slight overload."""
        assert self._met
        valid = [point for point in self._searched if point.missed != GENERATOR]
        if not any(point.is_saturated for point in valid):
            return self._met.step.rate_rps
        return min(self._met.step.rate_rps, max(point.served_rps for point in valid) or math.inf)

    def _next_search_rps(self) -> float | None:
        latest = self._tries[-1]
        if self._confirmations or len(self._tries) >= MAX_STEPS:
            return None
        point = self._points[latest]
        has_stray_failure = not point.is_saturated and 0 < (~point.trials[0].measured.ok).sum() <= STRAY_FAILURES
        if (point.missed == GENERATOR or (point.missed and has_stray_failure)) and self._tries.count(latest) == 1:
            return latest.rate_rps  # Retry once, because the problem may have been transient.
        met, missed = (each and each.step.rate_rps for each in (self._met, self._missed))
        if met and missed:
            return rounded_rps(math.sqrt(met * missed)) if missed / met > PRECISION else None
        if missed:
            served_rps = point.served_rps if point.is_saturated else missed
            return rounded_rps(min(missed, served_rps or missed) / 2) if len(self._searched) <= HALVINGS else None
        assert met
        max_rps = self._question.max_rate_rps or math.inf
        return min(rounded_rps(met * CLIMB), max_rps) if met < max_rps else None


def rounded_rps(rate_rps: float) -> float:
    """Round a rate down to three significant digits."""
    scale = 10.0 ** (math.floor(math.log10(rate_rps)) - 2)
    return float(f"{math.floor(rate_rps / scale + 1e-9) * scale:.3g}")
