"""Findings: small rules that each name a cause, its evidence, and the setting to change."""

from collections.abc import Iterator

from harness.analysis.evidence import Evidence
from harness.analysis.findings import batching, interference, load
from harness.analysis.findings.advice import advice_for
from harness.store.records import TargetInfo
from harness.store.summary import Finding, Result

RULES = (
    load.overload,
    load.buffering_proxy,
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
)
"""The most important rule comes first. A rule's name is its code."""


def findings(result: Result, evidence: Evidence, target: TargetInfo) -> Iterator[Finding]:
    """An invalid result gets no findings, since they might describe the load generator and not the server."""
    for rule in RULES if result.valid else ():
        if symptom := rule(result, evidence):
            advice = advice_for(rule.__name__, result, target)
            yield Finding(
                code=rule.__name__,
                target=result.target,
                profile=result.profile,
                message=f"{symptom.sentence} {advice}",
                advice=advice,
                evidence={
                    name: round(float(value), 6) for name, value in symptom.evidence.items() if value is not None
                },
            )
