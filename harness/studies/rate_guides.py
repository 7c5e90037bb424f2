"""The two ways in which a capacity search places the limit, and so chooses its rates.

A bracket raises the rate until a trial misses, and then closes in with single trials and point estimates. Where the
queue model explains the holds, it places the limit from one trial near it, and no miss is needed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import ClassVar

from harness.analysis.digest import Digest
from harness.analysis.metric import TIMES
from harness.analysis.queue_model import MODELLED_TIMES
from harness.analysis.verdicts.rules import Clause
from harness.store.summary import BUDGET, GENERATOR, MAX_RATE, SATURATION
from harness.studies.rate_limit import Line, modelled_line, slots_of_a_replica, tightest_line
from harness.studies.rate_point import Tries

CLIMB = 1.5
PRECISION = 1.06
HALVINGS = 4
NEAR = 1.12
TRIALS_NEAR_LIMIT = 4
STEP_DOWN = 0.93
BELOW_LIMIT = 0.9
BELOW_MODELLED_LIMIT = 0.89
BELOW_LIMIT_OF_TAIL = 0.85
"""These are the fractions of the estimated limit to confirm. Without a model, a high percentile needs more room."""
TAIL_PERCENT = 90
MODEL_REACH = 1.3
"""The model is trusted within this factor of the rate that it was fitted at."""
MODELLED_TRIES = 3
ROUNDS_TO_RESERVE = 12
"""A bracket stops refining its estimate when the time left would hold only this many rounds of confirmation."""


@dataclass(frozen=True)
class Guide(ABC):
    WORTH_RISING: ClassVar[float]
    """After a pass, a higher rate is confirmed only if the estimate calls for one that is higher by this factor."""

    FALL: ClassVar[float] = STEP_DOWN
    """After a confirmation that did not pass, the next is lower by this factor, unless the estimate says how far."""

    tries: Tries
    max_rps: float

    @abstractmethod
    def next_search_rps(self, rounds_left: float) -> float | None:
        """It is None once the limit is placed well enough."""

    @property
    @abstractmethod
    def rps_to_confirm(self) -> float | None:
        """It is None if no rate is known to be worth confirming."""

    @property
    @abstractmethod
    def estimated_rps(self) -> float: ...

    @property
    @abstractmethod
    def upper_rps(self) -> float | None:
        """A rate that is above the limit, if one is known."""

    @property
    @abstractmethod
    def limit_if_none_missed(self) -> str:
        """What limits the result if no higher rate was missed."""


def guide_for(tries: Tries, clauses: Sequence[Clause], trials: Sequence[Digest], max_rps: float) -> Guide:
    """The model is that of the latest hold that it fits. It ends once a rate was missed for a cause that it lacks."""
    holds = [each for each in trials if each.info.gives_results and each.info.rate_rps]
    fitted = [each for each in holds if each.is_valid and each.queue_fit]
    known = {None, SATURATION, GENERATOR, *(each.text for each in clauses if each.metric.name in MODELLED_TIMES)}
    fit = fitted[-1].queue_fit if fitted else None
    if fit and all(each.missed in known or each.is_unproven for each in tries.points):
        model = fit.model.limited_to(slots_of_a_replica(trials, len(fit.model.replicas)))
        if line := modelled_line(clauses, fitted[-1], model):
            return ByModel(tries, max_rps, line)
    if any(each.info.recorded_sessions for each in holds):
        return CoarseBracket(tries, max_rps, clauses, holds)
    return Bracket(tries, max_rps, clauses, holds)


@dataclass(frozen=True)
class ByModel(Guide):
    WORTH_RISING = 1.1  # Each confirmation takes minutes.

    line: Line

    def next_search_rps(self, rounds_left: float) -> float | None:
        is_near = 1 / MODEL_REACH < self.rps_to_confirm / self.tries.last.step.rate_rps < MODEL_REACH
        return None if is_near or len(self.tries.in_order) >= MODELLED_TRIES else self.rps_to_confirm

    @property
    def rps_to_confirm(self) -> float:
        return rounded_rps(min(BELOW_MODELLED_LIMIT * self.line.limit_rps, self.max_rps))

    @property
    def estimated_rps(self) -> float:
        return self.line.limit_rps

    @property
    def upper_rps(self) -> float:
        return self.line.upper_rps

    @property
    def limit_if_none_missed(self) -> str:
        return MAX_RATE if self.tries.reported.step.rate_rps == self.max_rps else self.line.clause


@dataclass(frozen=True)
class Bracket(Guide):
    WORTH_RISING = 1.015

    clauses: Sequence[Clause]
    holds: Sequence[Digest]

    def next_search_rps(self, rounds_left: float) -> float | None:
        tries = self.tries
        point = self.tries.last
        if tries.met and tries.missed:
            is_hurried = bool(self.clauses) and rounds_left < ROUNDS_TO_RESERVE + 1
            return self._closer_rps(tries.met.step.rate_rps, tries.missed.step.rate_rps, is_hurried)
        if tries.missed:
            missed_rps = tries.missed.step.rate_rps
            served_rps = point.served_rps if point.is_saturated else missed_rps
            if len(tries.searched) > HALVINGS:
                return None
            return rounded_rps(min(missed_rps, served_rps or missed_rps) / 2)
        assert tries.met
        met_rps = tries.met.step.rate_rps
        # A rate that was only just met is probably near the limit, unless the same was true of the rates before it.
        met_in_a_row = len(list(takewhile(lambda each: not each.missed, reversed(tries.in_order))))
        climb = min(CLIMB, max(point.headroom, NEAR**met_in_a_row))
        return min(rounded_rps(met_rps * climb), self.max_rps) if met_rps < self.max_rps else None

    @property
    def rps_to_confirm(self) -> float | None:
        if not self.tries.met:
            return None
        if not self.tries.missed:
            return rounded_rps(self.tries.found_rps)
        has_tail = any((each.metric.percent or 0) >= TAIL_PERCENT for each in self.clauses)
        fraction = STEP_DOWN
        if self._line:
            fraction = BELOW_LIMIT_OF_TAIL if has_tail else BELOW_LIMIT
        return rounded_rps(min(fraction * self.estimated_rps, self.max_rps))

    @property
    def estimated_rps(self) -> float:
        found_rps = self.tries.found_rps
        if not self._line:
            return found_rps
        saturated_rps = [each.served_rps for each in self.tries.searched if each.is_saturated and each.served_rps]
        return min(self._line.limit_rps, max(*saturated_rps, found_rps) if saturated_rps else math.inf)

    @property
    def upper_rps(self) -> float | None:
        if self._line:
            return self._line.upper_rps
        return self.tries.missed.step.rate_rps if self.tries.met and self.tries.missed else None

    @property
    def limit_if_none_missed(self) -> str:
        met = self.tries.met
        return MAX_RATE if not met or met.step.rate_rps >= self.max_rps else BUDGET

    @cached_property
    def _line(self) -> Line | None:
        """The fit of a latency clause, if the limit is one that latency approaches gradually."""
        met = self.tries.met
        missed = self.tries.missed
        if not (met and missed) or missed.missed == GENERATOR:
            return None
        line = tightest_line(self.clauses, self.holds, met.step.rate_rps)
        is_explained = any(missed.missed == each.text and each.metric.name in TIMES for each in self.clauses)
        return line if line and (is_explained or line.limit_rps < missed.step.rate_rps) else None

    def _closer_rps(self, met_rps: float, missed_rps: float, is_hurried: bool) -> float | None:
        """The next rate to try once some rate was met and a higher one missed."""
        middle_rps = rounded_rps(math.sqrt(met_rps * missed_rps))
        tries = self.tries.in_order
        line = self._line
        if missed_rps / met_rps > NEAR**2:
            return middle_rps
        misses = sum(bool(each.missed) and each.step.rate_rps <= NEAR * missed_rps for each in tries)
        is_lowest_miss = all(each.step.rate_rps >= missed_rps for each in tries if each.missed)
        # Other work on the machine can spoil any one trial, so a miss ends the search only if something agrees with it.
        if misses == 1 and is_lowest_miss and not (line and line.limit_rps < missed_rps):
            return missed_rps
        if is_hurried:
            return None
        if not line:
            return middle_rps if missed_rps / met_rps > PRECISION else None
        estimated_rps = min(self.estimated_rps, self.max_rps)
        near = sum(1 / NEAR < each.step.rate_rps / estimated_rps < NEAR for each in tries)
        return rounded_rps(estimated_rps) if near < TRIALS_NEAR_LIMIT else None


@dataclass(frozen=True)
class CoarseBracket(Bracket):
    """For recorded sessions. Each step first fills a cache, and has too few sessions to tell close rates apart."""

    WORTH_RISING = math.inf
    STEP = 1.4
    FALL = 1 / STEP

    def next_search_rps(self, rounds_left: float) -> float | None:
        met = self.tries.met
        missed = self.tries.missed
        if met and missed:
            met_rps = met.step.rate_rps
            missed_rps = missed.step.rate_rps
            return rounded_rps(math.sqrt(met_rps * missed_rps)) if missed_rps / met_rps > self.STEP**1.5 else None
        growth = self.STEP ** len(self.tries.searched)
        if missed:
            return rounded_rps(missed.step.rate_rps / growth) if len(self.tries.searched) <= HALVINGS else None
        assert met
        return min(rounded_rps(met.step.rate_rps * growth), self.max_rps) if met.step.rate_rps < self.max_rps else None

    @cached_property
    def _line(self) -> Line | None:
        """Latency turns sharply upwards once the cache overflows, so no line is fitted."""
        return None


def rounded_rps(rate_rps: float) -> float:
    """Round a rate down to three significant digits."""
    scale = 10.0 ** (math.floor(math.log10(rate_rps)) - 2)
    return float(f"{math.floor(rate_rps / scale + 1e-9) * scale:.3g}")
