"""The paged backend for CUDA: Triton kernels that read the KV blocks in place, replayed as CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from targets.models.backends import cuda_kernels
from targets.models.backends.base import PreparedStep
from targets.models.backends.packing import Bucket, Tile, graph_buckets, pack
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Kernels, Llama
from targets.scheduling.work import Row

Capture = Callable[[Callable[[], object]], Callable[[], object]]
"""A `Capture` records the kernels that a function launches, and returns a function that replays them."""

DECODE_PROGRAMS = 256
"""Decode attention is split along the context until there are about this many programs: two per SM on a large GPU."""
MAX_SPLITS = 32
SWIGLU_COLUMNS, ARGMAX_COLUMNS = 1024, 16_384
EAGER_WARM_UP_TOKENS = (2500, 4000, 8000)


class Tiling(NamedTuple):
    """The compile-time tile sizes and pipeline depth of `paged_attention`."""

    queries: int
    keys: int
    stages: int
    """The depth of the pipeline that loads keys and values ahead of their use."""


def choose_tilings(group: int, head_size: int, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
    """Return the tilings for decode and for prefill. The 16-bit tilings were the fastest in a sweep on an H200."""
    min_queries = max(16, triton.next_power_of_2(group))
    if dtype == torch.float32 or head_size > 128:  # Larger tiles would overrun the registers and shared memory.
        return Tiling(min_queries, keys=32, stages=2), Tiling(min_queries, keys=32, stages=2)
    keys = 128 if head_size <= 64 else 64
    return Tiling(min_queries, keys, stages=5), Tiling(max(64, min_queries), keys, stages=3)


class CudaGraphs:
    """A `Capture` whose graphs share one memory pool, since no two of them ever run at once."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # This is a stream of the current device. Without one, torch captures on a stream that it made once, on
        # whichever device came first.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], object]) -> Callable[[], object]:
        launch()  # Kernels are compiled and loaded on their first launch, which cannot be recorded.
        graph = torch.cuda.CUDAGraph()
        # The outer context manager restores the stream if the capture fails, which `torch.cuda.graph` does not do.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, self._pool, self._stream):
            launch()
        return graph.replay


class CudaBackend:
    def __init__(
        self, llama: Llama, cache: KvCache, placement: Placement, max_rows: int, capture: Capture | None
    ) -> None:
        """Capture a graph for each bucket. If `capture` is None, every step runs in eager mode instead."""
        self._llama, self._cache, self._device = llama, cache, placement.device
        group = llama.heads // llama.kv_heads
        self._decode_tiling, self._prompt_tiling = choose_tilings(group, llama.head_size, placement.dtype)
        self._tile_tokens = self._prompt_tiling.queries // group
        self._sizes = {
            "HEADS": llama.heads,
            "KV_HEADS": llama.kv_heads,
            "HEAD_SIZE": llama.head_size,
            "PADDED_HEAD_SIZE": max(16, triton.next_power_of_2(llama.head_size)),
        }
        buckets = graph_buckets(max_rows, llama.max_context_tokens, self._tile_tokens)
        self.warm_up_shapes = [(bucket.rows, bucket.tokens) for bucket in buckets]
        self.warm_up_shapes += [(1, tokens) for tokens in EAGER_WARM_UP_TOKENS if tokens <= llama.max_context_tokens]

        # All graphs share one input buffer and one logits buffer.
        max_fixed_inputs = max(bucket.sections().block_tables.start for bucket in buckets)
        max_graph_rows = max(bucket.rows for bucket in buckets)
        max_blocks = max_graph_rows * -(-llama.max_context_tokens // cache.block_size)
        self._inputs = torch.zeros(max_fixed_inputs + max_blocks, dtype=torch.int32, device=self._device)
        self._logits = torch.empty(max_graph_rows, llama.vocabulary_size, dtype=placement.dtype, device=self._device)
        self._replays: dict[Bucket, Callable[[], object]] = {}
        if capture:
            # Capture the largest graph first, so that the smaller ones can reuse its memory.
            replays = {bucket: self._capture(bucket, capture) for bucket in reversed(buckets)}
            self._replays = {bucket: replays[bucket] for bucket in buckets}

    def prepare(self, rows: Sequence[Row]) -> PreparedStep:
        needed = Bucket.needed_for(rows, self._tile_tokens)
        bucket = next((each for each in self._replays if each.holds(needed)), None)
        if bucket is None:
            inputs = self._pack(rows, needed).to(self._device)
            logits = self._logits.new_empty(len(rows), self._llama.vocabulary_size)
            return PreparedStep(partial(self._forward, inputs, needed, logits))
        self._upload(rows, bucket)

        def replay() -> Tensor:
            self._replays[bucket]()
            return self._logits[: len(rows)]

        return PreparedStep(replay, bucket.tokens - needed.tokens)

    def sample(self, logits: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        cuda_kernels.argmax[(len(logits),)](logits, tokens, WIDTH=logits.shape[1], COLUMNS=ARGMAX_COLUMNS, num_warps=32)
        return tokens

    def _pack(self, rows: Sequence[Row], bucket: Bucket) -> Tensor:
        cache = self._cache
        return torch.from_numpy(pack(rows, bucket, self._tile_tokens, cache.block_size, cache.scratch_block))

    def _upload(self, rows: Sequence[Row], bucket: Bucket) -> None:
        packed = self._pack(rows, bucket)
        self._inputs[: len(packed)].copy_(packed, non_blocking=True)

    def _capture(self, bucket: Bucket, capture: Capture) -> Callable[[], object]:
        self._upload([], bucket)
        return capture(partial(self._forward, self._inputs, bucket, self._logits[: bucket.rows]))

    def _forward(self, inputs: Tensor, bucket: Bucket, logits: Tensor) -> Tensor:
        llama = self._llama
        token_ids, positions, slots, last_tokens, decode_tiles, prompt_tiles, block_tables = (
            inputs[section] for section in bucket.sections()
        )

        def attend(heads: Tensor, layer: int) -> Tensor:
            cache = self._cache.layers[layer].flatten(1, 2)
            cuda_kernels.rotate_and_cache[(len(heads),)](
                *(heads, cache, llama.cos, llama.signed_sin, positions, slots, cache.shape[1]),
                PADDED_HEADS=triton.next_power_of_2(heads.shape[1]),
                **self._sizes,
            )
            if bucket.decode_tiles:
                splits = min(MAX_SPLITS, -(-DECODE_PROGRAMS // (bucket.decode_tiles * llama.kv_heads)))
                self._attend(heads, cache, decode_tiles, block_tables, self._decode_tiling, splits)
            if bucket.prompt_tiles:
                self._attend(heads, cache, prompt_tiles, block_tables, self._prompt_tiling, splits=1)
            return heads[:, : llama.heads].flatten(1)

        return llama.logits(token_ids, last_tokens, Kernels(attend, rms_norm, swiglu), out=logits)

    def _attend(
        self, heads: Tensor, cache: Tensor, tiles: Tensor, block_tables: Tensor, tiling: Tiling, splits: int
    ) -> None:
        llama, count = self._llama, len(tiles) // len(Tile._fields)
        results = log_sums = None
        if splits > 1:
            results = heads.new_empty(count, llama.heads, splits, llama.head_size, dtype=torch.float32)
            log_sums = heads.new_empty(count, llama.heads, splits, dtype=torch.float32)
        cuda_kernels.paged_attention[(count, llama.kv_heads, splits)](
            *(heads, cache, tiles, block_tables, results, log_sums, cache.shape[1]),
            BLOCK_SIZE=self._cache.block_size,
            QUERIES=tiling.queries,
            KEYS=tiling.keys,
            SPLIT=splits > 1,
            num_stages=tiling.stages,
            **self._sizes,
        )
        if splits > 1:
            cuda_kernels.merge_splits[(count, llama.heads)](
                heads, tiles, results, log_sums, splits, MAX_SPLITS=MAX_SPLITS, num_warps=1, **self._sizes
            )


def rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    normed, (tokens, width) = torch.empty_like(hidden), hidden.shape
    cuda_kernels.rms_norm[(tokens,)](
        hidden, weight, normed, epsilon, WIDTH=width, PADDED_WIDTH=triton.next_power_of_2(width), num_warps=8
    )
    return normed


def swiglu(gate_up: Tensor) -> Tensor:
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    cuda_kernels.swiglu[(tokens, -(-width // SWIGLU_COLUMNS))](gate_up, WIDTH=width, COLUMNS=SWIGLU_COLUMNS)
    return gate_up[:, :width]
