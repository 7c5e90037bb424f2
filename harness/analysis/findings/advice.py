"""What to change for each finding. The advice for a particular external server is in its file in `harness.servers`."""

import math
from collections.abc import Mapping

from harness.analysis.evidence import Evidence
from harness.servers.catalog import server_named
from harness.servers.routers import router_named
from harness.store.manifest import TargetInfo
from harness.store.result import Result

_WHOLE_BATCH_MODES = "static dynamic bucketed adaptive"
_ADVICE: dict[str, dict[str, str]] = {
    "lost_replica": {"": "Look in its log and the router's at that time, and keep a spare replica for such a loss."},
    "slow_replica": {
        "": "Compare its device and settings with the others'. Meanwhile take it out, or route by requests in flight."
    },
    "failing_replica": {"": "Take it out, read its log, and have the router eject a replica that keeps failing."},
    "uneven_routing": {"": "Route to the replica with the fewest requests in flight, and check any weights."},
    "new_replica": {"": "To measure a steady fleet, wait until every replica is ready, and turn off autoscaling."},
    "overload": {"": "Lower the rate or add replicas: bench capacity finds the rate that it sustains."},
    "unbatched_queue": {
        "none": "Batch them, with the mode dynamic or continuous.",
        "adaptive": "Raise target_latency_ms, or max_batch_size.",
        "": "Raise {size}.",
    },
    "needless_wait": {
        "static": "Lower batch_size or flush_after_ms, or use the mode dynamic.",
        "dynamic bucketed": "Lower max_wait_ms: even at 0, batches form while the device is busy.",
        "adaptive": "Lower target_latency_ms.",
        "": "Lower the time that it waits for a batch to fill.",
    },
    "batches_at_cap": {"adaptive": "Raise target_latency_ms, or max_batch_size.", "": "Raise {size}."},
    "kv_pressure": {
        f"none {_WHOLE_BATCH_MODES}": "Raise kv_blocks.",
        "continuous": "Raise kv_blocks, or lower max_num_seqs.",
        "": "Give the KV cache more memory, or lower {size}.",
    },
    "head_of_line": {
        "several models": "Give each model its own worker, with queues=pools.",
        "one step": "Separate long and short requests, with the mode bucketed or with separate workers.",
        f"none {_WHOLE_BATCH_MODES}": "Use the mode continuous, where a request can join or leave at any step.",
        "continuous": "Raise max_num_seqs, or lower max_num_batched_tokens with chunked_prefill=true.",
        "": "Give the heavy requests their own workers, or let requests join a batch at any step.",
    },
    "prefill_stall": {
        "continuous": "Lower max_num_batched_tokens, as far as max_num_seqs, with chunked_prefill=true.",
        "": "Prefill long prompts in smaller chunks.",
    },
    "idle_slots": {
        _WHOLE_BATCH_MODES: "Use the mode continuous, which gives a slot to the next request at once.",
        "": "Let requests leave and join a batch at any step.",
    },
    "padding": {
        "static dynamic adaptive continuous": "Batch similar lengths together, with the mode bucketed.",
        "bucketed": "Set buckets closer to the lengths of the prompts.",
        "": "Batch prompts of similar lengths together.",
    },
    "slow_recovery": {
        "none": "Make room for spikes with the mode dynamic or continuous, or with replicas.",
        "": "Make room for spikes: raise {size} if batches fill, or add replicas.",
    },
    "buffering_proxy": {
        "": "Turn off buffering in any proxy in front of it, such as with nginx's proxy_buffering off."
    },
    "drift": {
        "": "Look for a leak, a growing cache or a device that heats up, and run longer to see if it levels off."
    },
    "warm_prefix_cache": {"": "To measure without it, turn the cache off, or use a profile with no shared prefix."},
    "long_requests": {"": "No batching setting removes that: limit the lengths, or judge each length on its own."},
    # The rest is the advice of `largest_part`, by the part.
    "send_lag": {"": "Add --workers, or use a quieter machine."},
    "transport": {"": "No batching setting governs that: look at the network, any proxy and the server's front end."},
    "retrying": {"": "Remove what made the earlier attempts fail: if they were refused or given up, lower the rate."},
    "busy_wait": {
        "none": "Batch them, with the mode dynamic or continuous.",
        "one step": "Raise {size} if batches reach it, or add replicas.",
        _WHOLE_BATCH_MODES: "Use the mode continuous, where a request can join at any step.",
        "": "Raise {size} if batches reach it, or add replicas.",
    },
    "compute": {
        "none": "No batching setting governs that: it takes a faster model or device.",
        "": "Only a faster model or device shortens that, or smaller batches: lower {size}, and expect more queueing.",
    },
    "to_first_token": {"": "If the prompts are short, that is queueing: raise {size}, or add replicas."},
    "small_batches": {"": "Its batches are small already, so that takes a faster model or device."},
    "no_limit_reached": {"": "Batches reached no limit, so raising one would not help: add replicas."},
    "unnamed_replicas": {
        "": "Behind a router, that may be one slow replica: give --replica-header, or each replica's --metrics-url."
    },
    "unknown": {"": "To split that time, give a --batch-log. A --metrics-url gives the split of the mean."},
}
_SAME_ADVICE = {"fill_wait": "needless_wait", "paused": "kv_pressure", "queue": "busy_wait", "generating": "compute"}
_ONLY_AT_A_LIMIT = ("busy_wait", "to_first_token")
_BLAME_THE_MODEL = ("compute", "unknown")
MIN_SIZE_TO_LOWER = 1.5
_SIZE_SETTINGS = {
    "static": "batch_size",
    "dynamic bucketed adaptive": "max_batch_size",
    "continuous": "max_num_seqs",
    "": "its largest batch size",
}


def advice_for(code: str, result: Result, evidence: Evidence, target: TargetInfo) -> str:
    """`code` is that of a finding, or names a part of the latency."""
    code = _SAME_ADVICE.get(code, code)
    if not target.modes:
        code = _if_it_binds(code, result, evidence)
        server = server_named(result.server)
        own = router_named(evidence.rounds[0].info.router).advice | server.advice
        return own.get(code) or _ADVICE[code][""].format(size=server.batch_size_setting)
    cases = []
    if target.settings.get("queues") in ("shared", "per-model"):
        cases.append("several models")
    if _is_one_step(result):
        cases.append("one step")
    if len(target.modes) == 1:
        cases += target.modes
    return _first_match(cases, _ADVICE[code]).format(size=_first_match(cases, _SIZE_SETTINGS))


def _if_it_binds(code: str, result: Result, evidence: Evidence) -> str:
    """An external server is not told to change a batch limit that is seen to make no difference."""
    size = result.batches and result.batches.mean_size
    if code in _BLAME_THE_MODEL and _may_hide_replicas(result, evidence):
        return "unnamed_replicas"
    if code == "compute" and size and size / result.inputs_per_request < MIN_SIZE_TO_LOWER:
        return "small_batches"
    if code in _ONLY_AT_A_LIMIT and all(
        each.queue_fit and math.isinf(each.queue_fit.model.slots) for each in evidence.rounds
    ):
        return "no_limit_reached"
    return code


def _may_hide_replicas(result: Result, evidence: Evidence) -> bool:
    """Behind a router, only batches that all requests shared show that there is one replica."""
    is_one_server = result.tail_ms or result.estimated_tail_ms
    return bool(evidence.rounds[0].info.router) and not result.replicas and not is_one_server


def _is_one_step(result: Result) -> bool:
    """Whether the model answers a request in a single step, and so has no decode steps."""
    if result.estimated_tail_ms and result.timing:
        return result.timing.tail_phases_ms is None
    return bool(result.batches and result.batches.token_efficiency is None)


def _first_match(cases: list[str], table: Mapping[str, str]) -> str:
    """Each key of the table lists the modes or cases that it covers. The empty key is the default."""
    for case in cases:
        for key, text in table.items():
            if f" {case} " in f" {key} ":
                return text
    return table[""]
