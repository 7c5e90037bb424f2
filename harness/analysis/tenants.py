"""A result as each tenant met it."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from harness.analysis.delays import delays_by_tenant
from harness.analysis.digest import Digest
from harness.analysis.estimates import mean_estimated_split
from harness.analysis.evidence import Evidence
from harness.analysis.metric import RATES
from harness.analysis.result import request_figures
from harness.analysis.soak import window_figures
from harness.analysis.throughput import served
from harness.analysis.verdicts.clauses import meets_limits
from harness.analysis.verdicts.doubts import withheld_doubts
from harness.analysis.verdicts.rules import Clause
from harness.store.records import Window
from harness.store.result import Miss, Result, TimeWindow

SHARED_FIELDS = (
    *("offered_rps", "throughput_rps", "output_tokens_per_s", "errors", "retries"),
    *("latency_ms", "ttft_ms", "tail_ms", "estimated_tail_ms"),
)
"""The figures that a tenant's group takes from the result as that tenant met it."""


def add_tenant_figures(result: Result, evidence: Evidence, clauses: Sequence[Clause]) -> None:
    delays = delays_by_tenant(evidence) if result.tenants else {}
    for group in result.tenants:
        own = result_seen_by(group.name, result, evidence, clauses)
        seen = evidence.seen_by(group.name)
        own_clauses = clauses_for(group.name, evidence, clauses)
        for name in SHARED_FIELDS:
            setattr(group, name, getattr(own, name))
        group.goodput_rps = goodput_rps(own_clauses, seen.rounds)
        group.slowed_by = delays.get(group.name) or None
        if own_clauses:
            missed = [each for each in own_clauses if _is_missed(each, own_clauses, seen.rounds)]
            group.missed = [Miss(each.text, each.metric.name) for each in missed]


def result_seen_by(tenant: str, result: Result, evidence: Evidence, clauses: Sequence[Clause]) -> Result:
    """The result with the figures of this tenant's requests. Those of the batches and the server stay everyone's."""
    seen = evidence.seen_by(tenant)
    own = replace(result, **request_figures(seen), estimated_typical_ms=None, estimated_tail_ms=None)
    own.groups = [each for each in own.groups if each.by != "tenant"]
    if result.estimated_tail_ms and seen.with_log.is_explained and len(seen.with_log.joined):
        own.estimated_typical_ms = mean_estimated_split(seen.with_log.typical)
        own.estimated_tail_ms = mean_estimated_split(seen.with_log.slowest)
    rules = {each.text for each in clauses if each.metric.tenant == tenant}
    by_round = {trial.info.round: trial for trial in seen.rounds}
    own.windows = [_window_of(by_round[each.round], each, rules) for each in result.windows]
    return own


def clauses_for(tenant: str, evidence: Evidence, clauses: Sequence[Clause]) -> list[Clause]:
    """The clauses that cover some of this tenant's requests. A rate of all tenants together is none's own."""
    rounds = evidence.seen_by(tenant).rounds
    return [
        each
        for each in clauses
        if each.metric.tenant == tenant or each.metric.name not in RATES
        if any(each.metric.covers(trial.measured, trial).any() for trial in rounds)
    ]


def goodput_rps(clauses: Sequence[Clause], rounds: Sequence[Digest]) -> float | None:
    if not clauses or any(withheld_doubts([each.metric for each in clauses], rounds)):
        return None
    good = sum(served(trial, meets_limits(clauses, trial)) for trial in rounds)
    return float(good / sum(trial.info.timing.duration_s for trial in rounds))


def _is_missed(clause: Clause, clauses: Sequence[Clause], rounds: Sequence[Digest]) -> bool:
    metric = clause.metric
    samples = []
    for trial in rounds:
        samples.append(metric.sample(trial, good=meets_limits(clauses, trial) if metric.name == "goodput" else None))
    value = metric.of(np.concatenate(samples))
    return not math.isnan(value) and not clause.is_met_by(value)


def _window_of(trial: Digest, window: TimeWindow, rules: set[str]) -> TimeWindow:
    figures = window_figures(trial, Window(window.start_s, window.end_s))
    return replace(window, **figures, missed=[each for each in window.missed if each in rules])
