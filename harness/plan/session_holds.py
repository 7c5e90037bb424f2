"""What a target's cost curve says of recorded sessions, and which of their schedules is typical."""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from harness.analysis.queue_fleet import FleetModel
from harness.analysis.queue_model import TimesMs, Traffic
from harness.traffic.schedule import Counts
from harness.traffic.session_load import SessionLoad
from harness.traffic.workload import TENANT_SEED_SPACING, Workload

SAMPLED_TURNS = 5000
SHORT_RUN = 0.25
STABLE_LOAD = 0.9
"""The latency that a hold is planned for is that of at most this share of the peak, since it has no bound beyond."""
BISECTIONS = 12
SEEDS = 400
SEED_SPACING = 2**20
MOST_DRAWS = 5_000_000
"""Fewer seeds are tried where each has many sessions, and so little luck."""
ROUNDS = (1, 2, 3)
"""A hold may go on, so it should be typical after each of these."""


@dataclass(frozen=True)
class SessionModel:
    """Many sessions are under way at once, so their turns arrive much as single requests do.

    It assumes that the target has a prefix cache. It sizes the run, and decides nothing.
    """

    workload: Workload
    queue: FleetModel

    @property
    def _load(self) -> SessionLoad:
        assert self.workload.session_load
        return self.workload.session_load

    def times_ms(self, rate_rps: float) -> TimesMs:
        turns_per_s = rate_rps * self._load.mean_turns
        return self.queue.long_run(self._traffic(rate_rps), turns_per_s, gap_cv=1, growth=SHORT_RUN).times_ms

    def latency_s(self) -> float:
        rate_rps = min(self.workload.rate_rps or math.inf, STABLE_LOAD * self.peak_rps())
        return float(self.times_ms(rate_rps)["latency"].mean() / 1000)

    def peak_rps(self) -> float:
        """A higher rate pushes more prompts out of the cache, and so lowers the peak that it is compared with."""
        low_rps = 0.0
        high_rps = self._peak_at_rps(0)
        for _ in range(BISECTIONS):
            middle_rps = (low_rps + high_rps) / 2
            if middle_rps < self._peak_at_rps(middle_rps):
                low_rps = middle_rps
            else:
                high_rps = middle_rps
        return float(high_rps)

    def _peak_at_rps(self, rate_rps: float) -> float:
        return self.queue.peak_rps(self._traffic(rate_rps)) / self._load.mean_turns

    def _traffic(self, rate_rps: float) -> Traffic:
        turns = self._load.sample(SAMPLED_TURNS)
        prompt_tokens = self._load.prefilled_tokens(rate_rps)[turns].astype(float)
        output_tokens = self._load.output_tokens[turns].astype(float)
        return Traffic(np.zeros(len(turns)), np.full(len(turns), np.nan), prompt_tokens, output_tokens, turns)


def typical_sessions_seed(workload: Workload, round_number: int, first_seed: int) -> int:
    """The seed whose windows come nearest to the long run, in their turns and in the work that those bring.

    A window sees only a few dozen sessions, so by chance it could have half the load that its rate stands for.
    """
    timing = workload.timing
    longer = replace(workload, timing=structs.replace(timing, duration_s=ROUNDS[-1] * timing.duration_s))
    parts = {number * TENANT_SEED_SPACING: each for number, each in enumerate(longer.by_tenant, 1)} or {0: longer}
    windows = {
        offset: _Windows(each, each.session_load, each.rate_rps, timing.duration_s)
        for offset, each in parts.items()
        if each.session_load and each.rate_rps and timing.warmup_s
    }
    if not windows:
        return first_seed

    def distance(seed: int) -> float:
        return sum(each.distance(seed + offset, round_number) for offset, each in windows.items())

    count = min(SEEDS, math.ceil(MOST_DRAWS / sum(each.draws for each in windows.values())))
    return min((first_seed + each * SEED_SPACING for each in range(count)), key=distance)


class _Windows:
    def __init__(self, workload: Workload, load: SessionLoad, rate_rps: float, round_s: float) -> None:
        self.draws = len(load.session) / 10 + load.count_under_way(rate_rps) + workload.requests_per_s * round_s
        self._workload = workload
        self._load = load
        self._round_s = round_s
        self._prefilled = load.prefilled_tokens(rate_rps)
        sample = load.sample(10 * SAMPLED_TURNS)
        self._wanted = self._outline(sample, len(sample) / workload.requests_per_s)

    def distance(self, seed: int, round_number: int) -> float:
        turns, due_s = self._load.expected_turns(self._workload.schedule(seed, round_number))
        total = 0.0
        for rounds in ROUNDS:
            measured = turns[(due_s >= 0) & (due_s < rounds * self._round_s)]
            if not len(measured):
                return math.inf
            total += float(np.square(self._outline(measured, rounds * self._round_s) - self._wanted).sum())
        return total

    def _outline(self, turns: Counts, duration_s: float) -> np.ndarray:
        """The logarithms of the figures that make a window typical. The rate of turns counts twice."""
        prefilled = self._prefilled[turns]
        outputs = self._load.output_tokens[turns]
        rates = np.array([len(turns), len(turns), prefilled.sum(), outputs.sum()]) / duration_s
        return np.asarray(np.log([*rates, *np.sqrt(np.percentile(prefilled, [90, 95]))]))
