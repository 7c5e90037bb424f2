"""A linear layer, with its weights in the layout that is fastest for a few tokens on its device."""

from typing import Protocol

import torch
from torch import Tensor

MIN_PACKED_WEIGHTS = 2**18
"""oneDNN takes about a millisecond to plan each new number of tokens, which a smaller matrix would not repay."""


class Linear(Protocol):
    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """`inputs @ weight.T`, written to `out` if that is given."""

    def add_to(self, total: Tensor, inputs: Tensor) -> None: ...


def linear(weight: Tensor) -> Linear:
    """`weight` is [outputs, inputs]."""
    on_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    can_pack = on_x86 and torch.backends.mkldnn.is_available() and weight.dtype == torch.float32
    return _Packed(weight) if can_pack and weight.numel() >= MIN_PACKED_WEIGHTS else _Dense(weight)


class _Dense:
    def __init__(self, weight: Tensor) -> None:
        # cuBLAS is faster with each output's weights together, and a CPU with each input's.
        self._transposed = weight.T.contiguous() if weight.is_cpu else weight.T

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mm(inputs, self._transposed, out=out)

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        total.addmm_(inputs, self._transposed)


class _Packed:
    """oneDNN's blocked layout, through the operators that `torch.compile` uses. `torch.mm` would repack every time."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)

    def __call__(self, inputs: Tensor, out: Tensor | None = None) -> Tensor:
        result: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, None, "none", [], "")
        return result if out is None else out.copy_(result)

    def add_to(self, total: Tensor, inputs: Tensor) -> None:
        total += self(inputs)
