"""How many processes send a trial's load."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.apis.endpoint import Endpoint
from harness.generator.jobs import Address, Workers
from harness.processes import available_cores
from harness.settings import Plan
from harness.traffic.workload import Workload

REQUESTS_A_CORE, CHUNKS_A_CORE = 5000, 30_000
"""The load for each process. It is what one core can send while the machine is slow (docs/results.md)."""
IDLE_PERCENT = 25
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def given_workers(plan: Plan) -> Workers:
    master = Address(*plan.master) if plan.remote_workers else Workers().master
    return Workers(
        local=plan.local_workers, remote=plan.remote_workers, master=master, join_timeout_s=plan.join_timeout_s
    )


def workers_for(
    plan: Plan, workload: Workload, schedule: NDArray[np.void], endpoint: Endpoint, say: Callable[[str], None]
) -> Workers:
    """Unless the user chose, add processes when the rate needs them and cores are free."""
    workers = given_workers(plan)
    if plan.workers is not None or plan.remote_workers or not (workload.rate_rps and len(schedule)):
        return workers
    chunks = schedule["output_tokens"].mean() if endpoint.stream and workload.inputs_per_request == 1 else 0
    needed = processes_needed(workload.requests_per_s, chunks)
    if needed > 1:
        count = min(needed, _free_cores() // (2 if endpoint.is_loopback else 1))  # A local server needs cores too.
        if count > 1:
            say(f"  sending from {count} processes, as one may not keep up with this rate (--workers)")
            return replace(workers, local=count)
    return workers


def processes_needed(rate_rps: float, chunks_per_request: float) -> int:
    return math.ceil(rate_rps * (1 / REQUESTS_A_CORE + chunks_per_request / CHUNKS_A_CORE))


def _free_cores() -> int:
    """A container's CPU quota may be far below the cores that it sees."""
    percents = psutil.cpu_percent(0.1, percpu=True)
    idle = sum(
        percents[core] < IDLE_PERCENT for core in available_cores() or range(len(percents)) if core < len(percents)
    )
    quota, _, period = CPU_QUOTA.read_text().partition(" ") if CPU_QUOTA.exists() else ("max", "", "")
    return idle if quota == "max" else min(idle, int(quota) // int(period))
