"""Settle what the user left open, and refuse a plan that cannot work before any load is sent."""

import math
from collections.abc import Sequence

from harness.errors import InputError
from harness.experiment.options import Options
from harness.experiment.target import Target, UrlTarget
from harness.traffic.profile import Profile
from harness.traffic.schedule import Timing
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

DEFAULT_LOAD = 0.8
WANTED_REQUESTS = 400
REFERENCE_WINDOW_S, URL_WINDOW_S, LONGEST_DEFAULT_WINDOW_S = 5, 20, 30
DEFAULT_COOLDOWN_S = 10
MAX_DURATION_S = 7 * 86_400
MAX_TRIAL_REQUESTS = 10_000_000


def known_workload(name: str, source: Profile | Trace, options: Options, targets: Sequence[Target]) -> Workload | None:
    """The workload, or None if its rate waits on a probe of the baseline."""
    if options.load:
        return None
    own_rps = source.rate_rps if isinstance(source, Trace) else source.rate
    if options.concurrency:
        return workload_at(None, name, source, options, targets)
    if rate_rps := options.rate_rps or own_rps:
        return workload_at(rate_rps, name, source, options, targets)
    if url := next((target for target in targets if isinstance(target, UrlTarget)), None):
        raise InputError(f"{url.label} is not loaded to saturation unasked: give --rate, --concurrency or --load")
    return None


def workload_at(
    rate_rps: float | None, name: str, source: Profile | Trace, options: Options, targets: Sequence[Target]
) -> Workload:
    """A closed loop if there is no rate."""
    if rate_rps and isinstance(source, Trace):
        timing = _replay_timing(name, source, rate_rps, options)
    else:
        duration_s = options.duration_s or _default_window_s(source, rate_rps, options.rounds, targets)
        timing = Timing(
            warmup_s=max(1, duration_s / 10) if options.warmup_s is None else options.warmup_s,
            duration_s=duration_s,
            cooldown_s=DEFAULT_COOLDOWN_S if options.cooldown_s is None else options.cooldown_s,
        )
    if rate_rps and rate_rps * timing.longest_s > MAX_TRIAL_REQUESTS:
        size = f"about {rate_rps * timing.longest_s:,.0f} requests, over the limit of {MAX_TRIAL_REQUESTS:,}"
        raise InputError(f"a trial of {name} would schedule {size}: lower the rate or --duration")
    return Workload(
        name=name,
        source=source,
        overrides=options.lengths,
        timing=timing,
        rate_rps=rate_rps,
        concurrency=options.concurrency,
    )


def check_request_budget(workloads: Sequence[Workload | None], options: Options, targets: int) -> None:
    if options.max_requests is None:
        return
    requests = 0
    for workload in workloads:
        if workload is None or workload.concurrency:
            raise InputError("--max-requests cannot bound a probe or a closed loop, which have no count: give --rate")
        requests += targets * sum(len(workload.schedule(options.seed, n)) for n in range(1, options.rounds + 1))
    if requests > options.max_requests:
        cause = f"this plan could send {requests:,} requests, with warm-up and cool-down"
        raise InputError(f"{cause}: lower the rate or --duration, or raise --max-requests from {options.max_requests}")


def _replay_timing(name: str, trace: Trace, rate_rps: float, options: Options) -> Timing:
    if options.warmup_s or options.cooldown_s:
        raise InputError(f"the trace {name} is replayed as it is: leave out --warmup and --cooldown")
    length_s = len(trace.times_s) / rate_rps
    duration_s = min(options.duration_s or length_s, length_s)
    if duration_s > MAX_DURATION_S:
        raise InputError(f"the trace {name} would run for {length_s / 86_400:,.0f} days: give --rate or --duration")
    return Timing(warmup_s=0, duration_s=duration_s, cooldown_s=0)


def _default_window_s(source: Profile | Trace, rate_rps: float | None, rounds: int, targets: Sequence[Target]) -> float:
    """Long enough for a p99 over all rounds, within bounds, in whole cycles."""
    shortest_s = URL_WINDOW_S if any(isinstance(target, UrlTarget) for target in targets) else REFERENCE_WINDOW_S
    if not rate_rps:
        return shortest_s
    window_s = min(max(shortest_s, math.ceil(WANTED_REQUESTS / rate_rps / rounds)), LONGEST_DEFAULT_WINDOW_S)
    if isinstance(source, Profile) and source.spikes:
        return max(2, math.ceil(window_s / source.spikes.every_s)) * source.spikes.every_s
    return window_s
