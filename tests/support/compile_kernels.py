"""Compiles every Triton kernel that the CUDA backend launches, without a GPU, and prints each as a line of JSON.

Usage: python -m tests.support.compile_kernels COMPUTE_CAPABILITY
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from targets.models.backends.cuda import CudaBackend
from targets.models.device import Placement
from targets.models.kv_cache import KvCache
from targets.models.llama import Llama
from tests.support.checkpoints import checkpoint_with

MODELS = [((32, 8, 64), torch.bfloat16), ((28, 4, 128), torch.float16), ((9, 3, 64), torch.float32)]

if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    compiled = set()
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *given, **named: compiled.add(kernel.warmup(*given, grid=grid, **named))
    )
    for shape, dtype in MODELS:
        placement = Placement(torch.device("cpu"), dtype)
        llama = Llama(checkpoint_with(*shape, layers=1), placement)
        cache = KvCache(llama, 4, 16, placement)
        backend = CudaBackend(llama, cache, placement, max_rows=256, capture=lambda launch: launch())
        backend.sample(torch.empty(1, 1000, dtype=dtype))
    for kernel in compiled:
        print(json.dumps({"name": kernel.name, "shared_bytes": kernel.metadata.shared, "ptx": kernel.asm["ptx"]}))
