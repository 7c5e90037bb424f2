"""Chooses the device and dtype of a torch model, times its steps, and reports out-of-memory errors."""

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
    """The device that a model runs on, and the dtype of its weights and activations."""

    device: torch.device
    dtype: torch.dtype

    @property
    def gpu_uuid(self) -> str | None:
        """The UUID that identifies the GPU to NVML, whose device indices can differ from CUDA's."""
        return f"GPU-{torch.cuda.get_device_properties(self.device).uuid}" if self.device.type == "cuda" else None

    def make_current(self) -> None:
        """Make this the current CUDA device.

        Triton kernels, CUDA graphs and CUDA events all use the current device, and one engine may use several GPUs.
        """
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device.index or 0)

    def indices(self, values: ArrayLike) -> torch.Tensor:
        """Copy integers to the device as an int64 tensor."""
        return torch.from_numpy(np.asarray(values, dtype=np.int64)).to(self.device)


def choose_placement(name: str, options: TorchOptions) -> Placement:
    if options.threads:
        torch.set_num_threads(options.threads)
    available = ["cpu"]
    if torch.backends.mps.is_available():
        available.append("mps")
    if torch.cuda.is_available():
        available.append("cuda")
    name = available[-1] if name == "auto" else name
    available += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in available:
        raise InputError(f"torch cannot find the device {name}: choose from {', '.join(available)}")
    if name.startswith("cuda"):
        # cuDNN attention builds a plan for each new shape, and those stalls would be mistaken for effects of batching.
        torch.backends.cuda.enable_cudnn_sdp(False)
    auto_dtype = torch.bfloat16 if name.startswith("cuda") else torch.float32
    return Placement(torch.device(name), auto_dtype if options.dtype == "auto" else getattr(torch, options.dtype))


class DeviceTimer:
    """Times the kernels launched inside a `with` block, using CUDA events. On other devices it measures nothing."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.Event(device, enable_timing=True) for _ in range(2)] if device.type == "cuda" else None

    def __enter__(self) -> None:
        if self._events:
            self._events[0].record()

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events[1].record()

    def elapsed_ms(self) -> float | None:
        """Return the GPU time of the block. Call this only after the step's results have been copied to the host."""
        return round(self._events[0].elapsed_time(self._events[1]), 4) if self._events else None


@contextmanager
def reporting_out_of_memory() -> Iterator[None]:
    """Convert torch's out-of-memory error to `OutOfDeviceMemory`, which the engine can catch without importing
    torch."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfDeviceMemory(". ".join(str(error).split(". ")[:2])) from None
