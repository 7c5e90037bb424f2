"""The paged backend for CPUs. It extends the plain backend, and avoids copying the context out of the KV cache.

Decode rows read their KV blocks in place, in a Numba kernel. The first chunk of a prompt attends directly to the keys
and values that the step has just computed. Only later chunks of a prompt still copy their context, which is cheap
compared with their attention.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from targets.models.backends.cpu_kernel import decode_attention
from targets.models.backends.plain import GroupAttention, PaddedGroup, PlainBackend
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Llama
from targets.scheduling.work import Row


class CpuBackend(PlainBackend):
    def __init__(self, llama: Llama, cache: KvCache, placement: Placement) -> None:
        super().__init__(llama, cache, placement)
        # Numba and torch share the OpenMP thread pool. When Numba starts, it sets the thread count to the number of
        # cores, so torch's setting has to be restored.
        torch_threads = torch.get_num_threads()
        self._threads = min(torch_threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(torch_threads)

    def _shape_bin(self, row: Row) -> tuple[int, int]:
        return (0, 0) if row.width == 1 else super()._shape_bin(row)

    def _attention_for(self, rows: list[Row]) -> GroupAttention:
        if rows[0].width == 1:
            return self._decode_attention(rows)
        if any(row.start for row in rows):
            return super()._attention_for(rows)
        padded = PaddedGroup(rows, 0, self._placement)
        head_counts = [self._llama.heads, self._llama.kv_heads, self._llama.kv_heads]
        return lambda heads, _: padded.attend(*torch.split(padded.pad(heads), head_counts, 1))

    def _decode_attention(self, rows: list[Row]) -> GroupAttention:
        llama = self._llama
        lengths = np.array([row.start + row.tokens for row in rows])
        tables = [row.job.block_table if row.job else [] for row in rows]
        table_starts = np.cumsum([0, *map(len, tables)])
        block_ids = np.array([block for table in tables for block in table], dtype=np.int64)

        def attend(heads: Tensor, blocks: Tensor) -> Tensor:
            queries = (heads[:, : llama.heads].float() * llama.head_size**-0.5).contiguous()
            grouped = queries.view(len(rows), llama.kv_heads, -1, llama.head_size)
            stored = blocks.view(torch.uint16) if blocks.dtype == torch.bfloat16 else blocks
            result = torch.zeros_like(grouped)
            decode_attention(
                grouped.numpy(), stored.numpy(), block_ids, table_starts, lengths, self._threads, result.numpy()
            )
            return result.flatten(1).to(heads.dtype)

        return attend
