"""Refuse flags that cannot work together, before any load is sent."""

import math
from collections.abc import Sequence

import numpy as np

from harness.errors import InputError
from harness.experiment.plan.options import Options
from harness.experiment.servers.target import ExternalTarget, Target, is_running_already
from harness.traffic.profile import Profile
from harness.traffic.rows import MAX_TOKENS, Texts
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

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
