"""Findings: small rules that each name a cause, its evidence, and the setting to change."""

from collections.abc import Callable, Iterator, Sequence

from harness.analysis.evidence import Evidence
from harness.analysis.findings import abandoned, batching, cache, interference, load, replicas, storm, tail, tenants
from harness.analysis.findings.advice import advice_for
from harness.analysis.findings.symptom import Symptom
from harness.store.manifest import TargetInfo
from harness.store.result import Result
from harness.store.summary import Finding

Rule = Callable[[Result, Evidence], Symptom | None]

OF_A_FLEET = (
    replicas.lost_replica,
    replicas.slow_replica,
    replicas.failing_replica,
    replicas.uneven_routing,
    replicas.new_replica,
)
RULES = (
    *OF_A_FLEET,
    abandoned.abandoned_work,
    storm.retry_storm,
    tenants.noisy_tenant,
    load.overload,
    load.drift,
    load.buffering_proxy,
    cache.cache_misses,
    load.warm_prefix_cache,
    batching.unbatched_queue,
    batching.needless_wait,
    batching.kv_pressure,
    batching.batches_at_cap,
    interference.head_of_line,
    interference.prefill_stall,
    batching.idle_slots,
    batching.padding,
    load.slow_recovery,
    tail.largest_part,
    tail.long_requests,
)
"""The most important rule comes first. A rule's name is its code."""

EXPLAINED_BY = {
    "fill_wait": {"needless_wait"},
    "busy_wait": {"unbatched_queue", "batches_at_cap", "kv_pressure", "head_of_line"},
    "queue": {"unbatched_queue", "batches_at_cap", "kv_pressure", "needless_wait"},
    "to_first_token": {"unbatched_queue", "batches_at_cap", "kv_pressure", "buffering_proxy"},
    "unknown": {"unbatched_queue", "batches_at_cap", "needless_wait", "buffering_proxy"},
    "compute": {"cache_misses", "lost_replica"},
    "generating": {"cache_misses", "lost_replica"},
    "padding": {"padding"},
    "idle_slots": {"idle_slots"},
    "paused": {"kv_pressure"},
    "retrying": {"retry_storm"},
}
"""The findings that already give the cause of each part, so that `largest_part` would only repeat them."""
OF_THE_TAIL = (tail.largest_part, tail.long_requests)
NAME_THE_TAIL = {"slow_replica", "uneven_routing"}
"""Beside one of these, the rules of the tail would blame the model or the lengths for what one replica does."""
USE_THE_LOG = (
    tenants.noisy_tenant,
    batching.unbatched_queue,
    batching.needless_wait,
    batching.batches_at_cap,
    interference.head_of_line,
    tail.largest_part,
)


def _rules_for(result: Result) -> Sequence[Rule]:
    """An invalid result gets no findings, since they might describe the load generator and not the server.

    If it is invalid only because every request failed, what the server did for those requests still stands.
    """
    if result.valid:
        return RULES
    causes = {problem.code for problem in result.problems if problem.invalidates}
    return [abandoned.abandoned_work] if causes == {"all_failed"} else []


def _is_estimated(rule: Rule, result: Result, evidence: Evidence) -> bool:
    if rule in OF_A_FLEET:
        return bool(result.fleet and result.fleet.source == "timing")
    return evidence.is_estimate and rule in USE_THE_LOG


def findings(result: Result, evidence: Evidence, target: TargetInfo) -> Iterator[Finding]:
    codes: set[str] = set()
    for rule in _rules_for(result):
        if rule in OF_THE_TAIL and codes & NAME_THE_TAIL:
            continue
        symptom = rule(result, evidence)
        if symptom and not codes & EXPLAINED_BY.get(symptom.part or "", set()):
            codes.add(rule.__name__)
            subject = symptom.wait or symptom.part or rule.__name__
            advice = symptom.advice or advice_for(subject, result, evidence, target)
            if symptom.wait:
                advice = f"The computing takes a faster model or device, but the wait can be cut. {advice}"
            label = " (estimated from timing)" if _is_estimated(rule, result, evidence) else ""
            figures = {name: round(float(value), 6) for name, value in symptom.evidence.items() if value is not None}
            yield Finding(
                code=rule.__name__,
                target=result.target,
                profile=result.profile,
                message=f"{symptom.sentence.removesuffix('.')}{label}. {advice}",
                advice=advice,
                evidence=figures,
                replica=symptom.replica,
                tenant=symptom.tenant,
            )
