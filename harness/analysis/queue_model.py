"""A model of a server that decodes its streams together, which needs no knowledge of its scheduler.

Each step gives every running stream one token. A request joins at the next step if a slot is free, and its prefill
makes that step longer for all. The model jumps over runs of equal steps, so it plays hours of traffic in a second.
"""

import heapq
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.stats.intervals import Sample

MODELLED_TIMES = ("latency", "ttft", "tpot")
LONG_RUN_REQUESTS, EDGE_FRACTION = 20_000, 0.05
"""The server fills at the start of a long run and empties at its end, so that much of each end is left out."""

TimesMs = dict[str, Sample]
"""Each of `MODELLED_TIMES`, for each request."""


class Traffic(NamedTuple):
    """Requests, with the turns of each conversation in consecutive rows."""

    due_s: Sample
    """The earliest time at which each is due."""
    think_s: Sample
    """A later turn also waits this long after the answer before it. It is NaN for a first turn."""
    prompt_tokens: Sample
    output_tokens: Sample
    origin: NDArray[np.intp]
    """The caller's own number for each request."""

    @property
    def first_turns(self) -> NDArray[np.intp]:
        return np.flatnonzero(np.isnan(self.think_s))

    def repeated(self, rate_rps: float, gap_cv: float) -> "Traffic":
        """A long run of these conversations, in random order. The same random numbers serve for every rate."""
        rng = np.random.default_rng(0)
        firsts = self.first_turns
        turns = np.diff(firsts, append=len(self.due_s))
        chosen = rng.permutation(np.resize(np.arange(len(firsts)), round(LONG_RUN_REQUESTS / turns.mean())))
        ends = turns[chosen].cumsum()
        rows = np.arange(ends[-1]) + np.repeat(firsts[chosen] + turns[chosen] - ends, turns[chosen])
        gaps = rng.gamma(gap_cv**-2, size=len(chosen)) if gap_cv else np.ones(len(chosen))
        due_s = np.repeat(gaps.cumsum() / gaps.mean() / rate_rps, turns[chosen])
        return Traffic(due_s, *(column[rows] for column in self[1:]))


class LongRun(NamedTuple):
    times_ms: TimesMs
    origin: NDArray[np.intp]


class QueueModel(NamedTuple):
    step_s: float
    stream_s: float
    prompt_token_s: float
    """A step takes the first of these, the second for each stream, and the third for each token that it prefills."""
    slots: float = math.inf
    overhead_s: float = 0
    """The time that a request spends outside the engine."""
    budget_tokens: float = math.inf
    """A longer prompt is prefilled over several steps."""

    def peak_rps(self, traffic: Traffic) -> float:
        """The conversations a second that it completes with every slot in use."""
        token_s = self.stream_s + self.step_s / self.slots
        work_s = self.prompt_token_s * traffic.prompt_tokens.sum() + token_s * traffic.output_tokens.sum()
        return len(traffic.first_turns) / work_s if work_s else math.inf

    def long_run(self, traffic: Traffic, rate_rps: float, gap_cv: float) -> LongRun:
        """What the requests of this kind meet once the server is steady."""
        repeated = traffic.repeated(rate_rps, gap_cv)
        edge = round(EDGE_FRACTION * len(repeated.origin))
        times_ms = {name: each[edge:-edge] for name, each in self.play(repeated).items()}
        return LongRun(times_ms, repeated.origin[edge:-edge])

    def play(self, traffic: Traffic) -> TimesMs:
        due_s, first_s, last_s = self._events(traffic)
        gaps = np.where(traffic.output_tokens > 1, traffic.output_tokens - 1, np.nan)
        return {
            "due": 1000 * due_s,
            "latency": 1000 * (last_s - due_s + self.overhead_s),
            "ttft": 1000 * (first_s - due_s + self.overhead_s),
            "tpot": 1000 * (last_s - first_s) / gaps,
        }

    def _events(self, traffic: Traffic) -> tuple[Sample, Sample, Sample]:
        """When each request is due, and when it gets its first and its last token."""
        earliest_s, think_s = traffic.due_s.tolist(), [*traffic.think_s.tolist(), math.nan]
        prompts, outputs = traffic.prompt_tokens.tolist(), traffic.output_tokens.astype(int).tolist()
        waiting = sorted((earliest_s[row], row) for row in traffic.first_turns.tolist())
        running: list[tuple[int, int]] = []  # a heap, by the step that ends each stream
        due_s, first_s, last_s = np.zeros((3, len(earliest_s)))
        now_s, steps = -math.inf, 0
        while waiting or running:
            joins_s = waiting[0][0] if waiting and len(running) < self.slots else math.inf
            if joins_s <= now_s or not running:
                row = heapq.heappop(waiting)[1]
                chunks = max(1, math.ceil(prompts[row] / self.budget_tokens))
                heapq.heappush(running, (steps + chunks - 1 + outputs[row], row))
                now_s = max(now_s, joins_s) + self.prompt_token_s * prompts[row]
                now_s += chunks * (self.step_s + self.stream_s * len(running))
                steps += chunks
                due_s[row], first_s[row] = joins_s, now_s
            else:
                step_s = self.step_s + self.stream_s * len(running)
                count = math.ceil(min(running[0][0] - steps, (joins_s - now_s) / step_s))
                now_s += count * step_s
                steps += count
            while running and running[0][0] <= steps:
                row = heapq.heappop(running)[1]
                last_s[row] = now_s
                if not math.isnan(think_s[row + 1]):
                    heapq.heappush(waiting, (max(earliest_s[row + 1], now_s + think_s[row + 1]), row + 1))
        return due_s, first_s, last_s
