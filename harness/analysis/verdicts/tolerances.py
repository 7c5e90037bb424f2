"""Judges one tolerance of a gate. It fails if its whole interval is beyond it, and passes if all of it is within."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from harness.analysis.digest import Digest
from harness.analysis.metric import TIMES, Metric
from harness.analysis.pairing import MIN_UNITS, Ratio, Sides
from harness.analysis.verdicts.rules import Tolerance
from harness.stats.intervals import Risks, finite, requests_needed, rounds_needed
from harness.stats.pairs import added_share
from harness.store.summary import Check

MIN_UNITS_FOR_A_VERDICT = 3


def ratio_check(tolerance: Tolerance, ratio: Ratio | None, rounds: int) -> Check:
    metric = tolerance.metric
    check = _unjudged(tolerance, "ratio")
    if not ratio:
        check.reason = "a side has too few measurements of it"
        return check
    check.value, check.low, check.high = map(finite, ratio.log.exp())
    check.baseline_value = finite(ratio.baseline)
    check.candidate_value = finite(ratio.candidate)
    check.rounds = rounds
    # The sign is flipped where needed, so that a larger value is always worse below.
    sign = -1 if metric.higher_is_better else 1
    limit = sign * math.log(tolerance.limit)
    value = sign * ratio.log.value
    best, worst = sorted([sign * ratio.log.low, sign * ratio.log.high])
    pass_risk = ratio.risks.low if metric.higher_is_better else ratio.risks.high
    needed_requests = samples_to_pass(metric, pass_risk)
    if ratio.units < MIN_UNITS_FOR_A_VERDICT:
        check.needed_rounds = MIN_UNITS * rounds
    elif best > limit:
        check.verdict = "fail"
        check.reason = "failures rank above every latency" if math.isinf(value) and metric.name in TIMES else None
    elif ratio.samples < needed_requests:
        check.needed_requests = needed_requests
        check.needed_rounds = math.ceil(rounds * needed_requests / ratio.samples)
    elif worst < limit:
        check.verdict = "pass"
    elif not math.isfinite(worst - best):
        check.reason = "in some of the pairs that figure falls on a failed request"
    elif abs(limit - value) < ratio.margin:
        check.reason = f"it lies within {math.expm1(ratio.margin):.0%} of its tolerance, "
        check.reason += "and the machine and the servers' processes alone may differ by that much"
    else:
        reach = worst - value if value < limit else value - best
        error = math.sqrt(max(0, reach**2 - ratio.margin**2))
        distance = math.sqrt(max(0, (limit - value) ** 2 - ratio.margin**2))
        units = rounds_needed(ratio.units, error, distance, pass_risk)
        check.needed_rounds = units and math.ceil(rounds * units / ratio.units)
    return check


def samples_to_pass(metric: Metric, risk: float) -> int:
    """With fewer, a slow share of the requests beyond the percentile could go unseen. This is MLPerf's rule."""
    return (requests_needed(0, 1 - metric.percent / 100, risk) or 0) if metric.percent else 1


def error_check(tolerance: Tolerance, trials: Sides, risks: Risks, rounds: int) -> Check:
    check = _unjudged(tolerance, "points")
    baseline = _failures(tolerance.metric, trials.baseline)
    candidate = _failures(tolerance.metric, trials.candidate)
    if not (baseline.requests and candidate.requests):
        check.reason = "a side has too few measurements of it"
        return check
    interval = added_share(baseline, candidate, risks)
    check.value, check.low, check.high = interval
    check.baseline_value = baseline.failed / baseline.requests
    check.candidate_value = candidate.failed / candidate.requests
    check.rounds = rounds
    if interval.low > tolerance.limit:
        check.verdict = "fail"
    elif interval.high < tolerance.limit:
        check.verdict = "pass"
    elif distance := abs(tolerance.limit - interval.value):
        growth = (interval.high - interval.value) / distance
        check.needed_rounds = math.ceil(rounds * (growth**2 if candidate.failed else growth))
    if candidate.failed:
        check.reason = f"{candidate.failed:,} of the candidate's {candidate.requests:,} requests failed"
    return check


class _Failures(NamedTuple):
    failed: int
    requests: int


def _failures(metric: Metric, trials: Sequence[Digest]) -> _Failures:
    failed = count = 0
    for trial in trials:
        has_failed = trial.has_failed
        if metric.group:
            has_failed = has_failed[metric.covers(trial.requests, trial)]
        failed += int(has_failed.to_numpy().sum())
        count += len(has_failed)
    return _Failures(failed, count)


def _unjudged(tolerance: Tolerance, unit: str) -> Check:
    metric = str(tolerance.metric)
    return Check(rule=tolerance.text, metric=metric, unit=unit, limit=tolerance.limit, verdict="inconclusive")
