"""Where a torch model runs, in what precision, and what the device says of a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from targets.keys import InputError
from targets.models.options import TorchOptions
from targets.scheduling.work import OutOfDeviceMemory


@dataclass(frozen=True, slots=True)
class Placement:
    device: torch.device
    dtype: torch.dtype

    @property
    def gpu_uuid(self) -> str | None:
        """How NVML knows the card. Its index there can differ from CUDA's."""
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if self.device.type == "cuda" else None

    def make_current(self) -> None:
        """Triton's kernels, CUDA graphs and CUDA events go to the current card, and an engine may use several."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)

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
    if name.startswith("cuda"):
        # cuDNN's attention builds a plan for each new shape, and those stalls would be blamed on batching.
        torch.backends.cuda.enable_cudnn_sdp(False)
    automatic = torch.bfloat16 if name.startswith("cuda") else torch.float32
    return Placement(torch.device(name), automatic if options.dtype == "auto" else getattr(torch, options.dtype))


class DeviceTimer:
    """Times the kernels that are launched inside a `with` block, by CUDA events. Other devices have no such clock."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.Event(device, enable_timing=True) for _ in range(2)] if device.type == "cuda" else None

    def __enter__(self) -> None:
        if self._events:
            self._events[0].record()

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events[1].record()

    def elapsed_ms(self) -> float | None:
        """Call it once the step's results have reached the host."""
        return round(self._events[0].elapsed_time(self._events[1]), 4) if self._events else None


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    """Raises an error that the engine can catch without importing torch."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfDeviceMemory(". ".join(str(error).split(". ")[:2])) from None
