"""Settle what the user left open: the pace and the timing, within the limits of a trial."""

import math
from collections.abc import Sequence

import numpy as np

from harness.endpoints.target import ExternalTarget, Target, is_running_already
from harness.errors import InputError
from harness.options import Options
from harness.traffic.profile import Profile
from harness.traffic.rows import MAX_TOKENS, Texts
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

DEFAULT_LOAD, GATE_LOAD = 0.8, 0.6
REFERENCE_WINDOW_S, EXTERNAL_WINDOW_S, LONGEST_DEFAULT_WINDOW_S = 5, 20, 30
DEFAULT_COOLDOWN_S = 10
MAX_DURATION_S = 7 * 86_400
MAX_RPS = 1_000_000
MAX_TRIAL_INPUTS = 10_000_000


def known_workload(name: str, source: Profile | Trace, options: Options, targets: Sequence[Target]) -> Workload | None:
    """The workload, or None if its rate waits on a probe of the baseline."""
    check_source(name, source, options)
    if options.load:
        return None
    if options.concurrency:
        return workload_at(None, name, source, options, targets)
    if rate_rps := options.rate_rps or source.own_rps:
        return workload_at(rate_rps, name, source, options, targets)
    if url := next((target for target in targets if is_running_already(target)), None):
        raise InputError(f"{url.label} is not loaded to saturation unasked: give --rate, --concurrency or --load")
    return None


def workload_at(
    rate_rps: float | None, name: str, source: Profile | Trace, options: Options, targets: Sequence[Target]
) -> Workload:
    """A closed loop if there is no rate."""
    if rate_rps and rate_rps > MAX_RPS:
        raise InputError(f"a rate of {rate_rps:g} a second is over the limit of {MAX_RPS:,}: lower it")
    if rate_rps and isinstance(source, Trace):
        timing = _replay_timing(source, rate_rps, options)
        requests = float(source.rows_within(timing.duration_s, rate_rps))
    else:
        timing = _timing(source, rate_rps, options, targets)
        requests = options.requests or 0
        if rate_rps and isinstance(source, Profile):
            requests = max(requests, source.settings.expected_requests(rate_rps, timing))
    if timing.duration_s > MAX_DURATION_S:
        raise InputError(
            f"{name} would run for {timing.duration_s / 86_400:,.0f} days: raise --rate, or give --duration"
        )
    if not (inputs := requests * options.request.inputs_per_request) <= MAX_TRIAL_INPUTS:
        size = f"about {inputs:,.0f} prompts, over the limit of {MAX_TRIAL_INPUTS:,}"
        raise InputError(f"a trial of {name} would schedule {size}: lower the rate, --duration or --requests")
    return Workload(
        name=name,
        source=source,
        overrides=options.lengths,
        timing=timing,
        rate_rps=rate_rps,
        concurrency=options.concurrency,
        requests=options.requests,
        inputs_per_request=options.request.inputs_per_request,
    )


def _replay_timing(trace: Trace, rate_rps: float, options: Options) -> Timing:
    length_s = math.inf if options.loop else len(trace.times_s) / rate_rps
    if options.requests:
        last_s, next_s = trace.due_times_s(np.array([options.requests - 1, options.requests]), rate_rps).tolist()
        length_s = next_s if next_s > last_s + 1e-6 else last_s + 1 / rate_rps
    return Timing(warmup_s=0, duration_s=min(options.duration_s or length_s, length_s), cooldown_s=0)


def _timing(source: Profile | Trace, rate_rps: float | None, options: Options, targets: Sequence[Target]) -> Timing:
    if options.requests:  # exactly that many are sent, unless more were asked for
        needed_s: float = MAX_DURATION_S
        if rate_rps and isinstance(source, Profile):
            needed_s = source.settings.time_for_s(options.requests, rate_rps)
        return Timing(options.warmup_s or 0, min(needed_s, options.duration_s or needed_s), options.cooldown_s or 0)
    duration_s = options.duration_s or _default_window_s(source, rate_rps, options, targets)
    return Timing(
        warmup_s=max(1, duration_s / 10) if options.warmup_s is None else options.warmup_s,
        duration_s=duration_s,
        cooldown_s=DEFAULT_COOLDOWN_S if options.cooldown_s is None else options.cooldown_s,
    )


def _default_window_s(
    source: Profile | Trace, rate_rps: float | None, options: Options, targets: Sequence[Target]
) -> float:
    """Long enough for the requests wanted, within bounds, in whole cycles. Stages run once."""
    shortest_s = (
        EXTERNAL_WINDOW_S if any(isinstance(target, ExternalTarget) for target in targets) else REFERENCE_WINDOW_S
    )
    if not rate_rps:
        return shortest_s
    window_s = min(
        max(shortest_s, math.ceil(min(options.wanted_requests / rate_rps / options.rounds, 1e9))),
        LONGEST_DEFAULT_WINDOW_S,
    )
    if isinstance(source, Profile) and (cycle_s := source.settings.cycle_s):
        return cycle_s if source.settings.stages else max(2, math.ceil(window_s / cycle_s)) * cycle_s
    return window_s


LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def check_request_budget(workloads: Sequence[Workload | None], options: Options, all_targets: Sequence[Target]) -> None:
    if options.max_requests is None:
        return
    targets, models = len(all_targets), {each.model for workload in workloads if workload for each in workload.classes}
    rounds = options.looks[-1]
    starts = sum(
        1 if is_running_already(each) else rounds * len(workloads)
        for each in all_targets
        if isinstance(each, ExternalTarget)
    )
    requests = starts * len(models)  # the first request to each
    for workload in workloads:
        if workload and workload.rate_rps:
            rows = sum(len(workload.schedule(options.seed, number)) for number in range(1, rounds + 1))
            requests += targets * rows // workload.inputs_per_request
        elif workload and workload.requests and not workload.timing.warmup_s:
            requests += targets * rounds * workload.requests
        else:
            cause = "--max-requests cannot bound a probe or a timed closed loop"
            raise InputError(f"{cause}, which have no count: give --rate, or --requests with no warm-up")
    if requests > options.max_requests:
        cause = f"this plan could send {requests:,} requests, with warm-up, cool-down and a first check"
        raise InputError(f"{cause}: lower the rate or --duration, or raise --max-requests from {options.max_requests}")


def check_workers(options: Options, targets: Sequence[Target]) -> None:
    workers = options.workers
    if not workers.count:
        raise InputError("--workers 0 leaves nothing to send the load: give --remote-workers too")
    if workers.remote and workers.master.host not in LOOPBACK:
        for target in targets:
            if not isinstance(target, ExternalTarget):
                cause = f"other machines cannot reach {target.label}, which listens on loopback"
                raise InputError(f"{cause}: start it with bench serve --host, and give its URL")


def check_source(name: str, source: Profile | Trace, options: Options) -> None:
    if options.lengths.prompt_tokens and any(isinstance(each.prompts, Texts) for each in source.classes):
        raise InputError(f"the prompts of {name} come from a file, at their own lengths: leave out --prompt-tokens")
    for each in source.settings.lengths if isinstance(source, Profile) else ():
        fixed = options.lengths.prompt_tokens or (
            each.prompt_tokens * options.lengths.scale if isinstance(each.prompt_tokens, int) else math.inf
        )
        if each.shared_prefix and fixed <= (prefix := each.shared_prefix.tokens * options.lengths.scale):
            cause = f"the prompts of {name} would be no more than their shared prefix of {prefix:g} tokens"
            raise InputError(f"{cause}, so a cache could answer them whole: make them longer")
    if options.concurrency and options.requests and options.cooldown_s:
        raise InputError("a closed loop of --requests ends with its last reply: leave out --cooldown")
    if options.concurrency and (options.sources.arrivals or options.sources.burstiness):
        raise InputError("a closed loop has no arrivals of its own: leave out --arrivals and --burstiness")
    if (inputs := options.request.inputs_per_request) > 1:
        drawn = source.draw_lengths(1000, 1, np.random.default_rng(0)).prompt_tokens.mean() * options.lengths.scale
        if (tokens := inputs * (options.lengths.prompt_tokens or drawn)) > MAX_TOKENS:
            size = f"about {tokens:,.0f} prompt tokens, over the limit of {MAX_TOKENS:,}"
            raise InputError(f"a request of {name} would hold {size}: lower --inputs-per-request")
    if isinstance(source, Trace) and not options.concurrency:
        if options.warmup_s or options.cooldown_s:
            raise InputError(f"the trace {name} is replayed as it is: leave out --warmup and --cooldown")
        if options.loop and not (options.duration_s or options.requests):
            raise InputError("--loop would repeat the trace for ever: give --duration or --requests")
        if not options.loop and (options.requests or 0) > len(source.times_s):
            raise InputError(f"the trace {name} has {len(source.times_s):,} requests: lower --requests, or give --loop")
