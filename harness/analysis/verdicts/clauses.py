"""Judges one target against an SLO. A clause passes when its whole confidence interval is within its limit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest, falls_behind, mostly_overloaded
from harness.analysis.intervals import (
    MAX_ROUNDS,
    Interval,
    Risks,
    finite,
    order_bounds,
    proportion,
    queue_error,
    requests_needed,
    rounds_needed,
    sectioned,
    share,
    student,
)
from harness.analysis.metric import TIMES, Metric, Sample
from harness.analysis.sequential import risk_per_analysis
from harness.analysis.verdicts.doubts import withheld_doubts, work_doubts
from harness.analysis.verdicts.health_checks import crash_check, deny_pass, mark_invalid, rule_out_pass
from harness.analysis.verdicts.rules import Clause
from harness.store.records import Question
from harness.store.summary import NOT_OVERLOADED, Check
from harness.values import as_flag_value

RISK, ALL_FALSE_FAILS = 0.01, 0.05
SECTIONS = 5
ANALYSIS_ROUNDS, ADAPTIVE_RISK = (5, 8, 12, 20), 0.03
"""An adaptive study may pass an SLO after these numbers of rounds, with this risk over all of them."""
CONFIRMATION_RISK = 0.1
"""A capacity search confirms only a rate that other trials have already put below the limit. Both would have to be
wrong for it to report too high a rate, so the confirmation alone may take more risk."""
MEMORIES, MEMORIES_IN_1_0 = 40, 10
"""The factor of `queue_error`. Folders of release 1.0 keep the one that they were judged with."""
ERROR_BURST_FACTOR = 2
BLOCK_LATENCIES = 20
"""A block of a trial can replace a round only if it lasts this many times the mean latency."""
REQUESTS_FOR_A_MEAN = 50


def slo_checks(
    target: str, profile: str, clauses: Sequence[Clause], trials: Sequence[Digest], question: Question, count: int
) -> list[Check]:
    """Judge each clause. `count` is the number of clauses in the whole run, which share the risk of a false fail."""
    if not clauses:
        return []
    rounds = [trial for trial in trials if trial.is_valid]
    planned_rounds = (
        1
        if question.finds_rate
        else SECTIONS
        if question.budget_s and question.is_adaptive
        else question.analysis_rounds[0]
    )
    blocks = math.ceil(SECTIONS / len(rounds)) if rounds else 0
    risk, pass_risk = min(RISK, ALL_FALSE_FAILS / max(1, count)), RISK
    if question.is_adaptive and question.budget_s:
        risk = risk_per_analysis(min(ADAPTIVE_RISK, ALL_FALSE_FAILS / max(1, count)), len(ANALYSIS_ROUNDS) + 1)
        pass_risk = risk_per_analysis(CONFIRMATION_RISK if question.finds_rate else ADAPTIVE_RISK, len(ANALYSIS_ROUNDS))
    is_steady = not any(trial.info.spikes or trial.info.stages for trial in rounds)
    doubts, checks = (
        list(_reasons_not_to_pass(rounds, len(rounds if question.is_adaptive else trials), planned_rounds)),
        [],
    )

    def judged(clause: Clause) -> Check:
        goods = [meets_limits(clauses, trial) if clause.metric.name == "goodput" else None for trial in rounds]
        parts = [
            clause.metric.sample(trial, block, blocks, good)
            for trial, good in zip(rounds, goods, strict=True)
            for block in range(blocks)
        ]
        return judge(clause, parts, risk, is_steady, pass_risk, MEMORIES if question.design else MEMORIES_IN_1_0)

    for clause in clauses:
        check = judged(clause)
        checks.append(check)
        if check.verdict == "fail" and clause.metric.name in ("latency", "ttft"):
            without_lag = judged(replace(clause, metric=replace(clause.metric, counts_send_lag=False)))
            if without_lag.value is not None and clause.is_met_by(without_lag.value):
                check.verdict, check.reason = (
                    "inconclusive",
                    "only the load generator's own delays put it over its limit",
                )
        check.target, check.profile, check.rounds = target, profile, len(rounds)
        for doubt in doubts:
            deny_pass(check, doubt)
        if blocks > 1:
            _qualify_blocks(check, rounds, blocks)
        if question.is_adaptive and question.budget_s and (check.needed_requests or check.needed_rounds):
            _ask_for_budget(check, clause, rounds, question.budget_s)
        for doubt in clause_doubts(clause, clauses, rounds):
            rule_out_pass(check, doubt)
        # An adaptive study leaves out the trials that the generator spoiled, and runs others in their place.
        if len(rounds) < len(trials) * (0.5 if question.is_adaptive else 1):
            mark_invalid(check)
    if mostly_overloaded(trials, valid_only=True):
        reason = f"it was overloaded in {sum(trial.is_overloaded for trial in rounds)} of {len(trials)} rounds"
        checks.append(Check(target=target, profile=profile, rule=NOT_OVERLOADED, verdict="fail", reason=reason))
    return checks + crash_check(trials)


def clause_doubts(clause: Clause, clauses: Sequence[Clause], trials: Sequence[Digest]) -> Iterator[str]:
    """Why the clause cannot pass, whatever its figure. Goodput rests on all the other clauses."""
    rested_on = clauses if clause.metric.name == "goodput" else [clause]
    yield from withheld_doubts([each.metric for each in rested_on], trials)
    yield from work_doubts(clause.metric, clause.limit, trials)


def judge(
    clause: Clause,
    parts: Sequence[Sample],
    false_fail_risk: float = RISK,
    is_steady: bool = True,
    false_pass_risk: float = RISK,
    memories: float = MEMORIES,
) -> Check:
    """Judge one clause. `parts` are the samples of independent rounds, each in time order.

    Pass `is_steady=False` if the rate varies, because that would be mistaken for autocorrelation in the queue.
    """
    metric = clause.metric
    unit = "ms" if metric.name in TIMES else "per_s" if metric.higher_is_better else "fraction"
    check = Check(rule=clause.text, metric=str(metric), unit=unit, limit=clause.limit, verdict="inconclusive")
    filled = [part for part in parts if len(part)]
    if not filled:
        check.reason = "there is no measurement of it"
        return check
    risks = (
        Risks(false_pass_risk, false_fail_risk) if metric.higher_is_better else Risks(false_fail_risk, false_pass_risk)
    )
    interval = _interval(metric, filled, risks, memories if is_steady else None)
    check.value, check.low, check.high = map(finite, interval)
    best, worst = (interval.high, interval.low) if metric.higher_is_better else (interval.low, interval.high)
    if not clause.is_met_by(best):
        check.verdict = "fail"
    elif _fails_by_failures(clause, filled, risks):
        check.verdict, check.reason = "fail", "failures count as over the limit"
    elif metric.name == "error_rate" and _error_rate_low(filled, risks) > ERROR_BURST_FACTOR * clause.limit:
        check.verdict, check.reason = "fail", "the errors came in a burst, but far too many for the limit"
    elif clause.is_met_by(worst) and len(filled) >= SECTIONS:
        check.verdict = "pass"
    else:
        _explain_inconclusive(check, clause, filled, interval, false_fail_risk)
    return check


def meets_limits(clauses: Sequence[Clause], trial: Digest) -> "pd.Series[bool]":
    """Return, for each request, whether it gave an output within every time limit that applies to it."""
    requests = trial.requests
    good = requests.ok & (requests.chunks > 0)
    for clause in clauses:
        if (metric := clause.metric).name in TIMES:
            if metric.name == "itl":
                by_row_ms = {row: metric.of(gaps_ms) for row, gaps_ms in trial.gaps_of(requests.index)}
                own_ms = pd.Series(by_row_ms, requests.index, float)
            else:
                own_ms = requests[f"{metric.name}_ms"]
            good &= ~(own_ms > clause.limit) | ~metric.covers(requests, trial)
    return good


def _reasons_not_to_pass(rounds: Sequence[Digest], ran: int, planned: int) -> Iterator[str]:
    if falls_behind(rounds):
        yield "the target fell behind, so a longer run would be worse"
    if ran < planned:
        yield f"only {ran} of {planned} rounds were run"
    if any(each.info.spikes and each.info.timing.duration_s < each.info.spikes.every_s for each in rounds):
        yield "the window is not a whole cycle of spikes: raise --duration"


def _interval(metric: Metric, parts: Sequence[Sample], risks: Risks, memories: float | None) -> Interval:
    if metric.name == "error_rate":
        return share(parts, risks)
    pooled = np.concatenate(parts)
    whole, each = metric.of(pooled), np.array([metric.of(part) for part in parts])
    if metric.higher_is_better:
        return Interval(*(max(0, bound) for bound in sectioned(whole, each, risks)))
    if np.isinf(each).any():
        return Interval(whole, -math.inf, math.inf)
    interval = sectioned(math.log(whole), np.log(each), risks).exp()._replace(value=whole)
    if metric.percent and metric.percent >= 50 and memories and metric.name != "itl":
        reach = student(math.log(whole), queue_error(parts, metric.percent, memories) / whole, math.inf, risks).exp()
        interval = interval.widened(whole, reach.high)
    if metric.percent:
        return interval.widened(*order_bounds(pooled, metric.percent, risks))
    return interval if len(pooled) >= REQUESTS_FOR_A_MEAN else interval._replace(high=math.inf)


def _fails_by_failures(clause: Clause, parts: Sequence[Sample], risks: Risks) -> bool:
    """Whether the proportion of requests over the limit proves a fail.

    This decides when a round's percentile falls on a failed request, because there is then no confidence interval.
    """
    percent = clause.metric.percent
    if not percent or all(math.isfinite(clause.metric.of(part)) for part in parts):
        return False
    return share([(part > clause.limit).astype(np.float64) for part in parts], risks).low > 1 - percent / 100


def _error_rate_low(parts: Sequence[Sample], risks: Risks) -> float:
    """The exact lower bound of the pooled error rate, which ignores how the errors fell among the rounds."""
    return proportion(round(sum(part.sum() for part in parts)), sum(map(len, parts)), risks).low


def _ask_for_budget(check: Check, clause: Clause, rounds: Sequence[Digest], budget_s: float) -> None:
    spent_s, count = (
        sum(each.info.load_s or 0 for each in rounds),
        sum(len(clause.metric.sample(each)) for each in rounds),
    )
    factor = (
        check.needed_requests / max(1, count) if check.needed_requests else (check.needed_rounds or 0) / len(rounds)
    )
    lack = (
        f"it needs {check.needed_requests:,} samples, and has {count:,}"
        if check.needed_requests
        else "more time would settle it"
    )
    check.reason = f"{lack}: measure again with --budget {as_flag_value(max(1.2 * factor * spent_s, 1.5 * budget_s))}"


def _explain_inconclusive(
    check: Check, clause: Clause, parts: Sequence[Sample], interval: Interval, risk: float
) -> None:
    metric, pooled = clause.metric, np.concatenate(parts)
    needed: int | None = None if metric.higher_is_better else REQUESTS_FOR_A_MEAN
    if metric.name == "error_rate":
        needed = requests_needed(interval.value, clause.limit, RISK)
    elif metric.percent:
        needed = requests_needed(float((pooled > clause.limit).mean()), 1 - metric.percent / 100, RISK)
    if needed and needed > len(pooled):
        check.needed_requests = needed
        counted = "gaps" if metric.name == "itl" else "requests"
        check.reason = f"it needs {needed:,} {counted}, and has {len(pooled):,}: raise --duration or --rounds"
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
        risk = RISK if clause.is_met_by(interval.value) else risk
        check.needed_rounds = rounds_needed(len(parts), margin, abs(limit - value), risk)
        check.reason = more_rounds(check.needed_rounds, len(parts), "limit")


def min_requests(clause: Clause) -> int:
    """The smallest number of requests that could ever pass the clause."""
    allowed = 1 - percent / 100 if (percent := clause.metric.percent) else clause.limit
    return (
        (requests_needed(0, allowed, RISK) or 0)
        if percent or clause.metric.name == "error_rate"
        else REQUESTS_FOR_A_MEAN
    )


def more_rounds(needed: int | None, rounds: int, boundary: str) -> str:
    if not needed:
        return f"it lies so near its {boundary} that even {MAX_ROUNDS:,} such rounds may not settle it"
    return f"about {needed - rounds} more rounds would settle it: measure again with --rounds {needed}"


def _qualify_blocks(check: Check, rounds: Sequence[Digest], blocks: int) -> None:
    block_ms = min(trial.info.timing.duration_s for trial in rounds) / blocks * 1000
    is_short = any(BLOCK_LATENCIES * trial.succeeded.latency_ms.mean() > block_ms for trial in rounds)
    if is_short:
        deny_pass(check, "")
    if check.verdict == "pass":
        only = f"this holds for this run only: {SECTIONS} or more rounds also cover the variation between runs"
        check.reason = check.reason or only
    elif check.verdict == "inconclusive" and (check.needed_rounds or not check.reason):
        check.needed_rounds = SECTIONS
        check.reason = f"it needs {SECTIONS} rounds, and has {len(rounds)}: raise --rounds, or make the run longer"
