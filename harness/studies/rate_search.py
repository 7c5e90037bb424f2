"""The search for the highest rate that meets an SLO. Each step follows from the trials so far.

A guide places the limit. A rate somewhat below it is then confirmed on new schedules, with confidence intervals. If
that confirmation does not pass, a lower rate is tried. If it shows that the estimate was too low, a higher one is.
"""

import copy
import math
from collections.abc import Sequence

from harness.analysis.digest import Digest
from harness.analysis.verdicts.rules import Clause
from harness.store.manifest import Manifest
from harness.store.summary import BUDGET, GENERATOR, MAX_RATE, NO_REQUESTS, UNFINISHED, Capacity, Verdict
from harness.studies.rate_guides import STEP_DOWN, Guide, guide_for, rounded_rps
from harness.studies.rate_point import Point, Step, Tries

MAX_STEPS = 40
STRAY_FAILURES = 2
ATTEMPTS = 4
WORTH_FALLING = 1.03
"""An undecided confirmation moves only if the estimate calls for a rate that is lower by this factor."""


class RateSearch:
    """The state of the search for one target on one profile."""

    def __init__(self, clauses: Sequence[Clause], manifest: Manifest, trials: Sequence[Digest] = ()) -> None:
        self._clauses = clauses
        self._manifest = manifest
        self.tries = Tries([])
        self._trials: list[Digest] = []
        self._latest_guide: Guide | None = None
        for trial in trials:
            self.add(trial)

    def add(self, trial: Digest) -> None:
        self._trials = [*self._trials, trial]
        self._latest_guide = None
        if trial.info.gives_results and trial.info.rate_rps:
            step = Step(trial.info.role, trial.info.rate_rps)
            point = Point(step, [*self.holds_at(step), trial], self._clauses, self._manifest)
            self.tries = Tries([*self.tries.in_order, point])

    def after(self, trial: Digest) -> "RateSearch":
        """The search as it would stand with this trial added."""
        later = copy.copy(self)
        later.add(trial)
        return later

    def holds_at(self, step: Step) -> list[Digest]:
        """Those that another trial would add to. Only a confirmation has several."""
        return next((each.trials for each in self.tries.confirmations if each.step == step), [])

    def next_step(self, left_s: float = math.inf) -> Step | None:
        """Return the next step, or None when the search is over. At least one trial must have been added."""
        latest = self.tries.last.trials[-1].info
        round_s = max(latest.load_s or 0, latest.timing.warmup_s + latest.timing.duration_s) / latest.rounds
        rounds_left = left_s / round_s
        if rounds_left < 1:
            return None
        if not self.tries.confirmations:
            search_rps = self._next_search_rps(rounds_left)
            if search_rps:
                return Step("search", search_rps)
        rate_rps = self._next_confirmation_rps(rounds_left) if self._clauses else None
        return Step("measured", rate_rps) if rate_rps else None

    def conclusion(self, was_interrupted: bool) -> Capacity:
        tries = self.tries
        reported = self.tries.reported
        limited_by = self._limited_by
        found_rps = tries.found_rps if tries.met else None
        verdict: Verdict | None = None
        if was_interrupted and self.next_step():
            found_rps = None
            verdict = "inconclusive"
            limited_by = UNFINISHED
        elif tries.confirmations:
            found_rps = reported.step.rate_rps if reported.verdict == "pass" else None
            verdict = reported.verdict
        elif not tries.met:
            if limited_by == NO_REQUESTS or self.next_step():
                verdict = "inconclusive"
            else:
                verdict = "fail" if self._clauses else "invalid"
        elif self._clauses:
            found_rps = None
            verdict = "inconclusive"
            limited_by = UNFINISHED
        if limited_by == GENERATOR:
            verdict = "invalid"
        max_rps = None if limited_by == GENERATOR else found_rps
        launch_rps = self._manifest.question.launch_rate_rps
        is_floor = limited_by in (GENERATOR, MAX_RATE, BUDGET)
        estimated_rps = upper_rps = None
        if self._guide.upper_rps and not is_floor:
            estimated_rps = max(self._guide.estimated_rps, found_rps or 0)
            upper_rps = max(estimated_rps, self._guide.upper_rps)
        return Capacity(
            target=reported.trials[0].info.target,
            profile=reported.trials[0].info.profile,
            max_rps=max_rps,
            at_least_rps=found_rps if is_floor else None,
            estimated_rps=estimated_rps,
            upper_rps=upper_rps,
            limited_by=limited_by,
            verdict=verdict,
            launch_rate_rps=launch_rps,
            headroom=max_rps / launch_rps - 1 if max_rps and launch_rps else None,
            replicas=None,
        )

    @property
    def _guide(self) -> Guide:
        if not self._latest_guide:
            max_rps = self._manifest.question.max_rate_rps or math.inf
            self._latest_guide = guide_for(self.tries, self._clauses, self._trials, max_rps)
        return self._latest_guide

    @property
    def _limited_by(self) -> str:
        tries = self.tries
        higher = [point for point in tries.confirmations if point.step.rate_rps >= tries.reported.step.rate_rps]
        causes = [point.missed for point in (*higher, tries.missed) if point and point.missed]
        if not causes:
            return self._guide.limit_if_none_missed
        # One invalid confirmation is treated as transient if the search had valid trials at a higher rate.
        if causes[-1] == GENERATOR or causes.count(GENERATOR) > 1:
            return GENERATOR
        return next(each for each in causes if each != GENERATOR)

    def _next_search_rps(self, rounds_left: float) -> float | None:
        tries = self.tries
        point = self.tries.last
        must_confirm_now = tries.met and self._clauses and rounds_left < self._manifest.design.looks[0] + 1
        if must_confirm_now or len(tries.in_order) >= MAX_STEPS:
            return None
        has_stray_failure = not point.is_saturated and 0 < (~point.trials[0].measured.ok).sum() <= STRAY_FAILURES
        is_first_try = sum(each.step == point.step for each in tries.in_order) == 1
        if is_first_try and (point.missed == GENERATOR or (point.missed and has_stray_failure)):
            return point.step.rate_rps  # Retry once, because the problem may have been transient.
        return self._guide.next_search_rps(rounds_left)

    def _next_confirmation_rps(self, rounds_left: float) -> float | None:
        tries = self.tries
        last = self.tries.last
        looks = self._manifest.design.looks
        if not tries.confirmations:
            return self._guide.rps_to_confirm
        may_move = rounds_left >= looks[0] and len(tries.confirmations) < ATTEMPTS
        has_failed = last.verdict in ("fail", "invalid") and len(last.trials) > 2
        is_last_chance = may_move and rounds_left < looks[0] + 1 and not tries.confirmed
        if is_last_chance and last.rounds >= looks[0] and last.needed_rounds > 2 * (last.rounds + rounds_left):
            return rounded_rps(min(self._aim_rps, self._guide.FALL * last.step.rate_rps))
        if not has_failed and last.rounds not in looks:
            return last.step.rate_rps
        aim_rps = self._aim_rps
        if last.verdict == "pass":
            is_worthwhile = aim_rps > self._guide.WORTH_RISING * last.step.rate_rps and last is tries.confirmations[-1]
            return aim_rps if is_worthwhile and may_move else None
        if last.verdict == "inconclusive" and last.rounds < looks[-1]:
            is_well_aimed = last.step.rate_rps < WORTH_FALLING * aim_rps
            if last.is_hopeful and (is_well_aimed or not may_move):
                return last.step.rate_rps
        if not may_move or tries.confirmed or (last.verdict == "inconclusive" and last.has_too_few_samples):
            return None
        return self._lower_rps(last, aim_rps)

    @property
    def _aim_rps(self) -> float:
        """A bracket has no aim if only the model had put the first confirmation below the limit."""
        return self._guide.rps_to_confirm or self.tries.confirmations[0].step.rate_rps

    def _lower_rps(self, last: Point, aim_rps: float) -> float:
        """Follow the estimate if it has fallen. If it has not, step down further with each attempt."""
        rate_rps = last.step.rate_rps * self._guide.FALL ** len(self.tries.confirmations)
        if WORTH_FALLING * aim_rps <= last.step.rate_rps:
            rate_rps = max(aim_rps, rate_rps * STEP_DOWN**3)
        return rounded_rps(rate_rps)
