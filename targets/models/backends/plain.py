"""The plain backend: copy each row's context out of the KV cache, then call torch's attention. It runs on any device.

All tokens, padding included, pass through the linear layers as one flat sequence. Attention needs rectangles, so
rows of a like shape form a group, and each group is one call. Shapes are binned by powers of four: the number of
calls depends on the spread of lengths, not on the number of rows.
"""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from targets.models.backends.base import PreparedStep, flatten
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Kernels, Llama
from targets.scheduling.work import Row

SMALLEST_CONTEXT_BIN = 64

GroupAttention = Callable[[Tensor, Tensor], Tensor]
"""From a group's [tokens, query, key and value heads, head size] and a layer's cache to [tokens, hidden size]."""


class PlainBackend:
    warm_up_shapes: Sequence[tuple[int, int]] = ()

    def __init__(self, llama: Llama, cache: KvCache, placement: Placement) -> None:
        self._llama, self._cache, self._placement = llama, cache, placement

    def prepare(self, rows: Sequence[Row]) -> PreparedStep:
        llama, cache = self._llama, self._cache
        order = sorted(range(len(rows)), key=lambda index: self._shape_bin(rows[index]))
        ordered = [rows[index] for index in order]
        groups = [list(group) for _, group in groupby(ordered, key=self._shape_bin)]
        attentions = [self._attention_for(group) for group in groups]
        group_tokens = [sum(row.width for row in group) for group in groups]
        flat = flatten(ordered, cache.block_size, cache.scratch_block)
        token_ids, positions, slots = self._placement.indices([flat.token_ids, flat.positions, flat.slot_mapping])
        last_tokens = self._placement.indices(np.array(flat.last_tokens)[np.argsort(order)])
        cos, signed_sin = llama.cos.index_select(0, positions), llama.signed_sin.index_select(0, positions)

        def attend(heads: Tensor, layer: int) -> Tensor:
            rotated = heads[:, : llama.heads + llama.kv_heads]
            swapped = rotated.roll(llama.head_size // 2, -1)
            rotated.mul_(cos).addcmul_(swapped, signed_sin)
            blocks = cache.layers[layer]
            blocks.flatten(1, 2).index_copy_(1, slots, heads[:, llama.heads :].transpose(0, 1))
            parts = [
                each(part, blocks) for each, part in zip(attentions, torch.split(heads, group_tokens), strict=True)
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return PreparedStep(lambda: llama.logits(token_ids, last_tokens, Kernels(attend, _rms_norm, _swiglu)))

    def sample(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def _shape_bin(self, row: Row) -> tuple[int, int]:
        context = max(row.start + row.width, SMALLEST_CONTEXT_BIN)
        return ((row.width - 1).bit_length() + 1) // 2, ((context - 1).bit_length() + 1) // 2

    def _attention_for(self, rows: list[Row]) -> GroupAttention:
        llama, cache, placement = self._llama, self._cache, self._placement
        table_length = -(-max(row.start + row.width for row in rows) // cache.block_size)
        tables = [row.job.block_table[:table_length] if row.job else [] for row in rows]
        block_ids = placement.indices([each + [cache.scratch_block] * (table_length - len(each)) for each in tables])
        padded = PaddedGroup(rows, table_length * cache.block_size, placement)

        def attend(heads: Tensor, blocks: Tensor) -> Tensor:
            context = blocks.index_select(1, block_ids.flatten()).view(len(blocks), len(rows), -1, llama.head_size)
            keys, values = context.transpose(0, 1).chunk(2, 1)
            return padded.attend(padded.pad(heads[:, : llama.heads]), keys, values)

        return attend


class PaddedGroup:
    """A group of rows, padded to one width for `scaled_dot_product_attention`."""

    def __init__(self, rows: list[Row], context_tokens: int, placement: Placement) -> None:
        widths = np.array([row.width for row in rows])
        self._rows, self._width = len(rows), int(widths.max())
        # Rows that all start at position 0 need no mask: causal attention is right for them.
        self._mask: Tensor | None = None
        if self._width == 1 or any(row.start for row in rows):
            starts = np.array([row.start for row in rows])[:, None, None, None]
            masked = np.arange(context_tokens) > starts + np.arange(self._width)[:, None]
            mask = torch.from_numpy(np.where(masked, np.float32("-inf"), np.float32(0)))
            self._mask = mask.to(placement.device, placement.dtype)
        self._token_of_cell: Tensor | None = None
        self._cell_of_token: Tensor | None = None
        if widths.min() < self._width:
            real = np.arange(self._width) < widths[:, None]
            self._token_of_cell = placement.indices(real.cumsum() - 1)
            self._cell_of_token = placement.indices(np.flatnonzero(real))

    def pad(self, heads: Tensor) -> Tensor:
        """From [tokens, heads, head size] to [rows, heads, width, head size]."""
        if self._token_of_cell is not None:
            heads = heads.index_select(0, self._token_of_cell)
        return torch.unflatten(heads, 0, (self._rows, self._width)).transpose(1, 2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Causal attention of filled queries, as [tokens, hidden size]."""
        kv_heads = keys.shape[1]
        if self._width == 1:
            # With one token a row, the query heads that share a KV head can stand in as its sequence of queries.
            queries = queries.reshape(self._rows, kv_heads, -1, queries.shape[-1])
            return functional.scaled_dot_product_attention(queries, keys, values, self._mask).flatten(1)
        if queries.is_cuda:
            # CUDA's one fast kernel for masks and for float32 does not take grouped heads.
            keys, values = (each.repeat_interleave(queries.shape[1] // kv_heads, 1) for each in (keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, self._mask, is_causal=self._mask is None, enable_gqa=not queries.is_cuda
        )
        attended = attended.transpose(1, 2).reshape(self._rows * self._width, -1)
        return attended if self._cell_of_token is None else attended.index_select(0, self._cell_of_token)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate).mul_(up)
