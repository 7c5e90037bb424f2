"""Turn a plan and a profile into workloads: choose the rate and timing that the user left open, within limits."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.traffic_checks import check_sessions_under_way, check_source
from harness.settings import PACE_KEYS, Plan, flag_name
from harness.traffic.catalog import SourceOptions, load_profiles, load_replay, name_of
from harness.traffic.mix import Mix
from harness.traffic.patience import Patience
from harness.traffic.profile import Profile, ProfileSettings, RowProfile
from harness.traffic.rows import AUDIO_BYTES_PER_S, Media, Vocabulary
from harness.traffic.schedule import LengthOverrides
from harness.traffic.slices import BURST_TIMING
from harness.traffic.spread import counts_in
from harness.traffic.timing import MAX_DURATION_S, Timing
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload
from harness.values import limits_in, times_in

LONGEST_DEFAULT_WINDOW_S = 30
SHORTEST_DEFAULT_WINDOW_S = 5
DEFAULT_COOLDOWN_S = 10
MIN_DEFAULT_REQUESTS = 400
SHORTEST_SESSIONS_WINDOW_S = 60
SETTLING_LATENCIES = 2
MAX_RPS = 1_000_000
MAX_TRIAL_INPUTS = 10_000_000
MAX_MEDIA_BYTES = 48 * 2**20
DEFAULT_IMAGE_SIZE = "512x512"
NOT_WITH_REPLAY = {
    *("profile", "tenant", "prompts", "prompt_tokens", "turns", "think", "images", "audio", "remote_workers")
}


def read_traffic(
    plan: Plan, finds_rate: bool = False, has_paces: bool = False
) -> tuple[dict[str, Profile | Trace], Vocabulary]:
    """Read the plan's profiles and traces, by name, and the words that their prompts are made of."""
    options = SourceOptions(
        arrivals=plan.arrivals,
        burstiness=plan.burstiness,
        prompts=plan.prompts,
        columns=dict(plan.columns),
        trace_unit=plan.trace_unit,
        speed=plan.speed,
        is_paced=finds_rate or has_paces or bool(PACE_KEYS & {*plan.given, *plan.axes}),
        finds_rate=finds_rate,
        has_turns=bool(plan.turns),
        raised_tenant=plan.tenant,
    )
    sets_output_tokens = bool(plan.output_tokens or "output_tokens" in plan.axes)
    if plan.replay:
        if others := sorted(NOT_WITH_REPLAY & {*plan.given, *plan.axes}):
            raise InputError(f"--replay sends each logged request as it is: leave out {flag_name(others[0])}")
        if plan.length_scale != 1:
            raise InputError("--replay sends each logged request as it is: leave out --length-scale")
        path = Path(plan.replay)
        return {name_of(path): load_replay(path, options, bool(plan.model), sets_output_tokens)}, Vocabulary()
    tokenizer = Tokenizer(plan.tokenizer) if plan.tokenizer else None
    sets_prompts = bool(plan.prompts or plan.prompt_tokens or "prompt_tokens" in plan.axes)
    sources = {
        name: source.with_replaced_lengths(prompts=sets_prompts, outputs=sets_output_tokens)
        for name, source in load_profiles(plan.profiles, options, tokenizer).items()
    }
    return sources, tokenizer.vocabulary if tokenizer else Vocabulary()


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
        check_source(self.name, self.source, self.plan, self.has_sessions)

    @property
    def has_sessions(self) -> bool:
        return self._workload(timing=BURST_TIMING).has_sessions

    @property
    def mean_turns(self) -> float:
        return self._workload(timing=BURST_TIMING).mean_turns

    @property
    def patience(self) -> Patience:
        limits_s = limits_in("--give-up-after", self.plan.give_up_after) if self.plan.give_up_after else {}
        return Patience(limits_s.get("ttft"), limits_s.get("latency"), self.plan.retries or 0)

    @property
    def requests(self) -> int | None:
        """A log without times is sent once, unless the user gave another length. So is a trace of sessions."""
        plan = self.plan
        source = self.source
        if isinstance(source, Trace) and source.sessions and not (plan.duration_s or plan.concurrency):
            return plan.requests or round(len(source.times_s) * self.mean_turns)
        if isinstance(source, RowProfile) and plan.replay and not (plan.duration_s or plan.warmup_s):
            return plan.requests or len(source.rows.item)
        return plan.requests or None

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
        name = self.name
        source = self.source
        plan = self.plan
        if rate_rps and rate_rps > MAX_RPS:
            raise InputError(f"a rate of {rate_rps:g} a second is over the limit of {MAX_RPS:,}: lower it")
        if rate_rps and isinstance(source, Trace):
            timing = _replay_timing(source, rate_rps, plan)
            requests = float(source.rows_within(timing.duration_s, rate_rps))
        else:
            timing = self.timing_at(rate_rps)
            requests = self.requests or 0
            if rate_rps and isinstance(source, Profile):
                requests = max(requests, source.settings.expected_requests(rate_rps, timing))
        if self.has_sessions and self.requests and not plan.duration_s:  # It ends with the last turn.
            timing = replace(timing, duration_s=max(timing.duration_s, MAX_DURATION_S))
        if timing.duration_s > MAX_DURATION_S:
            days = timing.duration_s / 86_400
            raise InputError(f"{name} would run for {days:,.0f} days: raise --rate, or give --duration")
        inputs = requests * plan.inputs_per_request
        if not inputs <= MAX_TRIAL_INPUTS:
            size = f"about {inputs:,.0f} prompts, over the limit of {MAX_TRIAL_INPUTS:,}"
            raise InputError(f"a trial of {name} would schedule {size}: lower the rate, --duration or --requests")
        pace = {"rate_rps": rate_rps, "concurrency": plan.concurrency, "requests": self.requests}
        workload = self._workload(timing=timing, patience=self.patience, **pace)
        check_sessions_under_way(workload)
        return workload

    def saturating(self, concurrency: int, window_s: float) -> Workload:
        """A closed loop that keeps the target's queue full, to measure its peak throughput."""
        timing = Timing(window_s / 4, window_s, 0)
        return self._workload(timing=timing, concurrency=concurrency, fills_queue=True)

    def for_bursts(self) -> Workload:
        """It has no pace of its own, and only says what kind of requests a burst is made of."""
        workload = self._workload(timing=BURST_TIMING)
        return workload if workload.has_recorded_sessions else dataclasses.replace(workload, turns=None, tenants=())

    def _workload(self, **pace: Any) -> Workload:
        members = self.source.members if isinstance(self.source, Mix) else ()
        tenants = [self._workload_of(each.tenant.name, each.source, **pace) for each in members]
        return self._workload_of(self.name, self.source, tenants=tenants, **pace)

    def _workload_of(self, name: str, source: Profile | Trace, **pace: Any) -> Workload:
        """Users who keep a queue full do not stop to think."""
        plan = self.plan
        prompt = counts_in(plan.prompt_tokens) if plan.prompt_tokens else None
        output = counts_in(plan.output_tokens) if plan.output_tokens else None
        own = source.settings if isinstance(source, Profile) else ProfileSettings()
        think_s = own.think_s if plan.think_s is None else times_in("--think", plan.think_s)
        return Workload(
            name=name,
            source=source,
            overrides=LengthOverrides(prompt, output, plan.length_scale),
            inputs_per_request=plan.inputs_per_request,
            turns=counts_in(plan.turns) if plan.turns else own.turns,
            think_s=0 if pace.get("fills_queue") else think_s,
            media=media_of(plan),
            timeout_s=plan.timeout_s,
            **pace,
        )

    def timing_at(self, rate_rps: float | None) -> Timing:
        plan = self.plan
        if self.requests:  # exactly that many are sent, unless a warm-up or cool-down was asked for
            needed_s: float = MAX_DURATION_S
            if rate_rps and isinstance(self.source, Profile):
                needed_s = self.source.settings.time_for_s(self.requests, rate_rps)
            return Timing(plan.warmup_s or 0, min(needed_s, plan.duration_s or needed_s), plan.cooldown_s or 0)
        duration_s = plan.duration_s or self._default_window_s(rate_rps)
        # The load is steady only once the first conversations have reached their last turn.
        paced = self._workload(timing=BURST_TIMING, rate_rps=rate_rps, concurrency=plan.concurrency)
        thinking_s = paced.life_s(latency_s=0)
        settling_s = SETTLING_LATENCIES * paced.joining.latency_s if paced.has_recorded_sessions else 0
        if not plan.duration_s and not (isinstance(self.source, Profile) and self.source.settings.cycle_s):
            duration_s = max(duration_s, SHORTEST_SESSIONS_WINDOW_S if paced.has_recorded_sessions else thinking_s)
        # The cool-down lasts only while measured users still try, and their last attempts too must meet the load.
        cooldown_s = self.patience.longest_s(DEFAULT_COOLDOWN_S) if self.patience.retries else 0
        return Timing(
            warmup_s=max(1, duration_s / 10, thinking_s + settling_s) if plan.warmup_s is None else plan.warmup_s,
            duration_s=duration_s,
            cooldown_s=max(DEFAULT_COOLDOWN_S, cooldown_s) if plan.cooldown_s is None else plan.cooldown_s,
        )

    def _default_window_s(self, rate_rps: float | None) -> float:
        """Long enough for the requests wanted, within bounds. Spikes get whole cycles, and stages run once."""
        shortest_s = max((each.shortest_default_window_s for each in self.targets), default=SHORTEST_DEFAULT_WINDOW_S)
        if not rate_rps:
            return min(shortest_s, self.max_window_s)
        needed_s = max(MIN_DEFAULT_REQUESTS, self.wanted_requests) / rate_rps / self.plan.rounds
        window_s = max(shortest_s, math.ceil(min(needed_s, LONGEST_DEFAULT_WINDOW_S)))
        window_s = min(window_s, self.max_window_s)
        if isinstance(self.source, Profile) and self.source.settings.cycle_s:
            cycle_s = self.source.settings.cycle_s
            return cycle_s if self.source.settings.stages else max(2, math.ceil(window_s / cycle_s)) * cycle_s
        return window_s


def long_enough(workload: Workload, warmup_s: float, duration_s: float) -> Workload:
    """Lengthen a hold, since a window that opens before the server has filled reads low.

    One that has no warm-up, such as a trace, is meant to find the server empty. Spikes get whole cycles.
    """
    timing = workload.timing
    cycle_s = workload.arrivals.cycle_s
    if not timing.warmup_s:
        return workload
    if not workload.is_endless:
        duration_s = 0
    elif cycle_s:
        duration_s = math.ceil(duration_s / cycle_s) * cycle_s
    warmup_s = max(timing.warmup_s, warmup_s)
    longer = Timing(warmup_s, max(timing.duration_s, duration_s), max(timing.cooldown_s, 1.5 * warmup_s))
    return dataclasses.replace(workload, timing=longer)


def _replay_timing(trace: Trace, rate_rps: float, plan: Plan) -> Timing:
    length_s = math.inf if plan.loop else len(trace.times_s) / rate_rps
    if plan.requests:
        last_s, next_s = trace.due_times_s(np.array([plan.requests - 1, plan.requests]), rate_rps).tolist()
        length_s = next_s if next_s > last_s + 1e-6 else last_s + 1 / rate_rps
    return Timing(warmup_s=0, duration_s=min(plan.duration_s or length_s, length_s), cooldown_s=0)


def media_of(plan: Plan) -> Media | None:
    width, height = map(int, (plan.image_size or DEFAULT_IMAGE_SIZE).split("x"))
    media = Media(plan.images or 0, width, height, plan.audio_s or 0)
    size_bytes = 3 * media.images * width * height + AUDIO_BYTES_PER_S * media.audio_s
    if size_bytes > MAX_MEDIA_BYTES:
        cause = (
            f"each request would hold {size_bytes / 2**20:,.0f} MiB of media, over the limit of {MAX_MEDIA_BYTES >> 20}"
        )
        raise InputError(f"{cause}: lower --images, --image-size or --audio")
    return media if size_bytes else None
