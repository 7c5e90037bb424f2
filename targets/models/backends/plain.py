"""The plain backend, which copies each row's context out of the KV cache and calls torch's attention on any device.

All tokens, including padding, pass through the linear layers as one flat sequence. torch's attention needs rectangular
tensors, so rows of similar shape are padded into a group, and each group takes one call. Shapes are binned by powers of
four, so the number of calls depends on the spread of lengths and not on the number of rows.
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
"""A function that computes attention for one group. It takes the group's [tokens, query then key then value heads,
head size] tensor and a layer's KV cache, and returns [tokens, hidden size]."""


class PlainBackend:
    warm_up_shapes: Sequence[tuple[int, int]] = ()

    def __init__(self, llama: Llama, cache: KvCache, placement: Placement) -> None:
        self._llama = llama
        self._cache = cache
        self._placement = placement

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
        """Return the row's group: its query length and context length, each binned by powers of four."""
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
        self._rows = len(rows)
        self._width = int(widths.max())
        # If every row starts at position 0, `is_causal` is enough and no explicit mask is needed.
        self._mask: Tensor | None = None
        if self._width == 1 or any(row.start for row in rows):
            starts = np.array([row.start for row in rows])[:, None, None, None]
            masked = np.arange(context_tokens) > starts + np.arange(self._width)[:, None]
            mask = torch.from_numpy(np.where(masked, np.float32("-inf"), np.float32(0)))
            self._mask = mask.to(placement.device, placement.dtype)
        self._pad_indices: Tensor | None = None
        self._unpad_indices: Tensor | None = None
        if widths.min() < self._width:
            real = np.arange(self._width) < widths[:, None]
            self._pad_indices = placement.indices(real.cumsum() - 1)
            self._unpad_indices = placement.indices(np.flatnonzero(real))

    def pad(self, heads: Tensor) -> Tensor:
        """Pad and reshape [tokens, heads, head size] to [rows, heads, width, head size]."""
        if self._pad_indices is not None:
            heads = heads.index_select(0, self._pad_indices)
        return torch.unflatten(heads, 0, (self._rows, self._width)).transpose(1, 2)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Compute causal attention for padded queries, and return it without the padding, as [tokens, hidden size]."""
        kv_heads = keys.shape[1]
        if self._width == 1:
            # With one token per row, the query heads that share a KV head can be treated as a sequence of queries.
            queries = queries.reshape(self._rows, kv_heads, -1, queries.shape[-1])
            return functional.scaled_dot_product_attention(queries, keys, values, self._mask).flatten(1)
        if queries.is_cuda:
            # The only fast CUDA kernel that supports masks and float32 does not support grouped-query attention.
            keys, values = (each.repeat_interleave(queries.shape[1] // kv_heads, 1) for each in (keys, values))
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, self._mask, is_causal=self._mask is None, enable_gqa=not queries.is_cuda
        )
        attended = attended.transpose(1, 2).reshape(self._rows * self._width, -1)
        return attended if self._unpad_indices is None else attended.index_select(0, self._unpad_indices)


def _rms_norm(hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(hidden, weight.shape, weight, epsilon)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return functional.silu(gate).mul_(up)
