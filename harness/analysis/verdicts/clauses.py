"""Judges one target against an SLO. A clause passes when its whole confidence interval is within its limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest, falls_behind, mostly_overloaded, rounds_in
from harness.analysis.fleet.load import Load
from harness.analysis.metric import TIMES, Metric, as_covered
from harness.analysis.overload import unfilled_fraction
from harness.analysis.steady import is_modelled, steady_interval
from harness.analysis.verdicts.doubts import repeat_doubts, withheld_doubts, work_doubts
from harness.analysis.verdicts.health_checks import advise, crash_check, deny_pass, invalidate_if_spoiled, rule_out_pass
from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.tolerances import samples_to_pass
from harness.stats.blocks import REQUESTS_FOR_A_MEAN, share, time_interval
from harness.stats.intervals import (
    Interval,
    Risks,
    Sample,
    finite,
    proportion,
    requests_needed,
    rounds_needed,
    sectioned,
)
from harness.stats.spending import risk_at_look
from harness.store.manifest import Manifest
from harness.store.summary import NOT_OVERLOADED, Check

SECTIONS = 5
FALSE_PASS_RISK = 0.03
ALL_FALSE_FAILS = 0.05
"""These two hold over all looks."""
RISK = 0.01
"""The intervals are approximate, so no one look takes more than this."""
CONFIRMATION_RISK = 0.1
"""A capacity search confirms only a rate that other trials have already put below the limit. Both would have to be
wrong for it to report too high a rate, so the confirmation alone may take more risk."""
ERROR_BURST_FACTOR = 2
BLOCK_LATENCIES = 20
"""A block of a trial can replace a round only if it lasts this many times the mean latency."""
STILL_FILLING = 0.25
COUNTS = ("error_rate", "throughput", "output_tokens_per_s")


def slo_checks(
    target: str, profile: str, clauses: Sequence[Clause], trials: Sequence[Digest], manifest: Manifest, count: int
) -> list[Check]:
    """Judge each clause. `count` is the number of clauses in the whole run, which share the risk of a false fail."""
    if not clauses:
        return []
    holds = [trial for trial in trials if trial.is_valid]
    rounds = rounds_in(trials)
    blocks = math.ceil(SECTIONS / rounds) if rounds else 0
    risk, pass_risk = _risks(manifest, rounds, count)
    is_steady = not any(trial.info.spikes or trial.info.stages for trial in holds)
    covered = as_covered([each.metric for each in clauses], trials)
    doubts = list(_reasons_not_to_pass([each for each in covered if each.is_valid], manifest))
    checks = []

    def judged(clause: Clause) -> Check:
        samples = (block_samples(clause.metric, clauses, each, blocks * each.info.rounds) for each in holds)
        return judge(clause, list(chain.from_iterable(samples)), risk, is_steady, pass_risk, holds)

    for clause in clauses:
        check = judged(clause)
        checks.append(check)
        if check.verdict == "fail" and clause.metric.name in ("latency", "ttft"):
            without_lag = judged(replace(clause, metric=replace(clause.metric, counts_send_lag=False)))
            if without_lag.value is not None and clause.is_met_by(without_lag.value):
                check.verdict = "inconclusive"
                check.reason = "only the load generator's own delays put it over its limit"
        check.target = target
        check.profile = profile
        check.rounds = rounds
        if check.needed_requests:
            samples = sum(len(clause.metric.sample(trial)) for trial in holds)
            check.needed_rounds = math.ceil(rounds * check.needed_requests / samples)
        elif check.needed_rounds:  # So far it counts blocks.
            check.needed_rounds = max(SECTIONS, math.ceil(check.needed_rounds / blocks))
        if blocks > 1 and check.verdict == "pass":
            _qualify_pass_by_blocks(check, clause.metric, holds, blocks)
        advise(check, manifest.design, trials)
        for doubt in doubts:
            deny_pass(check, doubt)
        for doubt in clause_doubts(clause, clauses, holds):
            rule_out_pass(check, doubt)
        invalidate_if_spoiled(check, trials)
    if mostly_overloaded(covered, valid_only=True):
        overloaded = sum(each.is_overloaded for each in covered if each.is_valid)
        reason = f"it was overloaded in {overloaded} of {len(trials)} rounds"
        checks.append(Check(target=target, profile=profile, rule=NOT_OVERLOADED, verdict="fail", reason=reason))
    return checks + crash_check(trials)


def _risks(manifest: Manifest, rounds: int, clauses: int) -> tuple[float, float]:
    """The risks of a false fail and of a false pass at this look. The earliest looks cannot pass, and spend none."""
    looks = manifest.design.looks
    passing_looks = tuple(each for each in looks if each >= min(manifest.design.first_pass, looks[-1]))
    if manifest.question.finds_rate:  # Each confirmation has its own looks, so the end of the search says nothing.
        fail_risk = risk_at_look(ALL_FALSE_FAILS / clauses, looks, rounds, is_last=False)
        return min(RISK, fail_risk), risk_at_look(CONFIRMATION_RISK, passing_looks, rounds, is_last=False)
    fail_risk = risk_at_look(ALL_FALSE_FAILS / clauses, looks, rounds, manifest.reached_limit)
    return min(RISK, fail_risk), min(RISK, risk_at_look(FALSE_PASS_RISK, passing_looks, rounds, manifest.reached_limit))


def clause_doubts(clause: Clause, clauses: Sequence[Clause], trials: Sequence[Digest]) -> Iterator[str]:
    """Why the clause cannot pass, whatever its figure. Goodput rests on all the other clauses."""
    rested_on = clauses if clause.metric.name == "goodput" else [clause]
    yield from withheld_doubts([each.metric for each in rested_on], trials)
    yield from work_doubts(clause.metric, clause.limit, trials).values()
    yield from repeat_doubts(trials)


def judge(
    clause: Clause,
    parts: Sequence[Sample],
    false_fail_risk: float = RISK,
    is_steady: bool = True,
    false_pass_risk: float = RISK,
    holds: Sequence[Digest] = (),
) -> Check:
    """Judge one clause. `parts` are the samples of independent rounds, each in time order.

    Pass `is_steady=False` if the rate varies, because that would be mistaken for autocorrelation in the queue.
    If the queue model explains the `holds` that the parts came from, it takes their luck out of the interval.
    """
    metric = clause.metric
    if metric.name in TIMES:
        unit = "ms"
    elif metric.higher_is_better:
        unit = "per_s"
    else:
        unit = "fraction"
    check = Check(rule=clause.text, metric=str(metric), unit=unit, limit=clause.limit, verdict="inconclusive")
    filled = [part for part in parts if len(part)]
    if not filled:
        check.reason = "no finished trial has a measurement of it"
        return check
    risks = Risks(false_fail_risk, false_pass_risk)
    if metric.higher_is_better:
        risks = Risks(false_pass_risk, false_fail_risk)
    if is_modelled(metric, holds) and all(math.isfinite(metric.of(part)) for part in filled):
        interval = steady_interval(metric, holds, len(parts) // rounds_in(holds), risks)
    else:
        interval = _interval(metric, filled, risks, is_steady, holds)
    check.value, check.low, check.high = map(finite, interval)
    best, worst = (interval.high, interval.low) if metric.higher_is_better else (interval.low, interval.high)
    if not clause.is_met_by(best):
        check.verdict = "fail"
    elif _fails_by_failures(clause, filled, risks):
        check.verdict = "fail"
        check.reason = "failures count as over the limit"
    elif _fails_by_a_burst(clause, filled, risks):
        check.verdict = "fail"
        check.reason = "the errors came in a burst, but far too many for the limit"
    elif clause.is_met_by(worst) and len(filled) >= SECTIONS:
        check.verdict = "pass"
    else:
        _explain_inconclusive(check, clause, filled, interval, false_pass_risk)
    return check


def block_samples(metric: Metric, clauses: Sequence[Clause], trial: Digest, blocks: int = 1) -> Iterator[Sample]:
    """The metric's sample in each of this many equal blocks of the window. The clauses say what is goodput."""
    good = meets_limits(clauses, trial) if metric.name == "goodput" else None
    return (metric.sample(trial, block, blocks, good) for block in range(blocks))


def meets_limits(clauses: Sequence[Clause], trial: Digest) -> "pd.Series[bool]":
    """Return, for each request, whether it gave an output within every time limit that applies to it."""
    requests = trial.requests
    good = requests.ok & (requests.chunks > 0)
    for clause in clauses:
        metric = clause.metric
        if metric.name not in TIMES:
            continue
        if metric.name == "itl":
            by_row_ms = {row: metric.of(gaps_ms) for row, gaps_ms in trial.gaps_of(requests.index)}
            own_ms = pd.Series(by_row_ms, requests.index, float)
        else:
            own_ms = requests[f"{metric.name}_ms"]
        good &= ~(own_ms > clause.limit) | ~metric.covers(requests, trial)
    return good


def _reasons_not_to_pass(holds: Sequence[Digest], manifest: Manifest) -> Iterator[str]:
    if falls_behind(holds):
        yield "the target fell behind, so a longer run would be worse"
    first_look = min(manifest.design.first_pass, manifest.design.looks[-1])
    if rounds_in(holds) < first_look and not (manifest.reached_limit or manifest.question.finds_rate):
        yield f"only {rounds_in(holds)} of {first_look} rounds were run"
    if any(unfilled_fraction(each) > STILL_FILLING for each in holds):
        yield "the server was still filling for much of the window, so its figures read low: raise --warmup"
    if any(each.info.spikes and each.info.timing.duration_s < each.info.spikes.every_s for each in holds):
        yield "the window is not a whole cycle of spikes: raise --duration"


def _interval(
    metric: Metric, parts: Sequence[Sample], risks: Risks, is_steady: bool, holds: Sequence[Digest]
) -> Interval:
    if metric.name == "error_rate":
        return share(parts, risks)
    if metric.higher_is_better:
        interval = sectioned(metric.of(np.concatenate(parts)), np.array(list(map(metric.of, parts))), risks)
        return Interval(*(max(0, bound) for bound in interval))
    shares_a_queue = is_steady and metric.name != "itl"
    return time_interval(parts, metric.percent, risks, shares_a_queue, _idle_fraction(holds))


def _idle_fraction(holds: Sequence[Digest]) -> float:
    """The fraction of the measured requests that were sent while no other was in flight."""
    others = [Load.in_flight(each.requests).before(each.measured.sent_s) for each in holds]
    return float(np.mean(np.concatenate(others) == 0)) if others else 0


def _fails_by_failures(clause: Clause, parts: Sequence[Sample], risks: Risks) -> bool:
    """Whether the proportion of requests over the limit proves a fail.

    This decides when a round's percentile falls on a failed request, because there is then no confidence interval.
    """
    percent = clause.metric.percent
    if not percent or all(math.isfinite(clause.metric.of(part)) for part in parts):
        return False
    return share([(part > clause.limit).astype(np.float64) for part in parts], risks).low > 1 - percent / 100


def _fails_by_a_burst(clause: Clause, parts: Sequence[Sample], risks: Risks) -> bool:
    """Whether far more requests failed than the clause allows, however unevenly they fell among the rounds."""
    pooled = np.concatenate(parts)
    if clause.metric.name == "error_rate":
        failed, allowed_fraction = pooled.sum(), clause.limit
    elif clause.metric.percent:
        failed, allowed_fraction = np.isinf(pooled).sum(), 1 - clause.metric.percent / 100
    else:
        return False
    return proportion(round(failed), len(pooled), risks).low > ERROR_BURST_FACTOR * allowed_fraction


def _explain_inconclusive(
    check: Check, clause: Clause, parts: Sequence[Sample], interval: Interval, risk: float
) -> None:
    metric = clause.metric
    pooled = np.concatenate(parts)
    needed: int | None = None if metric.higher_is_better else REQUESTS_FOR_A_MEAN
    if metric.name == "error_rate":
        needed = requests_needed(interval.value, clause.limit, risk)
    elif metric.percent:
        needed = requests_needed(float((pooled > clause.limit).mean()), 1 - metric.percent / 100, risk)
    if needed and needed > len(pooled):
        check.needed_requests = needed
        counted = "gaps" if metric.name == "itl" else "requests"
        check.reason = f"it needs {needed:,} {counted}, and has {len(pooled):,}"
    elif len(parts) < SECTIONS:
        check.reason = f"it needs measurements in {SECTIONS} rounds, and has them in {len(parts)}: raise --duration"
    elif math.isinf(interval.high):
        check.reason = "in some rounds that percentile falls on a failed request"
    else:
        if metric.name in TIMES:
            value, low, high, limit = (math.log(each) if each else -math.inf for each in (*interval, clause.limit))
        else:
            value, low, high, limit = (*interval, clause.limit)
        margin = high - value if limit > value else value - low
        check.needed_rounds = rounds_needed(len(parts), margin, abs(limit - value), risk)


def min_requests(clause: Clause) -> int:
    """The smallest number of requests that could ever pass the clause."""
    if clause.metric.percent:
        return samples_to_pass(clause.metric, RISK)
    if clause.metric.name == "error_rate":
        return requests_needed(0, clause.limit, RISK) or 0
    return REQUESTS_FOR_A_MEAN


def _qualify_pass_by_blocks(check: Check, metric: Metric, holds: Sequence[Digest], blocks: int) -> None:
    block_ms = min(each.info.timing.duration_s / each.info.rounds for each in holds) / blocks * 1000
    is_short = any(BLOCK_LATENCIES * trial.succeeded.latency_ms.mean() > block_ms for trial in holds)
    # A queue with headroom has little effect on how many requests succeed.
    is_a_count = metric.name in COUNTS and all(trial.has_headroom for trial in holds)
    if is_short and not (is_a_count or is_modelled(metric, holds)):
        deny_pass(check, f"it needs {SECTIONS} rounds or longer ones, and has {rounds_in(holds)}")
        check.needed_rounds = SECTIONS
    else:
        check.reason = f"this holds for this run only: {SECTIONS} or more rounds also cover the variation between runs"
