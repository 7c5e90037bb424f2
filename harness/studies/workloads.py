"""Turn a plan and a profile into workloads: choose the rate and timing that the user left open, within limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.endpoints.target import Target
from harness.errors import InputError
from harness.settings import Plan
from harness.traffic.catalog import SourceOptions, load_profiles
from harness.traffic.profile import Profile
from harness.traffic.rows import MAX_TOKENS, Texts, Vocabulary
from harness.traffic.schedule import LengthOverrides
from harness.traffic.timing import Timing
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

LONGEST_DEFAULT_WINDOW_S, SHORTEST_DEFAULT_WINDOW_S, DEFAULT_COOLDOWN_S = 30, 5, 10
MIN_DEFAULT_REQUESTS = 400
MAX_DURATION_S = 7 * 86_400
MAX_RPS = 1_000_000
MAX_TRIAL_INPUTS = 10_000_000
LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


def read_traffic(plan: Plan) -> tuple[dict[str, Profile | Trace], Vocabulary]:
    """Read the plan's profiles and traces, by name, and the words that their prompts are made of."""
    options = SourceOptions(
        arrivals=plan.arrivals,
        burstiness=plan.burstiness,
        prompts=plan.prompts,
        trace_columns=dict(plan.trace_columns),
        trace_unit=plan.trace_unit,
    )
    tokenizer = Tokenizer(plan.tokenizer) if plan.tokenizer else None
    return load_profiles(plan.profiles, options, tokenizer), tokenizer.vocabulary if tokenizer else Vocabulary()


@dataclass(frozen=True)
class ProfilePlan:
    """One profile or trace under a plan. It makes that profile's workloads."""

    name: str
    source: Profile | Trace
    plan: Plan
    targets: Sequence[Target] = ()
    wanted_requests: int = 0
    """The requests that the study needs over all rounds. This sets the default window."""
    max_window_s: float = math.inf
    """The longest default window that the study's budget allows."""

    def __post_init__(self) -> None:
        _check_source(self.name, self.source, self.plan)

    def known_workload(self) -> Workload | None:
        """The workload, or None if its rate depends on a probe of the first target."""
        if self.plan.load:
            return None
        if self.plan.concurrency:
            return self.at_rate(None)
        if rate_rps := self.plan.rate_rps or self.source.own_rps:
            return self.at_rate(rate_rps)
        if url := next((target for target in self.targets if not target.may_be_saturated), None):
            cause = f"{url.label} is loaded to saturation only if you ask for that"
            raise InputError(f"{cause}: give --rate, --concurrency or --load")
        return None

    def at_rate(self, rate_rps: float | None) -> Workload:
        """An open loop at this rate. Without a rate, it is a closed loop at the plan's concurrency."""
        name, source, plan = self.name, self.source, self.plan
        if rate_rps and rate_rps > MAX_RPS:
            raise InputError(f"a rate of {rate_rps:g} a second is over the limit of {MAX_RPS:,}: lower it")
        if rate_rps and isinstance(source, Trace):
            timing = _replay_timing(source, rate_rps, plan)
            requests = float(source.rows_within(timing.duration_s, rate_rps))
        else:
            timing, requests = self.timing_at(rate_rps), plan.requests or 0
            if rate_rps and isinstance(source, Profile):
                requests = max(requests, source.settings.expected_requests(rate_rps, timing))
        if timing.duration_s > MAX_DURATION_S:
            days = timing.duration_s / 86_400
            raise InputError(f"{name} would run for {days:,.0f} days: raise --rate, or give --duration")
        if not (inputs := requests * plan.inputs_per_request) <= MAX_TRIAL_INPUTS:
            size = f"about {inputs:,.0f} prompts, over the limit of {MAX_TRIAL_INPUTS:,}"
            raise InputError(f"a trial of {name} would schedule {size}: lower the rate, --duration or --requests")
        return self._workload(timing=timing, rate_rps=rate_rps, concurrency=plan.concurrency, requests=plan.requests)

    def saturating(self, concurrency: int, window_s: float) -> Workload:
        """A closed loop that keeps the target's queue full, to measure its peak throughput."""
        return self._workload(timing=Timing(window_s / 4, window_s, 0), concurrency=concurrency, fills_queue=True)

    def _workload(self, **pace: Any) -> Workload:
        plan = self.plan
        overrides = LengthOverrides(plan.prompt_tokens, plan.output_tokens, plan.length_scale)
        return Workload(
            name=self.name, source=self.source, overrides=overrides, inputs_per_request=plan.inputs_per_request, **pace
        )

    def timing_at(self, rate_rps: float | None) -> Timing:
        plan = self.plan
        if plan.requests:  # exactly that many are sent, unless a warm-up or cool-down was asked for
            needed_s: float = MAX_DURATION_S
            if rate_rps and isinstance(self.source, Profile):
                needed_s = self.source.settings.time_for_s(plan.requests, rate_rps)
            return Timing(plan.warmup_s or 0, min(needed_s, plan.duration_s or needed_s), plan.cooldown_s or 0)
        duration_s = plan.duration_s or self._default_window_s(rate_rps)
        return Timing(
            warmup_s=max(1, duration_s / 10) if plan.warmup_s is None else plan.warmup_s,
            duration_s=duration_s,
            cooldown_s=DEFAULT_COOLDOWN_S if plan.cooldown_s is None else plan.cooldown_s,
        )

    def _default_window_s(self, rate_rps: float | None) -> float:
        """Long enough for the requests wanted, within bounds. Spikes get whole cycles, and stages run once."""
        shortest_s = max((each.shortest_default_window_s for each in self.targets), default=SHORTEST_DEFAULT_WINDOW_S)
        if not rate_rps:
            return min(shortest_s, self.max_window_s)
        needed_s = max(MIN_DEFAULT_REQUESTS, self.wanted_requests) / rate_rps / self.plan.rounds
        window_s = max(shortest_s, math.ceil(min(needed_s, LONGEST_DEFAULT_WINDOW_S)))
        window_s = min(window_s, self.max_window_s)
        if isinstance(self.source, Profile) and (cycle_s := self.source.settings.cycle_s):
            return cycle_s if self.source.settings.stages else max(2, math.ceil(window_s / cycle_s)) * cycle_s
        return window_s


def _replay_timing(trace: Trace, rate_rps: float, plan: Plan) -> Timing:
    length_s = math.inf if plan.loop else len(trace.times_s) / rate_rps
    if plan.requests:
        last_s, next_s = trace.due_times_s(np.array([plan.requests - 1, plan.requests]), rate_rps).tolist()
        length_s = next_s if next_s > last_s + 1e-6 else last_s + 1 / rate_rps
    return Timing(warmup_s=0, duration_s=min(plan.duration_s or length_s, length_s), cooldown_s=0)


def check_request_budget(workloads: Sequence[Workload | None], plan: Plan, all_targets: Sequence[Target]) -> None:
    if plan.max_requests is None:
        return
    targets, models = len(all_targets), {each.model for workload in workloads if workload for each in workload.classes}
    rounds = plan.analysis_rounds[-1]
    starts = sum(rounds * len(workloads) if each.is_started else 1 for each in all_targets if each.sends_first_request)
    requests = starts * len(models)  # each session begins with one request to each model
    for workload in workloads:
        if workload and workload.rate_rps:
            rows = sum(len(workload.schedule(plan.seed, number)) for number in range(1, rounds + 1))
            requests += targets * rows // workload.inputs_per_request
        elif workload and workload.requests and not workload.timing.warmup_s:
            requests += targets * rounds * workload.requests
        else:
            cause = "--max-requests cannot bound a probe or a timed closed loop"
            raise InputError(f"{cause}, which have no count: give --rate, or --requests with no warm-up")
    if requests > plan.max_requests:
        cause = f"this plan could send {requests:,} requests, with warm-up, cool-down and a first check"
        raise InputError(f"{cause}: lower the rate or --duration, or raise --max-requests from {plan.max_requests}")


def check_workers(plan: Plan, targets: Sequence[Target]) -> None:
    if not plan.local_workers + plan.remote_workers:
        raise InputError("--workers 0 leaves nothing to send the load: give --remote-workers too")
    if plan.remote_workers and plan.master[0] not in LOOPBACK:
        for target in targets:
            if target.is_loopback_only:
                cause = f"other machines cannot reach {target.label}, which listens on loopback"
                raise InputError(f"{cause}: start it with bench serve --host, and give its URL")


def _check_source(name: str, source: Profile | Trace, plan: Plan) -> None:
    if plan.prompt_tokens and any(isinstance(each.prompts, Texts) for each in source.classes):
        raise InputError(f"the prompts of {name} come from a file, at their own lengths: leave out --prompt-tokens")
    for each in source.settings.lengths if isinstance(source, Profile) else ():
        fixed = plan.prompt_tokens or (
            each.prompt_tokens * plan.length_scale if isinstance(each.prompt_tokens, int) else math.inf
        )
        if each.shared_prefix and fixed <= (prefix := each.shared_prefix.tokens * plan.length_scale):
            cause = f"the prompts of {name} would be no more than their shared prefix of {prefix:g} tokens"
            raise InputError(f"{cause}, so a cache could answer them whole: make them longer")
    if plan.concurrency and plan.requests and plan.cooldown_s:
        raise InputError("a closed loop of --requests ends with its last reply: leave out --cooldown")
    if plan.concurrency and (plan.arrivals or plan.burstiness):
        raise InputError("a closed loop has no arrivals of its own: leave out --arrivals and --burstiness")
    if (inputs := plan.inputs_per_request) > 1:
        drawn = source.draw_lengths(1000, 1, np.random.default_rng(0)).prompt_tokens.mean() * plan.length_scale
        if (tokens := inputs * (plan.prompt_tokens or drawn)) > MAX_TOKENS:
            size = f"about {tokens:,.0f} prompt tokens, over the limit of {MAX_TOKENS:,}"
            raise InputError(f"a request of {name} would hold {size}: lower --inputs-per-request")
    if isinstance(source, Trace) and not plan.concurrency:
        if plan.warmup_s or plan.cooldown_s:
            raise InputError(f"the trace {name} is replayed as it is: leave out --warmup and --cooldown")
        if plan.loop and not (plan.duration_s or plan.requests):
            raise InputError("--loop would repeat the trace forever: give --duration or --requests")
        if not plan.loop and (plan.requests or 0) > len(source.times_s):
            raise InputError(f"the trace {name} has {len(source.times_s):,} requests: lower --requests, or give --loop")
