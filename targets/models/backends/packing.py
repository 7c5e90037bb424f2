"""Defines the fixed shapes (buckets) of CUDA graphs, and packs a step's inputs into one array for a bucket.

A graph replays its kernels with the same addresses and sizes every time, so a step is padded to the smallest bucket
that holds it. Everything that varies between steps goes into one integer array, which takes a single copy to the
device.
"""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from targets.models.backends.base import flatten
from targets.scheduling.work import Row

MAX_GRAPH_ROWS = 512
DECODE_ROWS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 32), *range(256, MAX_GRAPH_ROWS, 64))
MIXED_TOKENS = (16, 32, *range(64, 512, 64), *range(512, 2048 + 1, 128))
"""The token counts of the graphs for steps that include prefill. In a larger step, the kernels take longer to run
than Python takes to launch them, so a graph gains nothing."""
ALIGNMENT = 4
"""Each section starts at a multiple of 4 integers (16 bytes). Triton would recompile a kernel for an unaligned
address."""


class Tile(NamedTuple):
    """A run of consecutive tokens in one row, whose attention is computed together. An empty tile is skipped."""

    first_token: int
    tokens: int
    first_position: int
    keys: int
    """The number of context tokens that the tile attends to."""
    table_start: int
    """The offset of the row's block table within `Sections.block_tables`."""


class Sections(NamedTuple):
    """The position of each input within a packed array."""

    token_ids: slice
    positions: slice
    slot_mapping: slice
    last_tokens: slice
    decode_tiles: slice
    prompt_tiles: slice
    block_tables: slice
    """The block tables come last, because they are the only section whose length varies."""


class Bucket(NamedTuple):
    """The capacity of a CUDA graph: the maximum number of rows, tokens and tiles in a step.

    A row of one token takes one decode tile. A longer row takes one or more prompt tiles.
    """

    rows: int
    tokens: int
    decode_tiles: int
    prompt_tiles: int

    @classmethod
    def needed_for(cls, rows: Sequence[Row], tile_tokens: int) -> "Bucket":
        """Return the bucket that fits these rows exactly."""
        widths = [row.width for row in rows]
        prompt_tiles = sum(-(-width // tile_tokens) for width in widths if width > 1)
        return cls(len(rows), sum(widths), widths.count(1), prompt_tiles)

    def holds(self, other: "Bucket") -> bool:
        return all(limit >= needed for limit, needed in zip(self, other, strict=True))

    def sections(self) -> Sections:
        fields = len(Tile._fields)
        lengths = [*[self.tokens] * 3, self.rows, self.decode_tiles * fields, self.prompt_tiles * fields]
        *starts, end = accumulate((-(-length // ALIGNMENT) * ALIGNMENT for length in lengths), initial=0)
        fixed = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        return Sections._make([*fixed, slice(end, None)])


def graph_buckets(max_rows: int, max_context_tokens: int, tile_tokens: int) -> list[Bucket]:
    """Return the buckets to capture, in lookup order: the decode-only buckets first, then those that allow prefill."""
    max_rows = min(max_rows, MAX_GRAPH_ROWS)
    buckets = [Bucket(rows, rows, rows, 0) for rows in (*(each for each in DECODE_ROWS if each < max_rows), max_rows)]
    for tokens in MIXED_TOKENS:
        if tokens <= max_context_tokens:
            rows = min(max_rows, tokens - 1)
            # Each prompt can end in a partly filled tile.
            buckets.append(Bucket(rows, tokens, rows - 1, tokens // tile_tokens + min(rows, tokens // 2)))
    return buckets


def pack(
    rows: Sequence[Row], bucket: Bucket, tile_tokens: int, block_size: int, scratch_block: int
) -> NDArray[np.int32]:
    """Pack the step's inputs in the layout of `bucket.sections()`, and pad the unused part of the bucket."""
    decode_tiles: list[int] = []
    prompt_tiles: list[int] = []
    block_tables: list[int] = []
    first_token = 0
    for job, start, tokens, width in rows:
        if job:
            if width == 1:  # These are the fields of a `Tile`. A plain tuple is much faster to build.
                decode_tiles += (first_token, 1, start, start + 1, len(block_tables))
            else:
                for offset in range(0, width, tile_tokens):
                    count = min(tile_tokens, width - offset)
                    keys = start + min(offset + count, tokens)
                    prompt_tiles += Tile(first_token + offset, count, start + offset, keys, len(block_tables))
            block_tables += job.block_table
        first_token += width
    flat = flatten(rows, block_size, scratch_block)
    flat.slot_mapping.extend([scratch_block * block_size] * (bucket.tokens - first_token))
    sections = bucket.sections()
    packed = np.zeros(sections.block_tables.start + len(block_tables), np.int32)
    for section, values in zip(sections, [*flat, decode_tiles, prompt_tiles, block_tables], strict=True):
        # `struct` converts a list twice as fast as NumPy does.
        struct.Struct(f"{len(values)}i").pack_into(packed.data, section.start * packed.itemsize, *values)
    return packed
