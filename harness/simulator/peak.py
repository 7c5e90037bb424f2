"""The peak throughput of a setting, in the unit of a workload's rate: sessions, if it has them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from harness.simulator.arrivals import arrivals_of, shares_prefixes
from harness.simulator.clients import Arrival
from harness.simulator.streams import modelled_peak
from harness.simulator.trial import SIMULATED_ROUND, Simulated
from harness.store.manifest import CostModel
from harness.traffic.mix import Mix
from harness.traffic.patience import Patience
from harness.traffic.profile import Profile, ProfileSettings
from harness.traffic.rows import RequestClass
from harness.traffic.schedule import SCHEDULE_ROW
from harness.traffic.sessions import context_tokens
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload
from targets.settings import Deployment

PEAK_TURNS = 5
PEAK_REQUESTS = 128
LEAST_SESSIONS = 32


class Peak(NamedTuple):
    rps: float
    is_extrapolated: bool


class Peaks:
    """Simulates the same closed loop as a live probe, with no more users than the queue can hold."""

    def __init__(self, cost: CostModel, seed: int) -> None:
        self._cost = cost
        self._seed = seed
        self._schedules: dict[str, np.ndarray] = {}
        self._lengths: dict[tuple[str, int, bool], list[tuple[int, int]]] = {}
        self._known: dict[tuple[str, str], Peak] = {}

    def of(self, target: str, deployment: Deployment, workload: Workload) -> Peak:
        key = target, workload.name
        if key not in self._known:
            mix = workload.source
            is_raised = isinstance(mix, Mix) and mix.raised
            self._known[key] = self._left_over(deployment, workload) if is_raised else self._peak(deployment, workload)
        return self._known[key]

    def _left_over(self, deployment: Deployment, workload: Workload) -> Peak:
        """The raised tenant has the share of the server's time that the others leave."""
        mix = workload.source
        assert isinstance(mix, Mix)
        share = 1.0
        own_rps = 0.0
        is_extrapolated = False
        for member, own in zip(mix.members, workload.by_tenant, strict=True):
            peak = self._peak(deployment, dataclasses.replace(own, name=f"{workload.name}/{own.name}"))
            is_extrapolated |= peak.is_extrapolated
            if member.tenant.name == mix.raised:
                own_rps = peak.rps
            else:
                share -= member.rate_rps / peak.rps if peak.rps else 1
        return Peak(max(0, share) * own_rps, is_extrapolated)

    def _peak(self, deployment: Deployment, workload: Workload) -> Peak:
        policy = deployment.new_policy()
        users = min(max(8, 2 * policy.max_batch_size), deployment.common.max_queue_size)
        pace = {"rate_rps": None, "requests": None, "concurrency": users, "timing": Timing(0, 1, 0)}
        probe = dataclasses.replace(workload, **pace, fills_queue=True, patience=Patience())  # type: ignore[arg-type]
        if probe.name not in self._schedules:
            self._schedules[probe.name] = probe.schedule(self._seed, SIMULATED_ROUND)
        schedule = self._schedules[probe.name]
        # When lengths vary, a few large batches are too small a sample.
        is_varied = np.ptp(schedule["output_tokens"][:256]) or np.ptp(schedule["prompt_tokens"][:256])
        count = max(PEAK_REQUESTS, PEAK_TURNS * users) * (4 if is_varied else 1)
        schedule = schedule[: max(LEAST_SESSIONS, round(count / probe.mean_turns))]
        arrivals = len(schedule)
        if probe.has_sessions or (policy.prefix_caching and shares_prefixes(probe)):
            # Users who pause would not fill the queue, so every turn is played as a request of its own.
            key = probe.name, arrivals, policy.prefix_caching
            if key not in self._lengths:
                sessions = arrivals_of(probe, schedule, self._seed)
                self._lengths[key] = list(_computed_lengths(sessions, policy.prefix_caching))
            probe, schedule = _as_single_requests(probe, self._lengths[key])
        if self._cost.bursts:
            requests_per_s, is_extrapolated = modelled_peak(deployment, self._cost, schedule)
        else:
            run = Simulated(deployment, self._cost, probe, schedule[:count], self._seed)
            requests_per_s = run.trial().peak_rps
            is_extrapolated = run.is_extrapolated
        return Peak(requests_per_s * arrivals / len(schedule), is_extrapolated)


def _computed_lengths(arrivals: Iterable[Arrival], has_cache: bool) -> Iterator[tuple[int, int]]:
    """The prompt and output tokens that each turn takes. A cache is taken to forget nothing."""
    seen: set[int] = set()
    for arrival in arrivals:
        for turn, whole_tokens in zip(arrival.turns, context_tokens(arrival.turns), strict=True):
            shared = arrival.shared_start(turn)
            cached_tokens = sum(length for token, length in shared if token in seen)
            seen.update(token for token, _ in shared)
            prompt_tokens = max(1, turn.prompt_tokens - cached_tokens) if has_cache else whole_tokens
            yield prompt_tokens, turn.output_tokens


def _as_single_requests(probe: Workload, lengths: list[tuple[int, int]]) -> tuple[Workload, np.ndarray]:
    schedule = np.zeros(len(lengths), SCHEDULE_ROW)
    schedule["prompt_tokens"], schedule["output_tokens"] = np.random.default_rng(0).permutation(lengths).T
    schedule["turns"] = 1
    source = Profile(ProfileSettings(), own_classes=[RequestClass("all")], warnings=[])
    return dataclasses.replace(probe, source=source, turns=None, tenants=()), schedule
