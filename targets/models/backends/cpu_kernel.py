"""A decode attention kernel that reads KV blocks in place. Numba compiles it once and caches it on disk."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]
CacheArray = NDArray[np.float32 | np.uint16]
"""NumPy has no bfloat16, so a bfloat16 cache is passed as its raw bits, in uint16."""

# Sums may be reordered, which lets the loops use vector instructions. NaNs and infinities keep their meaning.
OPTIONS = {"nogil": True, "cache": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


@numba.njit(parallel=True, **OPTIONS)
def decode_attention(
    queries: Floats,
    cache: CacheArray,
    block_tables: Indices,
    table_starts: Indices,
    lengths: Indices,
    threads: int,
    result: Floats,
) -> None:
    """Add each row's attention output to `result`.

    `queries` must already be scaled. Both it and `result` have the shape [rows, KV heads, group, head size]. A row
    attends to the first `lengths[row]` tokens of its block table, which starts at `block_tables[table_starts[row]]`.
    The (row, KV head) pairs are assigned to threads in round-robin order, so that even one long row is spread over
    several threads.
    """
    rows, kv_heads = queries.shape[:2]
    for thread in numba.prange(threads):
        for task in range(thread, rows * kv_heads, threads):
            row, head = divmod(task, kv_heads)
            if lengths[row]:
                table = block_tables[table_starts[row] :]
                _attend(queries[row, head], cache[head], cache[kv_heads + head], table, lengths[row], result[row, head])


@numba.njit(**OPTIONS)
def _attend(
    queries: Floats, keys: CacheArray, values: CacheArray, block_table: Indices, length: int, result: Floats
) -> None:
    """Add to `result` the attention output of the queries that share one KV head. Each key and value is read once."""
    group, head_size = queries.shape
    block_size = keys.shape[1]
    weights = np.empty((group, length), np.float32)
    for first in range(0, length, block_size):
        block = keys[block_table[first // block_size]]
        for token in range(min(block_size, length - first)):
            for head in range(group):
                score = np.float32(0)
                for element in range(head_size):
                    score += queries[head, element] * _as_float32(block[token, element])
                weights[head, first + token] = score
    for head in range(group):
        _softmax(weights[head])
    for first in range(0, length, block_size):
        block = values[block_table[first // block_size]]
        for token in range(min(block_size, length - first)):
            for head in range(group):
                weight = weights[head, first + token]
                for element in range(head_size):
                    result[head, element] += weight * _as_float32(block[token, element])


@numba.njit(**OPTIONS)
def _softmax(scores: Floats) -> None:
    """Apply softmax in place. This uses explicit loops, because Numba takes seconds to compile an array expression."""
    highest, total = scores[0], np.float32(0)
    for index in range(len(scores)):
        highest = max(highest, scores[index])
    for index in range(len(scores)):
        scores[index] = np.exp(scores[index] - highest)
        total += scores[index]
    for index in range(len(scores)):
        scores[index] /= total


def _as_float32(cached: Any) -> Any:
    """Convert a cache element to float32. Numba replaces each call with the overload below for the argument's type."""


@overload(_as_float32, inline="always")
def _as_float32_by_type(cached: Any) -> Callable[[Any], Any]:
    def unchanged(cached: Any) -> Any:
        return cached

    def from_bfloat16(cached: Any) -> Any:
        return np.uint32(np.uint32(cached) << 16).view(np.float32)  # A bfloat16 is the upper half of a float32.

    return unchanged if cached == numba.float32 else from_bfloat16
