"""Findings about batches that are too small, start too late, hit a limit or waste compute."""

from harness.analysis.evidence import Evidence
from harness.analysis.findings.symptom import Symptom, ms
from harness.servers.catalog import server_named
from harness.store.result import BatchStatistics, Result

SINGLE, FULL_KV = 1.2, 0.95


def unbatched_queue(result: Result, evidence: Evidence) -> Symptom | None:
    size, queue = _size_at_start(result, evidence), _queue(result, evidence)
    if not (result.batches and size and queue) or size > SINGLE or _is_kv_full(result.batches):
        return None
    sentence = f"Batches average {size:.1f} requests, while {queue.sentence}."
    return Symptom(sentence, {"mean_size": size, **queue.evidence})


def needless_wait(result: Result, evidence: Evidence) -> Symptom | None:
    """Requests wait for a batch to fill, although the device is underused or the wait adds hardly any requests."""
    size, busy, waits = _size_at_start(result, evidence), _busy_fraction(result), _waits_ms(result, evidence)
    if not (size and waits and result.latency_ms) or busy is None or (busy >= 0.5 and size > 1.5):
        return None
    wait_ms, share = waits[0], waits[0] / result.latency_ms.mean
    if not ((share >= 0.5 and wait_ms >= 2) or (share >= 0.25 and wait_ms >= 20)):
        return None
    return Symptom(
        f"Requests wait {ms(wait_ms)} for their batch to fill, {share:.0%} of their latency. "
        f"Batches average {size:.1f} requests, and device utilisation is {busy:.0%}.",
        {"fill_wait_ms": wait_ms, "mean_size": size, "busy_fraction": busy},
    )


def batches_at_cap(result: Result, evidence: Evidence) -> Symptom | None:
    batches, size, queue = result.batches, _size_at_start(result, evidence), _queue(result, evidence)
    # If decode slots are already idle, larger batches would waste even more.
    if not (batches and size and queue) or size <= SINGLE or _is_kv_full(batches) or idle_slots(result, evidence):
        return None
    if (log := evidence.batches) is not None and (log.max_size > 1).any():
        is_chosen = (log.trigger != "continue") & (log.max_size > 1)
        chosen = log.loc[is_chosen, ["members", "max_size", "trigger", "queue_depth"]]
        is_capped = ((chosen.members >= chosen.max_size) | (chosen.trigger == "limit")) & (chosen.queue_depth != 0)
        cap, share = chosen.members[is_capped].median(), float(is_capped.mean())
    elif counts := batches.size_counts:
        cap, share = max(counts), counts[max(counts)] / sum(counts.values())
    elif server_named(result.server).continuous_batching:
        sentence = f"Batches stay at about {size:.1f}, while {queue.sentence}."
        return Symptom(sentence, {"mean_size": size, **queue.evidence})
    else:
        return None
    if not share >= 0.3:
        return None
    sentence = f"{share:.0%} of the batches reach their size limit of {cap:.0f}, while {queue.sentence}."
    return Symptom(sentence, {"capped_fraction": share, "max_size": cap, **queue.evidence})


def kv_pressure(result: Result, evidence: Evidence) -> Symptom | None:
    if not (batches := result.batches):
        return None
    used, preemptions = batches.kv_used_max_fraction, batches.preemptions or 0
    figures = {"kv_used_max_fraction": used, "preemptions": batches.preemptions}
    fill = f"The KV cache fills to {used:.0%}" if used is not None else "The KV cache runs out"
    if preemptions and preemptions >= 0.01 * result.requests.scheduled:
        return Symptom(f"{fill}, and requests were preempted {preemptions:,} times and recomputed.", figures)
    if _is_kv_full(batches) and (queue := _queue(result, evidence)):
        return Symptom(f"{fill}, while {queue.sentence}.", figures | queue.evidence)
    return None


def padding(result: Result, evidence: Evidence) -> Symptom | None:
    if (batches := evidence.batches) is None or not batches.computed_tokens.sum():
        return None
    padded = batches.computed_tokens - batches.useful_tokens - batches.idle_slots.fillna(0)
    ratio = padded.sum() / batches.computed_tokens.sum()
    time_share = (padded / batches.computed_tokens * batches.duration_ms).sum() / batches.duration_ms.sum()
    if ratio < 0.25 or time_share < 0.1:
        return None
    return Symptom(
        f"{ratio:.0%} of the computed tokens only pad short prompts to the longest in their batch.",
        {"prompt_padding_ratio": ratio, "device_time_fraction": time_share},
    )


def idle_slots(result: Result, evidence: Evidence) -> Symptom | None:
    if (batches := evidence.batches) is None:
        return None
    share = batches.idle_slots.sum() / max(1, batches.slots.sum())
    if share < 0.25:
        return None
    sentence = f"{share:.0%} of the decode slots are idle, held for requests that have already ended."
    return Symptom(sentence, {"idle_slot_fraction": share})


def _size_at_start(result: Result, evidence: Evidence) -> float | None:
    """The mean number of requests in a batch when it is formed.

    The later decode steps of a static batch are left out, because only its longest requests are still in them.
    """
    if (log := evidence.batches) is not None and len(sizes := log.members[log.trigger != "continue"]):
        return float(sizes.mean()) / result.inputs_per_request
    size = result.batches.mean_size if result.batches else None
    return size / result.inputs_per_request if size else None


def _waits_ms(result: Result, evidence: Evidence) -> tuple[float, float] | None:
    """The mean time that a request waits for its batch to fill, and the mean time that it queues behind other batches.

    Server metrics give only the sum of the two. Whatever an M/D/1 queue at that utilisation does not explain counts as
    fill wait, up to the wait of the median request, which a burst would not affect.
    """
    if len(evidence.joined):
        return float(evidence.joined.fill_wait.mean()), float(evidence.joined.busy_wait.mean())
    if not (batches := result.batches) or batches.queue_ms is None or not batches.compute_ms:
        return None
    busy, median_ms = _busy_fraction(result), result.latency_ms and result.latency_ms.p50
    if busy is None or busy >= 0.8 or not median_ms or server_named(result.server).continuous_batching:
        return 0, batches.queue_ms
    explained_ms = batches.compute_ms * busy / (2 * (1 - busy))
    fill_ms = max(0, min(batches.queue_ms - explained_ms, median_ms - batches.compute_ms))
    return fill_ms, batches.queue_ms - fill_ms


def _queue(result: Result, evidence: Evidence) -> Symptom | None:
    """Return a symptom if queue wait is long compared with compute time. Its text is a clause for a longer sentence."""
    if not (batches := result.batches):
        return None
    joined = evidence.joined
    compute_ms = float((joined.compute + joined.padding).mean()) if len(joined) else batches.compute_ms
    if (waits := _waits_ms(result, evidence)) and compute_ms:
        clause = f"a request queues for {ms(waits[1])} and computes for {ms(compute_ms)}"
        is_long = waits[1] > compute_ms * (0.5 if server_named(result.server).continuous_batching else 1)
        return Symptom(clause, {"queue_ms": waits[1], "compute_ms": compute_ms}) if is_long else None
    depth = batches.queue_depth_mean or 0
    is_long = depth >= max(1, 0.25 * (batches.mean_size or 0))
    return Symptom(f"{depth:.1f} requests queue on average", {"queue_depth_mean": depth}) if is_long else None


def _busy_fraction(result: Result) -> float | None:
    """The device's utilisation. Without a batch log, Little's law gives it as the mean number of running batches."""
    if not (batches := result.batches):
        return None
    if batches.busy_fraction is None and batches.compute_ms and batches.mean_size:
        return result.inputs_per_s * batches.compute_ms / 1000 / batches.mean_size
    return batches.busy_fraction


def _is_kv_full(batches: BatchStatistics) -> bool:
    starts = {trigger: count for trigger, count in (batches.triggers or {}).items() if trigger != "continue"}
    is_full = (batches.kv_used_max_fraction or 0) >= FULL_KV and (batches.kv_used_fraction or 0) >= 0.7
    return is_full or starts.get("kv_full", 0) > 0.1 * sum(starts.values())
