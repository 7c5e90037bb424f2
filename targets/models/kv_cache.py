"""Sizes and allocates the tensors of a paged KV cache. The scheduler's `BlockPool` assigns the blocks to requests."""

import torch

from targets.keys import InputError
from targets.models.device import Placement
from targets.models.llama import Llama

DEFAULT_TOKENS = 65_536
DEFAULT_BYTES = 2**30
MAX_DEFAULT_CUDA_TOKENS = 2**21


class KvCache:
    def __init__(self, llama: Llama, blocks: int, block_size: int, placement: Placement) -> None:
        self.block_size = block_size
        self.scratch_block = blocks
        """The id of an extra block at the end. Padding tokens are written there, and no real token attends to it."""
        shape = (2 * llama.kv_heads, blocks + 1, block_size, llama.head_size)
        # Use zeros instead of `torch.empty`, because in plain attention even a masked NaN makes the result NaN.
        self.layers = [torch.zeros(shape, device=placement.device, dtype=placement.dtype) for _ in range(llama.layers)]
        """One tensor per layer, of shape [key heads then value heads, blocks, block size, head size]."""

    def clear(self) -> None:
        for layer in self.layers:
            layer.zero_()


def default_tokens(llama: Llama, placement: Placement, memory_fraction: float) -> int:
    """Return the default capacity of the KV cache, in tokens.

    The cache gets a fraction of the free memory on CUDA, and a fixed amount of memory on other devices.
    """
    token_bytes = llama.layers * 2 * llama.kv_heads * llama.head_size * placement.dtype.itemsize
    if placement.device.type != "cuda":
        return min(DEFAULT_TOKENS, DEFAULT_BYTES // token_bytes)
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info(placement.device)
    tokens = int(free_bytes * memory_fraction) // token_bytes
    if not tokens:
        raise InputError(f"{placement.device} has no memory left for a KV cache: free some, or choose a smaller model")
    return min(MAX_DEFAULT_CUDA_TOKENS, tokens)
