"""Estimates the rate at which a latency clause reaches its limit, from all the trials near that rate.

One short trial is too noisy to place the limit. A trial's headroom, the limit divided by the measured value, falls
almost linearly with the rate: for an M/M/1 queue it does so exactly. The line through the headrooms is a robust fit, so
a trial that other work on the machine spoiled moves it little. Long holds are too few for a line, so there the queue
model places the limit.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from harness.analysis.conversations import count_of_conversations
from harness.analysis.curves import answered_in, batch_limit
from harness.analysis.digest import Digest
from harness.analysis.metric import TIMES
from harness.analysis.queue_fleet import FleetModel
from harness.analysis.steady import MODEL_ERROR, is_modelled, scaled_figure
from harness.analysis.verdicts.rules import Clause
from harness.plan.holds import highest_rps

NEARBY = 1.7
"""Trials count if their rate is within this factor of the expected limit."""
MIN_TRIALS = 4
MIN_SPAN = 1.1
MAX_HEADROOM = 3
STANDARD_ERRORS = 2.5
SLOPE_ERROR = 0.3
"""The slope is known only roughly, which matters in proportion to the distance that it is extended over."""
MAX_STRAY = 0.1
"""No one trial's estimate of the limit counts as further than this fraction from their median."""


class Line(NamedTuple):
    """Headroom as a function of the rate."""

    limit_rps: float
    """The rate at which the headroom is 1."""
    error_rps: float
    """The standard error of `limit_rps`."""
    clause: str

    @property
    def upper_rps(self) -> float:
        return self.limit_rps + STANDARD_ERRORS * self.error_rps


def tightest_line(clauses: Sequence[Clause], trials: Sequence[Digest], near_rps: float) -> Line | None:
    """The line of the clause that reaches its limit first, or None if no clause does so gradually near this rate."""
    nearby = [
        each
        for each in trials
        if each.is_valid and not each.is_overloaded and 1 / NEARBY <= (each.info.rate_rps or 0) / near_rps <= NEARBY
    ]
    lines = [_line(clause, nearby) for clause in clauses if clause.metric.name in TIMES]
    return min((each for each in lines if each and 1 / NEARBY < each.limit_rps / near_rps < NEARBY), default=None)


def slots_of_a_replica(trials: Sequence[Digest], replicas: int) -> float:
    """The batch limit that the bursts showed, or that every replica reached in some hold."""
    limit = batch_limit(answered_in(trials), streams=True)
    fits = filter(None, (each.queue_fit for each in trials if each.info.gives_results and each.is_valid))
    reached = [max(each.slots for each in fit.model.replicas) for fit in fits if len(fit.model.replicas) == replicas]
    return min([math.ceil(limit / replicas) if limit else math.inf, *reached])


def modelled_line(clauses: Sequence[Clause], hold: Digest, model: FleetModel) -> Line | None:
    """The limit by the queue model of one hold, with each figure scaled to what the hold measured.

    `model` is the hold's, with any batch limit that this hold did not reach, or without one of its replicas.
    """
    modelled = [each for each in clauses if is_modelled(each.metric, [hold])]
    if not modelled:
        return None
    fit = hold.queue_fit
    if not fit:
        return None
    # At this rate, each replica has the load that it was fitted at.
    fitted_rps = fit.rate_rps * len(model.replicas) / len(fit.model.replicas)

    @cache
    def excess(rate_rps: float) -> dict[str, float]:
        run = fit.run(model, rate_rps)
        return {each.text: scaled_figure(each.metric, hold, run) / each.limit for each in modelled}

    peak_rps = min(fit.peak_rps(model), MAX_HEADROOM * fit.rate_rps)
    if not peak_rps:
        return None
    limit_rps = highest_rps(lambda rate_rps: all(each < 1 for each in excess(rate_rps).values()), peak_rps)
    if not limit_rps:
        return None
    at_limit = excess(limit_rps)
    error_rps = math.hypot(MODEL_ERROR * limit_rps, SLOPE_ERROR * (limit_rps - fitted_rps))
    return Line(limit_rps, error_rps, max(at_limit, key=at_limit.__getitem__))


def _arrivals_per_s(trial: Digest) -> float:
    return count_of_conversations(trial.paced.measured, trial.info) / trial.info.timing.duration_s


def _line(clause: Clause, trials: Sequence[Digest]) -> Line | None:
    points = []
    for trial in trials:
        value = clause.metric.of(clause.metric.sample(trial))
        if math.isfinite(value):
            # A short trial's arrivals stray from its nominal rate, which explains much of the scatter in its latency.
            points.append((_arrivals_per_s(trial), min(MAX_HEADROOM, clause.limit / value)))
    # The slope between two nearly equal rates is all noise.
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in combinations(sorted(points), 2) if x2 >= MIN_SPAN * x1]
    if len(points) < MIN_TRIALS or not slopes:
        return None
    slope = float(np.median(slopes))
    if slope >= 0:
        return None
    rates_rps, headrooms = np.array(points).T
    crossings_rps = rates_rps + (1 - headrooms) / slope
    median_rps = float(np.median(crossings_rps))
    # The curve bends a little, so the trials nearest the limit place it best.
    nearest = np.argsort(np.abs(rates_rps - median_rps), kind="stable")[: max(MIN_TRIALS, len(points) - 2)]
    crossings_rps = crossings_rps[nearest]
    # With these weights it is the latencies that are averaged, and not their reciprocals.
    weights = 1 / headrooms[nearest].clip(0.7)
    clipped_rps = crossings_rps.clip(median_rps * (1 - MAX_STRAY), median_rps * (1 + MAX_STRAY))
    limit_rps = float(np.average(clipped_rps, weights=weights))
    scatter_rps = float(crossings_rps.std(ddof=1)) / math.sqrt(len(nearest))
    extended_rps = limit_rps - float(np.median(rates_rps[nearest]))
    return Line(limit_rps, math.hypot(scatter_rps, SLOPE_ERROR * extended_rps), clause.text)
