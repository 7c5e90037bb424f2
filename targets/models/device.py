"""Where a torch model runs, and in what precision."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from targets.keys import InputError
from targets.models.options import TorchOptions


@dataclass(frozen=True, slots=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    @property
    def gpu_uuid(self) -> str | None:
        """How NVML knows the card. Its index there can differ from CUDA's."""
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if self.device.type == "cuda" else None

    def indices(self, values: ArrayLike) -> torch.Tensor:
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self.device)


def choose_placement(name: str, options: TorchOptions) -> Placement:
    if options.threads:
        torch.set_num_threads(options.threads)
    present = ["cpu"] + ["mps"] * torch.backends.mps.is_available() + ["cuda"] * torch.cuda.is_available()
    name = present[-1] if name == "auto" else name
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present:
        raise InputError(f"torch finds no device {name} here: choose from {', '.join(present)}")
    automatic = torch.bfloat16 if name.startswith("cuda") else torch.float32
    return Placement(torch.device(name), automatic if options.dtype == "auto" else getattr(torch, options.dtype))
