"""Where a torch model runs."""

import torch

from targets.keys import InputError
from targets.models.options import TorchOptions


def choose_device(name: str, options: TorchOptions) -> torch.device:
    torch.set_num_threads(options.threads)
    present = ["cpu"] + ["mps"] * torch.backends.mps.is_available() + ["cuda"] * torch.cuda.is_available()
    if name == "auto":
        return torch.device(present[-1])
    present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in present:
        raise InputError(f"torch finds no device {name} here: choose from {', '.join(present)}")
    return torch.device(name)
