"""A batch's rows as flat tensors over the paged KV cache.

All tokens, padding included, pass through the linear layers as one flat sequence. Attention needs rectangles, so
rows of a like shape form a group, and each group is one call. Shapes are binned by powers of four: the number of
calls depends on the spread of lengths, not on the number of rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from targets.models.device import Placement
from targets.scheduling.work import Row

SMALLEST_CONTEXT_BIN = 64


@dataclass(frozen=True, slots=True)
class Group:
    tokens: slice
    rows: int
    blocks: torch.Tensor
    """The rows' block tables, made equally long and flattened."""
    mask: torch.Tensor | None
    """None when every row starts at position 0, where plain causal attention is right."""
    spread: torch.Tensor | None
    """For rows of unequal width: the token that fills each cell of the rectangle."""
    keep: torch.Tensor | None
    """And the cell that holds each token's result."""


@dataclass(frozen=True, slots=True)
class Layout:
    token_ids: torch.Tensor
    positions: torch.Tensor
    slot_mapping: torch.Tensor
    groups: list[Group]
    last_tokens: torch.Tensor
    """Each row's last real token. Idle slots have one too: their logits are computed, then thrown away."""
    rows: list[Row]
    """In the order of `last_tokens`."""


def lay_out(rows: Sequence[Row], block_size: int, scratch_block: int, placement: Placement) -> Layout:
    """Padding is written to `scratch_block`, which no real token attends to."""
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    last_tokens: list[int] = []
    ordered = sorted(rows, key=_shape_bin)
    groups = []
    for _, alike in groupby(ordered, key=_shape_bin):
        members = list(alike)
        first_token = len(token_ids)
        for job, start, tokens, width in members:
            last_tokens.append(len(token_ids) + max(tokens - 1, 0))
            if job:
                table = job.block_table
                token_ids += job.tokens[start : start + tokens]
                slots += [table[at // block_size] * block_size + at % block_size for at in range(start, start + tokens)]
            token_ids += [0] * (width - tokens)
            slots += [scratch_block * block_size] * (width - tokens)
            positions += range(start, start + width)
        groups.append(_group(members, slice(first_token, len(token_ids)), block_size, scratch_block, placement))
    flat = placement.indices([token_ids, positions, slots])
    return Layout(flat[0], flat[1], flat[2], groups, placement.indices(last_tokens), ordered)


def _shape_bin(row: Row) -> tuple[int, int]:
    context = max(row.start + row.width, SMALLEST_CONTEXT_BIN)
    return ((row.width - 1).bit_length() + 1) // 2, ((context - 1).bit_length() + 1) // 2


def _group(rows: list[Row], tokens: slice, block_size: int, scratch_block: int, placement: Placement) -> Group:
    widths = [row.width for row in rows]
    width = max(widths)
    table_length = -(-max(row.start + row.width for row in rows) // block_size)
    blocks: list[int] = []
    for row in rows:
        table = row.job.block_table[:table_length] if row.job else []
        blocks += table + [scratch_block] * (table_length - len(table))

    mask = spread = keep = None
    if width == 1 or any(row.start for row in rows):
        query_positions = np.array([row.start for row in rows])[:, None, None, None] + np.arange(width)[:, None]
        hidden = np.arange(table_length * block_size) > query_positions
        mask = torch.from_numpy(np.where(hidden, np.float32("-inf"), np.float32(0))).to(
            placement.device, placement.dtype
        )
    if min(widths) < width:
        real = np.arange(width) < np.array(widths)[:, None]
        spread, keep = placement.indices(real.cumsum() - 1), placement.indices(np.flatnonzero(real))
    return Group(tokens, len(rows), placement.indices(blocks), mask, spread, keep)
