"""What to change for each finding, in the terms of a mode of the reference server, or of another server."""

from collections.abc import Mapping

from harness.store.summary import Result

_GANGS = "static dynamic bucketed adaptive"
_ADVICE: dict[str, dict[str, str]] = {
    "overload": {"": "Lower the rate or add replicas: bench capacity finds the rate that it holds."},
    "unbatched_queue": {
        "none": "Batch them, with the mode dynamic or continuous.",
        "adaptive": "Raise target_latency_ms, or max_batch_size.",
        "Triton": "Turn on dynamic_batching in config.pbtxt, with a max_batch_size above 1.",
        "": "Raise {size}.",
    },
    "needless_wait": {
        "static": "Lower batch_size or flush_after_ms, or use the mode dynamic.",
        "dynamic bucketed": "Lower max_wait_ms: even at 0, batches form while the device is busy.",
        "adaptive": "Lower target_latency_ms.",
        "Triton": "Lower max_queue_delay_microseconds.",
        "": "Lower the time that it waits for a batch to fill.",
    },
    "batches_at_cap": {"adaptive": "Raise target_latency_ms, or max_batch_size.", "": "Raise {size}."},
    "kv_pressure": {
        f"none {_GANGS}": "Raise kv_blocks.",
        "continuous": "Raise kv_blocks, or lower max_num_seqs.",
        "vLLM": "Raise gpu_memory_utilization, or lower max_num_seqs.",
        "SGLang": "Raise --mem-fraction-static, or lower --max-running-requests.",
        "": "Give the KV cache more memory, or lower {size}.",
    },
    "head_of_line": {
        "several models": "Give each model its own worker, with queues=pools.",
        "one step": "Keep long and short apart, with the mode bucketed and its buckets, or on workers of their own.",
        f"none {_GANGS}": "Use the mode continuous, where a request can join or leave at any step.",
        "continuous": "Raise max_num_seqs, or lower max_num_batched_tokens with chunked_prefill=true.",
        "": "Give the heavy requests their own workers, or let requests join a batch at any step.",
    },
    "prefill_stall": {
        "continuous": "Lower max_num_batched_tokens, as far as max_num_seqs, with chunked_prefill=true.",
        "vLLM": "Lower max_num_batched_tokens, with enable_chunked_prefill on.",
        "SGLang": "Lower --chunked-prefill-size, and pass --enable-mixed-chunk.",
        "TGI": "Lower --max-batch-prefill-tokens.",
        "llama.cpp": "Lower --batch-size.",
        "": "Have it compute long prompts in smaller chunks.",
    },
    "idle_slots": {
        _GANGS: "Use the mode continuous, which gives a slot to the next request at once.",
        "": "Let requests leave and join a batch at any step.",
    },
    "padding": {
        "static dynamic adaptive continuous": "Batch like lengths together, with the mode bucketed.",
        "bucketed": "Set buckets closer to the lengths of the prompts.",
        "": "Batch prompts of like lengths together.",
    },
    "slow_recovery": {
        "none": "Make room for spikes with the mode dynamic or continuous, or with replicas.",
        "": "Make room for spikes: raise {size} if batches fill, or add replicas.",
    },
    "buffering_proxy": {"": "Turn off buffering in any proxy on the way, as with nginx's proxy_buffering off."},
    "warm_prefix_cache": {
        "vLLM": "To measure without it, pass --no-enable-prefix-caching.",
        "SGLang": "To measure without it, pass --disable-radix-cache.",
        "llama.cpp": """To measure without it, give bench --extra-body '{{"cache_prompt": false}}'.""",
        "": "To measure without it, turn the cache off, or use a profile with no shared prefix.",
    },
}
_SIZE_SETTINGS = {
    "static": "batch_size",
    "dynamic bucketed adaptive Triton": "max_batch_size",
    "continuous vLLM": "max_num_seqs",
    "SGLang": "--max-running-requests",
    "TGI": "--max-batch-size",
    "TEI": "--max-batch-tokens",
    "llama.cpp": "--parallel",
    "": "its largest batch size",
}


def advice_for(code: str, result: Result, settings: Mapping[str, object]) -> str:
    if "url" in settings:
        kinds = [result.batches.server] if result.batches and result.batches.server else []
    else:
        modes = {str(value) for key, value in settings.items() if key.rpartition(".")[2] == "mode"}
        kinds = ["several models"] * (settings.get("queues") in ("shared", "per-model"))
        kinds += ["one step"] * bool(result.batches and result.batches.token_efficiency is None) + [*modes] * (
            len(modes) == 1
        )
    return _for(kinds, _ADVICE[code]).format(size=_for(kinds, _SIZE_SETTINGS))


def _for(kinds: list[str], table: Mapping[str, str]) -> str:
    """A key lists the kinds that it is for, and the empty one is for any."""
    return next((text for kind in kinds for key, text in table.items() if f" {kind} " in f" {key} "), table[""])
