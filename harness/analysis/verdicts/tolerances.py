"""A candidate against a baseline.

A metric fails when its whole confidence interval is beyond its tolerance, and passes when all of it is within. One
failing metric fails the gate, so the metrics share the risk of a false fail. A pass needs every metric, so its risk
needs no correction. A gate that may extend has an interim and a final analysis, and spends half of each risk on each.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from harness.analysis.comparison import THROUGHPUT, Sides
from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.intervals import Interval, Risks, difference, finite, proportion, rounds_needed
from harness.analysis.metric import TIMES
from harness.analysis.verdicts.clauses import SECTIONS, more_rounds
from harness.analysis.verdicts.health_checks import crash_check, deny_pass, mark_invalid, worst
from harness.analysis.verdicts.rules import Tolerance, parse_tolerance
from harness.store.records import Manifest
from harness.store.summary import NOT_OVERLOADED, Check

RISK = 0.05
MIN_OUTPUT_RATIO = 0.95
MIN_ROUNDS_WITH_FAILURES = 3
"""From this many rounds on, it is not chance if one side has failures in every round and the other in none."""


def gate_checks(manifest: Manifest, trials: Sequence[Digest]) -> list[Check]:
    question, labels = manifest.question, [target.label for target in manifest.targets]
    metrics = sum(len(rules.tolerances) for rules in question.rules.values())
    checks = []
    for profile, rules in question.rules.items():
        if rules.tolerances:
            both = [
                [each for each in trials if (each.info.target, each.info.profile) == (label, profile)]
                for label in labels
            ]
            for check in _checks(list(map(parse_tolerance, rules.tolerances)), both, metrics, question.analysis_rounds):
                check.target, check.profile = labels[1], profile
                checks.append(check)
    return checks


def should_extend(checks: Sequence[Check]) -> bool:
    return worst(check.verdict for check in checks) == "inconclusive"


def judge(tolerance: Tolerance, sides: Sides, metrics: int, analyses: int) -> Check:
    """Judge one tolerance. `metrics` and `analyses` count those of the whole gate, which share its risks."""
    metric, is_share = tolerance.metric, tolerance.metric.name == "error_rate"
    check = Check(
        rule=tolerance.text,
        metric=str(metric),
        unit="points" if is_share else "ratio",
        limit=tolerance.limit,
        rounds=sides.rounds,
        verdict="inconclusive",
    )
    if not sides.rounds or not all(any(map(len, side)) for side in (sides.baseline, sides.candidate)):
        check.reason = "a side has no measurement of it"
        return check
    if not sides.is_enough_for(metric):
        check.needed_requests = math.ceil(round(100 / (100 - (metric.percent or 0)), 6))
        check.reason = (
            f"every trial needs {check.needed_requests:,} requests for it, or better 20 times that: raise --duration"
        )
        return check
    pass_risk, fail_risk = RISK / analyses, RISK / analyses / metrics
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
    if math.isinf(value) and sides.rounds < MIN_ROUNDS_WITH_FAILURES:
        check.needed_rounds, check.reason = SECTIONS, f"that figure falls on a failed request: use --rounds {SECTIONS}"
    elif best > limit:
        check.verdict = "fail"
        check.reason = "failures rank above every latency" if math.isinf(best) and metric.name in TIMES else None
    elif most < limit:
        check.verdict = "pass"
    elif sides.rounds == 1:
        check.needed_rounds, check.reason = (
            SECTIONS,
            f"one round per side gives no verdict: measure both with --rounds {SECTIONS}",
        )
    elif math.isnan(value):
        check.reason = "in some rounds that figure falls on a failed request"
    else:
        margin, risk = (most - value, pass_risk) if value < limit else (value - best, fail_risk)
        check.needed_rounds = rounds_needed(sides.rounds, margin, abs(limit - value), risk)
        if is_share and check.needed_rounds:  # A bound on a count narrows no faster than the count grows.
            check.needed_rounds = max(check.needed_rounds, math.ceil(sides.rounds * margin / abs(limit - value)))
        check.reason = more_rounds(check.needed_rounds, sides.rounds, "tolerance")
    return check


def _checks(
    tolerances: Sequence[Tolerance], both: Sequence[Sequence[Digest]], metrics: int, analysis_rounds: Sequence[int]
) -> Iterator[Check]:
    rounds = [[trial for trial in side if trial.info.role == "measured"] for side in both]
    saturating = [[trial for trial in side if trial.info.role == "saturating"] for side in both]
    valid_rounds, valid_saturating = (
        [[trial for trial in side if trial.is_valid] for side in kind] for kind in (rounds, saturating)
    )
    is_closed = any(trial.info.concurrency for side in rounds for trial in side)
    overloaded = mostly_overloaded(rounds[1], valid_only=True)
    for tolerance in tolerances:
        saturates = tolerance.metric == THROUGHPUT and not is_closed
        ran, valid = (saturating, valid_saturating) if saturates else (rounds, valid_rounds)
        check = judge(tolerance, Sides.of(tolerance.metric, *valid), metrics, len(analysis_rounds))
        if tolerance.metric.name in TIMES and not all(trial.measured.ok.all() for trial in valid[0]):
            # The baseline's failures would hide any slowdown, so also compare the successes alone.
            served = judge(
                tolerance,
                Sides.of(replace(tolerance.metric, counts_failures=False), *valid),
                metrics,
                len(analysis_rounds),
            )
            if served.verdict == "fail" and any(trial.is_overloaded for trial in valid[0]):
                deny_pass(check, "its successes were slower than those of the baseline, which shed load")
            elif worst([check.verdict, served.verdict]) != check.verdict:
                check = served
                check.reason = check.reason or "this compares only the successes, as the baseline has failures too"
        if (count := min(map(len, ran))) not in analysis_rounds:
            deny_pass(check, stopped := f"it was stopped after {count} rounds")
            if check.needed_rounds and check.needed_rounds <= analysis_rounds[0]:
                check.reason = stopped
        if overloaded and not saturates:
            deny_pass(check, "the candidate was overloaded, so its figures are not comparable")
        if tolerance.metric.name != "error_rate" and _does_less_work(*valid_rounds):
            deny_pass(check, "the candidate's outputs were shorter, so it did less work: pass --ignore-eos")
        if list(map(len, valid)) != list(map(len, ran)):
            mark_invalid(check)
        check.reason = check.reason or ("it is measured at saturation, in trials of its own" if saturates else None)
        yield check
    if overloaded and valid_rounds[0] and not any(trial.is_overloaded for trial in valid_rounds[0]):
        yield Check(rule=NOT_OVERLOADED, verdict="fail", reason="it shed load or fell behind, and the baseline did not")
    yield from crash_check(both[1])


def _error_rate_increase(sides: Sides, risks: Risks) -> Interval:
    """Confidence interval for the increase in the error rate.

    It is the wider of the interval between rounds and Newcombe's combination of each side's exact bounds.
    """
    before, after = (
        proportion(round(sum(each.sum() for each in side)), sum(map(len, side)), own)
        for side, own in ((sides.baseline, Risks(*risks[::-1])), (sides.candidate, risks))
    )
    rates = [np.array([each.mean() for each in side]) for side in (sides.baseline, sides.candidate)]
    spread = difference(rates[0], rates[1], sides.paired, risks)
    return spread.widened(
        spread.value - math.hypot(after.value - after.low, before.high - before.value),
        spread.value + math.hypot(after.high - after.value, before.value - before.low),
    )


def _does_less_work(baseline: Sequence[Digest], candidate: Sequence[Digest]) -> bool:
    def given_share(side: Sequence[Digest]) -> float:
        counted = [trial.succeeded.dropna(subset="tokens") for trial in side]
        asked = sum(each.requested_output_tokens.fillna(1).sum() for each in counted)
        return float(sum(each.tokens.sum() for each in counted) / asked) if asked else math.nan

    return given_share(candidate) < MIN_OUTPUT_RATIO * given_share(baseline)
