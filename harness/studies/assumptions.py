"""What the simulator takes someone else's server to do with shared prefixes, priorities and clients who leave."""

from collections.abc import Sequence

from msgspec.structs import replace

from harness.apis.placeholders import as_string
from harness.endpoints.target import Target
from harness.simulator.arrivals import has_priorities, shares_prefixes
from harness.traffic.workload import Workload
from harness.values import in_series
from targets.settings import Deployment

WITHOUT_A_CACHE = ("--no-enable-prefix-caching", "--disable-radix-cache", "--no-cache-prompt")
WITH_PRIORITIES = ("--scheduling-policy priority", "--enable-priority-scheduling")


def as_assumed(deployment: Deployment, target: Target, workloads: Sequence[Workload]) -> Deployment:
    """By default, vLLM, SGLang and llama.cpp cache prefixes, and do not schedule by priority."""
    if _is_known(target):
        return deployment
    caches = _caches(target) and any(map(shares_prefixes, workloads))
    common = replace(deployment.common, scheduling_policy="priority" if _honours_priority(target) else "fcfs")
    return replace(deployment, common=common, policy_keys=deployment.policy_keys | {"prefix_caching": str(caches)})


def assumptions(target: Target, workloads: Sequence[Workload]) -> list[str]:
    """A remark on those that matter to this traffic, if any does."""
    if _is_known(target):
        return []
    habits = []
    if any(map(shares_prefixes, workloads)):
        habits.append("caches prefixes" if _caches(target) else "has no prefix cache")
    if any(map(has_priorities, workloads)):
        habits.append("lets a request pass less important ones" if _honours_priority(target) else "ignores priorities")
    if any(each.patience for each in workloads):
        habits.append("stops work at once for a client that hangs up")
    return [f"The simulated figures assume that the server {in_series(habits)}."] if habits else []


def _is_known(target: Target) -> bool:
    """The reference server's keys say what it does, and so does `simulate_as`."""
    return bool(target.info.modes or target.spec.simulate_as)


def _caches(target: Target) -> bool:
    return not _has_flag(target, WITHOUT_A_CACHE)


def _honours_priority(target: Target) -> bool:
    return _has_flag(target, WITH_PRIORITIES)


def _has_flag(target: Target, flags: Sequence[str]) -> bool:
    words = map(as_string, target.spec.start.command if target.spec.start else ())
    command = " ".join(words).replace("=", " ").replace("_", "-")
    return any(flag in command for flag in flags)
