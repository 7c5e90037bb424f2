"""A setting of the reference server in the terms of other servers, and where they differ."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

BEST_EFFORT = {
    "bucketed": " It has no buckets: send each range of lengths to a model of its own.",
    "adaptive": " It does not adapt its limit, so this is only the nearest fixed setting.",
}


class Handover(NamedTuple):
    server: str
    lines: list[str]
    difference: str


def handovers(settings: Mapping[str, Any]) -> Iterator[Handover]:
    """None for a policy of the user's own, or for a target file, which is in its server's terms already."""
    mode = None if "url" in settings else settings.get("mode")
    if mode == "continuous":
        flags = (
            f"--max-num-seqs {settings['max_num_seqs']} --max-num-batched-tokens {settings['max_num_batched_tokens']}"
        )
        yield Handover(
            "vLLM",
            [f"{flags} --{'' if settings['chunked_prefill'] else 'no-'}enable-chunked-prefill"],
            "Without chunked prefill it needs a token budget of at least max_model_len. It also caches prefixes.",
        )
    if mode not in ("none", "static", "dynamic", "bucketed", "adaptive"):
        return
    size = settings.get("max_batch_size", settings.get("batch_size", 1))
    wait_ms, preferred = (
        settings.get("max_wait_ms", settings.get("flush_after_ms", 0)),
        settings.get("preferred_batch_sizes"),
    )
    caveat = BEST_EFFORT.get(mode, "")
    batching = [f"  max_queue_delay_microseconds: {round(wait_ms * 1000)}"]
    batching += [f"  preferred_batch_size: {list(preferred)}"] if preferred else []
    if timeout_ms := settings.get("queue_timeout_ms"):
        batching.append(f"  default_queue_policy {{ default_timeout_microseconds: {round(timeout_ms * 1000)} }}")
    yield Handover(
        "Triton",
        [f"max_batch_size: {size}", "dynamic_batching {", *batching, "}"],
        f"Its size counts items, not requests, and it batches only inputs of one shape unless they are ragged.{caveat}",
    )
    yield Handover(
        "TorchServe",
        [f"batchSize: {size}", f"maxBatchDelay: {max(1, round(wait_ms))}"],
        f"Its delay is in whole ms, from when a worker takes the first request, not from its arrival.{caveat}",
    )
    yield Handover(
        "TF Serving",
        [
            f"max_batch_size {{ value: {size} }}",
            f"batch_timeout_micros {{ value: {round(wait_ms * 1000)} }}",
            "num_batch_threads { value: 1 }",
        ],
        f"It needs --enable_batching. Its queue limit counts batches, and allowed_batch_sizes pads a batch up.{caveat}",
    )
