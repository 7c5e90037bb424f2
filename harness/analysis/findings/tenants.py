"""The finding about one tenant that slows another."""

from collections.abc import Iterator
from typing import NamedTuple

from harness.analysis.evidence import Evidence
from harness.analysis.findings.symptom import Symptom, ms
from harness.servers.catalog import server_named
from harness.store.result import Delay, Group, Result

OF_A_MISS, WITHOUT_RULES = 0.3, 0.5
"""The least share for which a tenant is named, if its victim missed a rule, and if no tenant has any."""
SECOND_KIND = 0.05
FOLLOWS_PRIORITY = "scheduling_policy=priority on the reference server, --scheduling-policy priority on vLLM"
NAMES = {"ttft": "TTFTs", "tpot": "TPOTs", "latency": "latencies"}
SHOWN_IN = {"ttft": "ttft", "tpot": "tpot", "itl": "tpot"}
"""The metric that explains a miss of each. Any other is explained by the whole latency."""


class Harm(NamedTuple):
    victim: Group
    delay: Delay


def noisy_tenant(result: Result, evidence: Evidence) -> Symptom | None:
    """Tenants always share steps. So it takes a missed rule or, if there are none, a queue behind the other tenant."""
    has_rules = any(each.missed is not None for each in result.tenants)
    harms = list(_behind_misses(result) if has_rules else _behind_queues(result))
    if not harms:
        return None
    victim, delay = max(harms, key=lambda each: each.delay.fraction)
    figures: dict[str, float | None] = {
        "fraction": delay.fraction,
        "prefill_fraction": delay.prefill_fraction,
        "decode_fraction": delay.decode_fraction,
        "queued_fraction": delay.queued_fraction,
        f"slowest_{delay.metric}_ms": delay.slowest_ms,
    }
    is_one_step = not any(each.decode_fraction for group in result.tenants for each in group.slowed_by or ())
    sentence = _sentence(victim.name, delay, is_one_step)
    return Symptom(sentence, figures, advice=_advice(victim.name, delay, is_one_step, result), tenant=victim.name)


def _behind_misses(result: Result) -> Iterator[Harm]:
    for victim, delay in _by_others(result):
        metrics = {SHOWN_IN.get(each.metric, "latency") for each in victim.missed or ()}
        if delay.metric in metrics and delay.fraction >= OF_A_MISS:
            yield Harm(victim, delay)


def _behind_queues(result: Result) -> Iterator[Harm]:
    for victim, delay in _by_others(result):
        first_wait = "ttft" if victim.ttft_ms else "latency"
        if delay.metric == first_wait and delay.queued_fraction >= WITHOUT_RULES:
            yield Harm(victim, delay)


def _by_others(result: Result) -> Iterator[Harm]:
    for victim in result.tenants:
        yield from (Harm(victim, each) for each in victim.slowed_by or () if each.tenant != victim.name)


def _sentence(victim: str, delay: Delay, is_one_step: bool) -> str:
    kinds = {"requests" if is_one_step else "prefills": delay.prefill_fraction, "decodes": delay.decode_fraction}
    first, second = sorted(kinds, key=kinds.__getitem__, reverse=True)
    also = f", and its {second} {kinds[second]:.0%}" if kinds[second] >= SECOND_KIND else ""
    return (
        f"{delay.tenant}'s {first} cause {kinds[first]:.0%} of {victim}'s slowest {NAMES[delay.metric]}{also}. "
        f"Those are its slowest 5%, at {ms(delay.slowest_ms)} on average."
    )


def _advice(victim: str, delay: Delay, is_one_step: bool, result: Result) -> str:
    """Priorities shorten a queue, but not the steps that the two tenants share."""
    other = delay.tenant
    apart = f"limit {other}'s rate, or give it replicas of its own"
    if 2 * delay.queued_fraction >= delay.fraction:
        return (
            f"Serve {victim} first: give {other} a higher number as the priority in its extra_body, and have the "
            f"server follow it ({FOLLOWS_PRIORITY}). Otherwise {apart}."
        )
    if is_one_step or delay.decode_fraction > delay.prefill_fraction:
        return f"They share steps, which priorities do not shorten: {apart}."
    setting = server_named(result.server).advice.get("prefill_stall", "Lower max_num_batched_tokens, or its like.")
    return f"Prefill in smaller chunks, since priorities do not shorten a shared step. {setting} Otherwise {apart}."
