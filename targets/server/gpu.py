"""Samples the utilisation and memory of NVIDIA GPUs. This runs in the front end, so that no step waits for NVML."""

import asyncio
import sys
import time
from collections.abc import Callable, Mapping

import pynvml

from targets.batch_log import GpuSample

SAMPLE_INTERVAL_S = 0.25


async def sample_gpus(devices_by_uuid: Mapping[str, str], record: Callable[[GpuSample], None]) -> None:
    try:
        pynvml.nvmlInit()
        handles = {device: pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid, device in devices_by_uuid.items()}
        while True:
            for device, handle in handles.items():
                record(await asyncio.to_thread(_sample, device, handle))
            await asyncio.sleep(SAMPLE_INTERVAL_S)
    except pynvml.NVMLError as error:
        print(f"GPU utilisation is left out of the telemetry because NVML failed: {error}", file=sys.stderr)


def _sample(device: str, handle: object) -> GpuSample:
    return GpuSample(
        at_s=time.monotonic(),
        device=device,
        busy_fraction=pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100,
        memory_used_bytes=pynvml.nvmlDeviceGetMemoryInfo(handle).used,
    )
