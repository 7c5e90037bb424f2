"""The search for the highest rate that meets an SLO. Each step follows from the trials so far.

The search raises the rate until a trial misses, and then closes in on the limit with single trials and point
estimates. A rate somewhat below the estimated limit is then confirmed on new schedules, with confidence intervals. If
that confirmation does not pass, a lower rate is tried. If it shows that the estimate was too low, a higher one is.
Where the queue model explains the holds, it estimates the limit from one trial near it, and no miss is needed.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

from harness.analysis.bursts import BurstTimes
from harness.analysis.curves import batch_limit
from harness.analysis.digest import Digest
from harness.analysis.metric import TIMES
from harness.analysis.queue_model import MODELLED_TIMES
from harness.analysis.verdicts.rules import Clause
from harness.store.records import Manifest
from harness.store.summary import BUDGET, GENERATOR, MAX_RATE, NO_REQUESTS, SATURATION, UNFINISHED, Capacity, Verdict
from harness.studies.rate_limit import Line, modelled_line, tightest_line
from harness.studies.rate_point import Point, Step

CLIMB, PRECISION, HALVINGS = 1.5, 1.06, 4
MAX_STEPS, STRAY_FAILURES = 40, 2
NEAR, TRIALS_NEAR_LIMIT = 1.12, 4
STEP_DOWN, ATTEMPTS = 0.93, 4
WORTH_RISING, WORTH_FALLING = 1.015, 1.03
"""A confirmation moves to another rate only if the estimate calls for one that differs by such a factor."""
BELOW_LIMIT, BELOW_MODELLED_LIMIT, BELOW_LIMIT_OF_TAIL, TAIL_PERCENT = 0.9, 0.88, 0.85, 90
"""The fraction of the estimated limit to confirm. A high percentile is noisier, so it needs more room."""
MODEL_REACH, MODELLED_TRIES, WORTH_A_LONG_HOLD = 1.3, 3, 1.05
"""The model is trusted within the first factor of the rate that it was fitted at."""
ROUNDS_TO_RESERVE = 12
"""The search stops refining its estimate when the time left would hold only this many rounds of confirmation."""


class RateSearch:
    """The state of the search for one target on one profile."""

    def __init__(self, clauses: Sequence[Clause], manifest: Manifest, trials: Sequence[Digest] = ()) -> None:
        self._clauses = clauses
        self._manifest, self._question = manifest, manifest.question
        self._points: dict[Step, Point] = {}
        self.trials: list[Digest] = []
        self._tries: list[Point] = []
        """The point as it stood after each trial."""
        self._bursts: list[BurstTimes] = []
        self._modelled: Line | None = None
        for trial in trials:
            self.add(trial)

    def add(self, trial: Digest) -> None:
        self._bursts += [each for each in trial.bursts if each.whole_ms > 0]
        if trial.info.gives_results and trial.info.rate_rps:
            step = Step(trial.info.role, trial.info.rate_rps)
            before = self._points[step].trials if step in self._points and step.role == "measured" else []
            self._points[step] = Point(step, [*before, trial], self._clauses, self._manifest)
            self._tries.append(self._points[step])
            self.trials.append(trial)
            self._modelled = self._latest_model()

    @property
    def points(self) -> list[Point]:
        return sorted(self._points.values(), key=lambda point: point.step.rate_rps)

    @property
    def reported(self) -> Point:
        """The highest confirmed rate, else the lowest unconfirmed, else the highest met, else the lowest tried."""
        return self._confirmed or next(iter(self._confirmations), None) or self._met or self.points[0]

    def next_step(self, left_s: float = math.inf) -> Step | None:
        """Return the next step, or None when the search is over. At least one trial must have been added."""
        latest = self.trials[-1].info
        if (rounds_left := left_s / max(latest.load_s or 0, latest.timing.warmup_s + latest.timing.duration_s)) < 1:
            return None
        if not self._confirmations and (rate_rps := self._next_search_rps(rounds_left)):
            return Step("search", rate_rps)
        if not self._clauses or not (self._met or self._modelled or self._confirmations):
            return None
        rate_rps = self._next_confirmation_rps(rounds_left)
        return Step("measured", rate_rps) if rate_rps else None

    def conclusion(self, was_interrupted: bool) -> Capacity:
        reported, line = self.reported, self._line
        higher = [point for point in self._confirmations if point.step.rate_rps >= reported.step.rate_rps]
        above = [point.missed for point in (*higher, self._missed) if point and point.missed]
        is_at_max = not self._met or self._met.step.rate_rps >= (self._question.max_rate_rps or math.inf)
        limited_by = next((each for each in above if each != GENERATOR), MAX_RATE if is_at_max else BUDGET)
        if self._modelled and not above:
            limited_by = MAX_RATE if reported.step.rate_rps == self._question.max_rate_rps else self._modelled.clause
        # One invalid confirmation is treated as transient if the search had valid trials at a higher rate.
        if GENERATOR in above and (above[-1] == GENERATOR or above.count(GENERATOR) > 1):
            limited_by = GENERATOR
        found_rps: float | None = self._found_rps if self._met else None
        verdict: Verdict | None = None
        if was_interrupted and self.next_step():
            found_rps, verdict, limited_by = None, "inconclusive", UNFINISHED
        elif self._confirmations:
            found_rps, verdict = reported.step.rate_rps if reported.verdict == "pass" else None, reported.verdict
        elif not self._met:
            is_open = limited_by == NO_REQUESTS or bool(self.next_step())
            verdict = "inconclusive" if is_open else "fail" if self._clauses else "invalid"
        elif self._clauses:
            found_rps, verdict, limited_by = None, "inconclusive", UNFINISHED
        if limited_by == GENERATOR:
            verdict = "invalid"
        max_rps, launch_rps = None if limited_by == GENERATOR else found_rps, self._question.launch_rate_rps
        is_floor = limited_by in (GENERATOR, MAX_RATE, BUDGET)
        estimated_rps = upper_rps = None
        above_rps = line.upper_rps if line else self._met and self._missed and self._missed.step.rate_rps
        if above_rps and not is_floor:
            estimated_rps = max(self._estimated_rps, found_rps or 0)
            upper_rps = max(estimated_rps, above_rps)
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
            replicas=math.ceil(launch_rps / max_rps) if max_rps and launch_rps else None,
        )

    @property
    def _searched(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "search"]

    @property
    def _confirmations(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "measured"]

    @property
    def _confirmed(self) -> Point | None:
        return next((point for point in reversed(self._confirmations) if point.verdict == "pass"), None)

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

    def _latest_model(self) -> Line | None:
        """By the latest hold that the model fits. There is none once a rate was missed for a cause that it lacks."""
        times = [each.text for each in self._clauses if each.metric.name in MODELLED_TIMES]
        known = {None, SATURATION, GENERATOR, *times}
        holds = [each for each in self.trials if each.is_valid and each.queue_fit]
        if not holds or any(each.missed not in known and not each.is_unproven for each in self.points):
            return None
        reached = [each.queue_fit.model.slots for each in holds if each.queue_fit]
        slots = min([batch_limit(self._bursts, streams=True) or math.inf, *reached])
        return modelled_line(self._clauses, holds[-1], slots)

    @property
    def _line(self) -> Line | None:
        """The fit of a latency clause, if the limit is one that latency approaches gradually."""
        if self._modelled:
            return self._modelled
        if not (self._met and self._missed) or self._missed.missed == GENERATOR:
            return None
        line = tightest_line(self._clauses, self.trials, self._met.step.rate_rps)
        is_explained = any(self._missed.missed == each.text and each.metric.name in TIMES for each in self._clauses)
        return line if line and (is_explained or line.limit_rps < self._missed.step.rate_rps) else None

    @property
    def _estimated_rps(self) -> float:
        if not (line := self._line):
            return self._found_rps
        if self._modelled:
            return line.limit_rps
        saturated_rps = [point.served_rps for point in self._searched if point.is_saturated and point.served_rps]
        return min(line.limit_rps, max(*saturated_rps, self._found_rps) if saturated_rps else math.inf)

    def _next_search_rps(self, rounds_left: float) -> float | None:
        point, met, missed = self._tries[-1], *(each and each.step.rate_rps for each in (self._met, self._missed))
        if len(self._tries) >= MAX_STEPS or (
            met and self._clauses and rounds_left < self._manifest.design.looks[0] + 1
        ):
            return None
        has_stray_failure = not point.is_saturated and 0 < (~point.trials[0].measured.ok).sum() <= STRAY_FAILURES
        is_first_try = sum(each.step == point.step for each in self._tries) == 1
        if is_first_try and (point.missed == GENERATOR or (point.missed and has_stray_failure)):
            return point.step.rate_rps  # Retry once, because the problem may have been transient.
        if self._modelled:
            aim_rps = self._rate_to_confirm()
            is_near = 1 / MODEL_REACH < aim_rps / point.step.rate_rps < MODEL_REACH
            return None if is_near or len(self._tries) >= MODELLED_TRIES else aim_rps
        if met and missed:
            return self._closer_rps(met, missed, is_hurried=bool(self._clauses) and rounds_left < ROUNDS_TO_RESERVE + 1)
        if missed:
            served_rps = point.served_rps if point.is_saturated else missed
            return rounded_rps(min(missed, served_rps or missed) / 2) if len(self._searched) <= HALVINGS else None
        assert met
        max_rps = self._question.max_rate_rps or math.inf
        # A rate that was only just met is probably near the limit, unless the same was true of the rates before it.
        met_in_a_row = len(list(takewhile(lambda each: not each.missed, reversed(self._tries))))
        climb = min(CLIMB, max(point.headroom, NEAR**met_in_a_row))
        return min(rounded_rps(met * climb), max_rps) if met < max_rps else None

    def _closer_rps(self, met_rps: float, missed_rps: float, is_hurried: bool) -> float | None:
        """The next rate to try once some rate was met and a higher one missed."""
        middle_rps = rounded_rps(math.sqrt(met_rps * missed_rps))
        if missed_rps / met_rps > NEAR**2:
            return middle_rps
        misses = sum(bool(each.missed) and each.step.rate_rps <= NEAR * missed_rps for each in self._tries)
        is_lowest_miss = all(each.step.rate_rps >= missed_rps for each in self._tries if each.missed)
        line = self._line
        # Other work on the machine can spoil any one trial, so a miss ends the search only if something agrees with it.
        if misses == 1 and is_lowest_miss and not (line and line.limit_rps < missed_rps):
            return missed_rps
        if is_hurried:
            return None
        if not line:
            return middle_rps if missed_rps / met_rps > PRECISION else None
        estimated_rps = min(self._estimated_rps, self._question.max_rate_rps or math.inf)
        near = sum(1 / NEAR < each.step.rate_rps / estimated_rps < NEAR for each in self._tries)
        return rounded_rps(estimated_rps) if near < TRIALS_NEAR_LIMIT else None

    def _next_confirmation_rps(self, rounds_left: float) -> float | None:
        if not self._confirmations:
            return self._rate_to_confirm()
        last, looks = self._tries[-1], self._manifest.design.looks
        may_move = rounds_left >= looks[0] and len(self._confirmations) < ATTEMPTS
        has_failed = last.verdict in ("fail", "invalid") and len(last.trials) > 2
        is_last_chance = may_move and rounds_left < looks[0] + 1 and not self._confirmed
        if is_last_chance and last.rounds >= looks[0] and last.needed_rounds > 2 * (last.rounds + rounds_left):
            return rounded_rps(min(self._rate_to_confirm(), STEP_DOWN * last.step.rate_rps))
        if not has_failed and last.rounds not in looks:
            return last.step.rate_rps
        aim_rps = self._rate_to_confirm()
        if last.verdict == "pass":
            gain = WORTH_A_LONG_HOLD if self._modelled else WORTH_RISING
            is_worthwhile = aim_rps > gain * last.step.rate_rps and last is self._confirmations[-1]
            return aim_rps if is_worthwhile and may_move else None
        if last.verdict == "inconclusive" and last.rounds < looks[-1]:
            is_well_aimed = last.step.rate_rps < WORTH_FALLING * aim_rps
            if last.is_hopeful and (is_well_aimed or not may_move):
                return last.step.rate_rps
        if not may_move or self._confirmed or (last.verdict == "inconclusive" and last.has_too_few_samples):
            return None
        return self._lower_rps(last, aim_rps)

    def _rate_to_confirm(self) -> float:
        if self._modelled:
            return rounded_rps(
                min(BELOW_MODELLED_LIMIT * self._modelled.limit_rps, self._question.max_rate_rps or math.inf)
            )
        if not self._met:  # Only the model had put the first confirmation below the limit.
            return self._confirmations[0].step.rate_rps
        if not self._missed:
            return rounded_rps(self._found_rps)
        has_tail = any((each.metric.percent or 0) >= TAIL_PERCENT for each in self._clauses)
        fraction = STEP_DOWN if not self._line else BELOW_LIMIT_OF_TAIL if has_tail else BELOW_LIMIT
        return rounded_rps(min(fraction * self._estimated_rps, self._question.max_rate_rps or math.inf))

    def _lower_rps(self, last: Point, aim_rps: float) -> float:
        """Follow the estimate if it has fallen. If it has not, step down further with each attempt."""
        rate_rps = last.step.rate_rps * STEP_DOWN ** len(self._confirmations)
        if WORTH_FALLING * aim_rps <= last.step.rate_rps:
            rate_rps = max(aim_rps, rate_rps * STEP_DOWN**3)
        return rounded_rps(rate_rps)


def rounded_rps(rate_rps: float) -> float:
    """Round a rate down to three significant digits."""
    scale = 10.0 ** (math.floor(math.log10(rate_rps)) - 2)
    return float(f"{math.floor(rate_rps / scale + 1e-9) * scale:.3g}")
