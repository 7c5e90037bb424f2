"""The load of a recovery trial: a spike that overloads the target, and then one steady rate."""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.traffic.arrivals import Arrivals
from harness.traffic.mix import Mix
from harness.traffic.profile import Profile
from harness.traffic.timing import Stage, Timing
from harness.traffic.workload import Workload

SPIKE_LATENCIES = 2
SHORTEST_SPIKE_S = 2
WATCHED_LIVES = 3.5
"""The watch lasts this many times as long as one user may go on trying."""
SHORTEST_WATCH_S = 45
LONGEST_TIMEOUT_S = 60
"""A longer --timeout is only a guard against a hung server, and no spike is made to outlast it."""


class SpikeTimes(NamedTuple):
    spike_s: float
    watch_s: float
    """How long goodput has to come back."""
    attempt_s: float
    """About the longest that one attempt takes."""

    @classmethod
    def of(cls, workload: Workload, latency_s: float) -> "SpikeTimes":
        """`latency_s` is that of a request on a healthy target."""
        patience = workload.patience
        timeout_s = workload.timeout_s if workload.timeout_s <= LONGEST_TIMEOUT_S else 0
        limit_s = patience.latency_s or patience.ttft_s or timeout_s
        attempt_s = max(limit_s, SPIKE_LATENCIES * latency_s, SHORTEST_SPIKE_S)
        trying_s = max(patience.longest_s(latency_s), (patience.retries + 1) * attempt_s)
        session_s = workload.life_s(latency_s)
        watch_s = max(WATCHED_LIVES * trying_s + session_s, SHORTEST_WATCH_S)
        return cls(math.ceil(attempt_s + session_s), math.ceil(watch_s), attempt_s)

    @property
    def load_s(self) -> float:
        return self.spike_s + self.watch_s + self.attempt_s


@dataclass(frozen=True, kw_only=True)
class Spiked(Workload):
    """Its arrivals are evenly spaced. Among random ones, a lull may end a storm, so one trial would show its luck."""

    spike_s: float
    watch_s: float
    spike_factor: float

    @classmethod
    def of(cls, steady: Workload, times: SpikeTimes, factor: float) -> "Spiked":
        """If one tenant is raised, the spike is only that tenant's."""
        raised = steady.source.raised if isinstance(steady.source, Mix) else None
        tenants = [cls.of(each, times, factor if raised in (None, each.name) else 1) for each in steady.tenants]
        timing = Timing(0, times.spike_s + times.watch_s, times.attempt_s)
        own = {each.name: getattr(steady, each.name) for each in fields(steady)}
        own |= {"tenants": tenants, "timing": timing, "requests": None}
        return cls(**own, spike_s=times.spike_s, watch_s=times.watch_s, spike_factor=factor)

    @property
    def arrivals(self) -> Arrivals:
        if not self.rate_rps:
            return Arrivals()
        spike = Stage(self.spike_s, self.spike_factor * self.rate_rps)
        return Arrivals(arrivals="even", stages=[spike, Stage(self.watch_s, self.rate_rps)])

    def schedule(self, seed: int, round_number: int) -> NDArray[np.void]:
        """The rows are those of a closed loop, which every kind of source can give without end."""
        if self.tenants or not self.rate_rps:
            return super().schedule(seed, round_number)
        in_spike = self.spike_factor * self.rate_rps * self.spike_s
        after_s = self.timing.longest_s - self.spike_s
        in_all = in_spike + self.rate_rps * after_s
        due_s = np.interp(np.arange(0.5, in_all), [0, in_spike, in_all], [0, self.spike_s, self.timing.longest_s])
        is_stratified = type(self.source) is Profile  # The rows of a file keep their order.
        unpaced = replace(self, rate_rps=None, requests=len(due_s), fills_queue=is_stratified)
        schedule = unpaced.schedule(seed, round_number)[: len(due_s) * self.inputs_per_request].copy()
        schedule["due_s"] = due_s.repeat(self.inputs_per_request)
        return schedule
