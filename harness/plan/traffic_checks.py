"""Refuses a plan whose traffic flags contradict one another or pass a limit, before any load is sent."""

import math
from collections.abc import Sequence

import numpy as np

from harness.apis.route import is_loopback
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.settings import PACE_KEYS, Plan
from harness.traffic.mix import files_of
from harness.traffic.profile import Profile
from harness.traffic.rows import MAX_TOKENS, Texts
from harness.traffic.session_load import MAX_UNDER_WAY
from harness.traffic.spread import MAX_TURNS, counts_in, mean_of
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload


def check_request_budget(workloads: Sequence[Workload | None], plan: Plan, all_targets: Sequence[Target]) -> None:
    if plan.max_requests is None:
        return
    targets = len(all_targets)
    classes = [each for workload in workloads if workload for each in workload.classes]
    models = {(each.model, each.tenant and each.tenant.name) for each in classes}
    rounds = plan.rounds
    starts = sum(rounds * len(workloads) if each.is_started else 1 for each in all_targets if each.sends_first_request)
    requests = starts * len(models)  # each session begins with one request for each model and tenant
    for workload in workloads:
        if workload and workload.rate_rps:
            rows = sum(int(workload.schedule(plan.seed, number)["turns"].sum()) for number in range(1, rounds + 1))
            requests += targets * rows // workload.inputs_per_request
        elif workload and workload.requests and not workload.timing.warmup_s:
            requests += targets * rounds * workload.requests
        else:
            cause = "--max-requests cannot bound a probe or a timed closed loop"
            raise InputError(f"{cause}, which have no count: give --rate, or --requests with no warm-up")
    requests += (requests - starts * len(models)) * (plan.retries or 0)
    if requests > plan.max_requests:
        retries = ", retries" if plan.retries else ""
        cause = f"this plan could send {requests:,} requests, with warm-up, cool-down{retries} and a first check"
        raise InputError(f"{cause}: lower the rate or --duration, or raise --max-requests from {plan.max_requests}")


def check_workers(plan: Plan, targets: Sequence[Target]) -> None:
    if not plan.local_workers + plan.remote_workers:
        raise InputError("--workers 0 leaves nothing to send the load: give --remote-workers too")
    if plan.remote_workers and not is_loopback(plan.master[0]):
        for target in targets:
            if target.is_loopback_only:
                cause = f"other machines cannot reach {target.label}, which listens on loopback"
                raise InputError(f"{cause}: start it with bench serve --host, and give its URL")


def check_source(name: str, source: Profile | Trace, plan: Plan, has_turns: bool) -> None:
    if not has_turns and (plan.think_s is not None or plan.session_header):
        raise InputError("--think and --session-header are for conversations: give --turns")
    if plan.turns and mean_of(counts_in(plan.turns)) > MAX_TURNS:
        raise InputError(f"--turns is over the limit of {MAX_TURNS:,}")
    if (has_turns or plan.replay or plan.images or plan.audio_s) and plan.inputs_per_request > 1:
        raise InputError(
            "a conversation, a logged request or one with media has one input: leave out --inputs-per-request"
        )
    if has_turns and plan.requests and (plan.warmup_s or plan.cooldown_s):
        raise InputError("--requests counts every turn of its conversations: leave out --warmup and --cooldown")
    prompt_tokens = mean_of(counts_in(plan.prompt_tokens)) if plan.prompt_tokens else None
    if plan.prompt_tokens and any(isinstance(each.prompts, Texts) for each in source.classes):
        raise InputError(f"the prompts of {name} come from a file, at their own lengths: leave out --prompt-tokens")
    files = files_of(source)
    _check_recorded(name, files, plan)
    for each in [each for file in files if isinstance(file, Profile) for each in file.settings.lengths]:
        if not each.shared_prefix:
            continue
        own_tokens = each.prompt_tokens * plan.length_scale if isinstance(each.prompt_tokens, int) else math.inf
        prefix = each.shared_prefix.tokens * plan.length_scale
        if (prompt_tokens or own_tokens) <= prefix:
            cause = f"the prompts of {name} would be no more than their shared prefix of {prefix:g} tokens"
            raise InputError(f"{cause}, so a cache could answer them whole: make them longer")
    if plan.concurrency and plan.requests and plan.cooldown_s:
        raise InputError("a closed loop of --requests ends with its last reply: leave out --cooldown")
    if plan.concurrency and (plan.arrivals or plan.burstiness):
        raise InputError("a closed loop has no arrivals of its own: leave out --arrivals and --burstiness")
    if plan.inputs_per_request > 1:
        drawn = source.draw_lengths(1000, 1, np.random.default_rng(0)).prompt_tokens.mean() * plan.length_scale
        tokens = plan.inputs_per_request * (prompt_tokens or drawn)
        if tokens > MAX_TOKENS:
            size = f"about {tokens:,.0f} prompt tokens, over the limit of {MAX_TOKENS:,}"
            raise InputError(f"a request of {name} would hold {size}: lower --inputs-per-request")
    if isinstance(source, Trace) and not plan.concurrency:
        if plan.warmup_s or plan.cooldown_s:
            raise InputError(f"the trace {name} is replayed as it is: leave out --warmup and --cooldown")
        if plan.loop and not (plan.duration_s or plan.requests):
            raise InputError("--loop would repeat the trace forever: give --duration or --requests")
        requests = source.sessions.sizes.sum() if source.sessions else len(source.times_s)
        if not plan.loop and (plan.requests or 0) > requests:
            raise InputError(f"the trace {name} has {requests:,} requests: lower --requests, or give --loop")


def _check_recorded(name: str, files: Sequence[Profile | Trace], plan: Plan) -> None:
    is_recorded = any(each.sessions for each in files)
    if is_recorded and plan.prompt_tokens:
        raise InputError(f"the prompts of {name} grow as they were recorded: for --prompt-tokens, use --length-scale")
    if plan.speed and PACE_KEYS & {*plan.given, *plan.axes} and not is_recorded:
        raise InputError("--speed keeps a file's own times, so leave out --rate, --load and --concurrency")


def check_sessions_under_way(workload: Workload) -> None:
    for each in workload.by_tenant or [workload]:
        if each.session_load and each.rate_rps and each.timing.warmup_s and not isinstance(each.source, Trace):
            count = each.session_load.count_under_way(each.rate_rps)
            if count > MAX_UNDER_WAY:
                cause = f"about {count:,.0f} sessions of {each.name} would be open, over the limit of {MAX_UNDER_WAY:,}"
                raise InputError(f"{cause}: lower the rate, which counts sessions, or give --think")
