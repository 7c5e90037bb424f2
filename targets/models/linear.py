"""Linear layers that store their weights in the layout that is fastest for small batches on their device."""

from typing import Protocol

import torch
from torch import Tensor

MIN_PACKED_WEIGHTS = 2**18
"""Smaller matrices are not packed. oneDNN takes about a millisecond to plan each new token count, which is more than
packing would save on them."""


class Linear(Protocol):
    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """Return `inputs @ weight.T`, and write it to `out` if that is given."""

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        """Add `inputs @ weight.T` to `total` in place."""


def linear(weight: Tensor) -> Linear:
    """Build the fastest linear layer for `weight`, whose shape is [outputs, inputs]."""
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    can_pack = on_x86 and torch.backends.mkldnn.is_available() and weight.dtype == torch.float32
    return _Packed(weight) if can_pack and weight.numel() >= MIN_PACKED_WEIGHTS else _Dense(weight)


class _Dense:
    def __init__(self, weight: Tensor) -> None:
        # cuBLAS is faster when each output's weights are contiguous, and a CPU is faster when each input's are.
        self._transposed = weight.T.contiguous() if weight.is_cpu else weight.T

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mm(inputs, self._transposed, out=out)

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        total.addmm_(inputs, self._transposed)


class _Packed:
    """Keeps the weights in oneDNN's blocked layout, using the same operators as `torch.compile`.

    `torch.mm` would repack the weights on every call.
    """

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, None, "none", [], "")
        return result if out is None else out.copy_(result)

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        total += self(inputs)
