"""The answer that every result gets: the largest part of its slowest requests' latency."""

import pandas as pd

from harness.analysis.evidence import Evidence
from harness.analysis.findings.symptom import Symptom, ms
from harness.analysis.join import PARTS
from harness.store.result import Result

LONG = 1.5
"""The slowest requests are long if they have this multiple of the typical request's tokens."""
MIN_Z = 3
SECOND_PART = 0.2
"""A second part is named if it is this fraction of the whole."""
ACTIVITIES = {
    "send_lag": "in the load generator, which sent them late",
    "transport": "in the network and the HTTP layer",
    "fill_wait": "waiting for their batch to fill",
    "busy_wait": "queued while the device ran other requests",
    "compute": "computing",
    "padding": "on padding and on the slots of finished requests",
    "paused": "paused, after they had started",
    "retrying": "on earlier attempts and the pauses after them",
    "queue": "in the server's queue",
    "to_first_token": "before their first token, in the queue or in prefill",
    "generating": "generating tokens",
    "unknown": "in the server or on the way",
}
OWN_WORK = ("compute", "generating", "unknown")
WAITS = ("fill_wait", "busy_wait", "queue", "paused", "retrying")


def tail_parts_ms(result: Result, evidence: Evidence) -> "pd.Series[float]":
    """The finest split of the slowest requests that the evidence gives, with the largest part first."""
    slowest, reported = evidence.slowest, result.reported_tail_ms
    retrying_ms = slowest.retrying_ms.mean()
    if slowest.compute.notna().any():
        parts = slowest[PARTS].mean()
        if evidence.is_estimate:
            parts["compute"] += parts.pop("transport")
    elif reported and reported.queue is not None and reported.compute is not None:
        parts = pd.Series({"queue": reported.queue, "compute": reported.compute, "transport": reported.other})
    elif (generating_ms := (slowest.latency_ms - slowest.ttft_ms).mean()) > 0.01 * slowest.latency_ms.mean():
        parts = pd.Series({"to_first_token": slowest.ttft_ms.mean() - retrying_ms, "generating": generating_ms})
    else:
        parts = pd.Series({"unknown": slowest.latency_ms.mean() - retrying_ms})
    if "retrying" not in parts and retrying_ms:
        parts["retrying"] = retrying_ms
    return parts.sort_values(ascending=False)


def long_requests(result: Result, evidence: Evidence) -> Symptom | None:
    if evidence.slowest.empty or tail_parts_ms(result, evidence).index[0] not in OWN_WORK:
        return None
    slow, typical = _lengths(evidence.slowest).mean(), _lengths(evidence.typical).mean()
    side = "output" if slow["output"] >= LONG * typical["output"] else "prompt"
    if not (slow[side] >= LONG * typical[side] and _length_matters(side, evidence)):
        return None
    sentence = (
        f"The slowest 5% are just long requests: they have {slow[side]:,.0f} {side} tokens, where the typical one "
        f"has {typical[side]:,.0f}."
    )
    return Symptom(sentence, {f"tail_{side}_tokens": slow[side], f"typical_{side}_tokens": typical[side]})


def largest_part(result: Result, evidence: Evidence) -> Symptom | None:
    if evidence.slowest.empty or long_requests(result, evidence):
        return None
    parts = tail_parts_ms(result, evidence)
    part, total_ms = str(parts.index[0]), float(parts.sum())
    shares = [f"{value / total_ms:.0%} {ACTIVITIES[str(name)]}" for name, value in parts.items()]
    named = shares[: 2 if len(parts) > 1 and parts.iloc[1] >= SECOND_PART * total_ms else 1]
    spent = f", and spent {', and '.join(named)}" if part != "unknown" else ""
    sentence = f"The slowest 5% took {ms(total_ms)} against a typical {ms(evidence.typical.latency_ms.mean())}{spent}."
    if part == "padding" and (log := evidence.batches) is not None:
        part = "idle_slots" if 2 * log.idle_slots.sum() > (log.computed_tokens - log.useful_tokens).sum() else part
    wait = str(parts.index[1]) if part in OWN_WORK and len(named) > 1 and parts.index[1] in WAITS else None
    return Symptom(sentence, {f"{name}_ms": value for name, value in parts.items() if value > 0}, part, wait)


def _length_matters(side: str, evidence: Evidence) -> bool:
    """Whether latency rises with length over all requests. The few slowest may be long by chance."""
    ranks = _lengths(evidence.succeeded)[[side, "latency_ms"]].dropna().rank()
    return bool(ranks[side].corr(ranks.latency_ms) * (len(ranks) - 1) ** 0.5 > MIN_Z)


def _lengths(requests: pd.DataFrame) -> pd.DataFrame:
    columns = {"output": requests.tokens, "prompt": requests.prompt_tokens, "latency_ms": requests.latency_ms}
    return pd.DataFrame(columns, dtype=float)
