"""Judges one tolerance of a gate: the candidate's metric against the baseline's.

A metric fails when its whole confidence interval is beyond its tolerance, and passes when all of it is within. One
failing metric fails the gate, so the metrics share the risk of a false fail. A pass needs every metric, so its risk
needs no such correction. Both risks are spread over the gate's analyses.
"""

import math
from typing import NamedTuple

import numpy as np

from harness.analysis.intervals import BIAS_Z, Interval, Risks, difference, finite, proportion, rounds_needed
from harness.analysis.metric import TIMES
from harness.analysis.sequential import risk_per_analysis
from harness.analysis.sides import Sides
from harness.analysis.verdicts.clauses import SECTIONS, more_rounds
from harness.analysis.verdicts.rules import Tolerance
from harness.store.records import Question
from harness.store.summary import Check

RISK, ADAPTIVE_RISK = 0.05, 0.025
"""An adaptive gate takes less, so that its errors stay under 5% although its intervals are approximate."""
MIN_UNITS_WITH_FAILURES = 3
"""From this many rounds or slices on, it is not chance if one side has failures throughout and the other has none."""
WIDENINGS = (1, 1.5, 2, 2.5, 3)
"""The multiples of a default tolerance that a gate may choose among."""
HALF_WIDTHS_TO_SETTLE = 1.8
"""An unchanged server nearly always passes a tolerance of this many half-widths of the interval."""


class GateRisks(NamedTuple):
    """The risks at one analysis of one metric."""

    false_pass: float
    false_fail: float

    @classmethod
    def of(cls, question: Question) -> "GateRisks":
        analyses, metrics = len(question.analysis_rounds), sum(len(each.tolerances) for each in question.rules.values())
        if not question.is_adaptive:
            return cls(RISK / analyses, RISK / analyses / metrics)
        return cls(risk_per_analysis(ADAPTIVE_RISK, analyses), risk_per_analysis(ADAPTIVE_RISK / metrics, analyses))


def widened(tolerance: Tolerance, check: Check, progress: float) -> Tolerance | None:
    """The narrowest multiple of a default tolerance that the whole budget can settle, or None if there is none.

    The choice depends on the width of the interval, and not on its position. `progress` is the share of the budget
    that gave `check`.
    """
    if check.value is None or not check.low or not check.high:
        return None
    half_width = math.log(check.high / check.low) / 2 * math.sqrt(progress)
    for factor in WIDENINGS:
        fraction = round(tolerance.fraction * factor, 2)
        choice = Tolerance(f"{tolerance.metric}={fraction:.0%}", tolerance.metric, fraction)
        if abs(math.log(choice.limit)) >= HALF_WIDTHS_TO_SETTLE * half_width:
            return choice
    return None


def judge(tolerance: Tolerance, sides: Sides, gate_risks: GateRisks) -> Check:
    metric, is_share = tolerance.metric, tolerance.metric.name == "error_rate"
    check = Check(
        rule=tolerance.text,
        metric=str(metric),
        unit="points" if is_share else "ratio",
        limit=tolerance.limit,
        rounds=sides.units,
        verdict="inconclusive",
    )
    if not sides.units or not all(any(map(len, side)) for side in (sides.baseline, sides.candidate)):
        check.reason = "a side has no measurement of it"
        return check
    if not sides.is_enough_for(metric):
        check.needed_requests = math.ceil(round(100 / (100 - (metric.percent or 0)), 6))
        unit = "each side" if sides.pooled else "every trial"
        check.reason = (
            f"{unit} needs {check.needed_requests:,} requests for it, or better 20 times that: raise --duration"
        )
        return check
    pass_risk, fail_risk = gate_risks
    risks = Risks(pass_risk, fail_risk) if metric.higher_is_better else Risks(fail_risk, pass_risk)
    interval = _error_rate_increase(sides, risks) if is_share else sides.log_ratio(metric, risks)
    check.value, check.low, check.high = map(finite, interval if is_share else interval.exp())
    with np.errstate(divide="ignore"):
        typical = [each.mean() if is_share else np.exp(np.log(each).mean()) for each in sides.values(metric)]
    check.baseline_value, check.candidate_value = map(finite, typical)
    # Flip the sign where needed, so that a larger value is always worse below.
    sign = -1 if metric.higher_is_better else 1
    limit = sign * (tolerance.limit if is_share else math.log(tolerance.limit))
    value, (best, most) = sign * interval.value, sorted([sign * interval.low, sign * interval.high])
    if math.isinf(value) and sides.units < MIN_UNITS_WITH_FAILURES:
        check.needed_rounds, check.reason = SECTIONS, f"that figure falls on a failed request: use --rounds {SECTIONS}"
    elif best > limit:
        check.verdict = "fail"
        check.reason = "failures rank above every latency" if math.isinf(best) and metric.name in TIMES else None
    elif most < limit:
        check.verdict = "pass"
    elif sides.units == 1:
        check.needed_rounds, check.reason = (
            SECTIONS,
            f"one round per side gives no verdict: measure both with --rounds {SECTIONS}",
        )
    elif math.isnan(value):
        check.reason = "in some rounds that figure falls on a failed request"
    elif sides.are_slices and not is_share and abs(limit - value) < BIAS_Z * sides.bias_sd:
        check.reason = "it lies nearer to its tolerance than two processes of the same code may differ"
    else:
        margin, risk = (most - value, pass_risk) if value < limit else (value - best, fail_risk)
        check.needed_rounds = rounds_needed(sides.units, margin, abs(limit - value), risk)
        if is_share and check.needed_rounds:  # A bound on a count narrows no faster than the count grows.
            check.needed_rounds = max(check.needed_rounds, math.ceil(sides.units * margin / abs(limit - value)))
        check.reason = more_rounds(check.needed_rounds, sides.units, "tolerance")
    return check


def _error_rate_increase(sides: Sides, risks: Risks) -> Interval:
    """Confidence interval for the increase in the error rate.

    It is the wider of the interval between rounds and Newcombe's combination of each side's exact bounds.
    """
    before, after = (
        proportion(round(sum(each.sum() for each in side)), sum(map(len, side)), own)
        for side, own in ((sides.baseline, Risks(*risks[::-1])), (sides.candidate, risks))
    )
    rates = [np.array([each.mean() if len(each) else 0 for each in side]) for side in (sides.baseline, sides.candidate)]
    spread = difference(rates[0], rates[1], sides.paired, risks)
    if sides.pooled:  # Slices differ in size, so the mean of their rates is not the rate.
        spread = Interval(*(each + after.value - before.value - spread.value for each in spread))
    return spread.widened(
        spread.value - math.hypot(after.value - after.low, before.high - before.value),
        spread.value + math.hypot(after.high - after.value, before.value - before.low),
    )
