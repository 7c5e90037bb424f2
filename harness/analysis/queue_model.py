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
LONG_RUN_REQUESTS = 20_000
EDGE_FRACTION = 0.05
"""The server fills at the start of a long run and empties at its end, so this much of each end is left out."""
TURNAROUND_S = 1e-4
"""Even with no think time, the next step has begun by the time that a later turn arrives."""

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

    @property
    def held_tokens(self) -> float:
        """What a running stream has in the KV cache on average: its prompt, and half of its reply."""
        if not len(self.origin):
            return 0
        return float(np.average(self.prompt_tokens + self.output_tokens / 2, weights=self.output_tokens))

    def repeated(self, rate_rps: float, gap_cv: float, seed: int, growth: float) -> "Traffic":
        """A long run of these conversations, in random order. A seed gives the same random numbers at every rate."""
        rng = np.random.default_rng(seed)
        turns = self._turns
        chosen = rng.permutation(np.resize(np.arange(len(turns)), round(growth * LONG_RUN_REQUESTS / turns.mean())))
        gaps = rng.gamma(gap_cv**-2, size=len(chosen)) if gap_cv else np.ones(len(chosen))
        due_s = np.repeat(gaps.cumsum() / gaps.mean() / rate_rps, turns[chosen])
        return self.take(chosen)._replace(due_s=due_s)

    def take(self, conversations: NDArray[np.intp]) -> "Traffic":
        """The conversations of these numbers, which may repeat."""
        turns = self._turns[conversations]
        ends = turns.cumsum()
        rows = np.arange(ends[-1]) + np.repeat(self.first_turns[conversations] + turns - ends, turns)
        return self.rows(rows)

    def rows(self, rows: NDArray[np.intp]) -> "Traffic":
        return Traffic._make(column[rows] for column in self)

    @property
    def _turns(self) -> NDArray[np.intp]:
        return np.diff(self.first_turns, append=len(self.due_s))


class LongRun(NamedTuple):
    times_ms: TimesMs
    origin: NDArray[np.intp]

    @classmethod
    def of(cls, played: Traffic, times_ms: TimesMs) -> "LongRun":
        edge = round(EDGE_FRACTION * len(played.origin))
        return cls({name: each[edge:-edge] for name, each in times_ms.items()}, played.origin[edge:-edge])


class Steps(NamedTuple):
    due_s: Sample
    first_step: NDArray[np.intp]
    """For each request, when it was due and the number of the step that gave its first token."""
    start_s: Sample
    step_s: Sample
    length: Sample
    streams: Sample
    """These four describe each run of equal steps."""

    def ends_s(self, numbers: NDArray[np.intp]) -> Sample:
        lasts = self.length.cumsum()
        runs = np.searchsorted(lasts, numbers, "right")
        ends_s: Sample = self.start_s[runs] + self.step_s[runs] * (numbers + 1 - lasts[runs] + self.length[runs])
        return ends_s


class QueueModel(NamedTuple):
    step_s: float
    stream_s: float
    prompt_token_s: float
    """A step takes the first of these, the second for each stream, and the third for each token that it prefills."""
    slots: float = math.inf
    overhead_s: float = 0
    """The time that a request spends outside the engine."""
    token_budget: int | None = None
    """The most tokens in a step. Without one, a step prefills one whole prompt."""
    prefill_s: float = 0
    """A step that prefills any token takes this much longer."""
    context_token_s: float = 0
    """A stream takes this much longer for each token that the traffic's streams hold on average."""

    def peak_rps(self, traffic: Traffic) -> float:
        """The conversations a second that it completes with every slot in use."""
        prompts = traffic.prompt_tokens.sum()
        outputs = traffic.output_tokens.sum()
        steps = max(outputs / self.slots, (prompts + outputs) / (self.token_budget or math.inf))
        prefills = max(len(traffic.due_s), prompts / (self.token_budget or math.inf))
        prefilling_s = self.prefill_s * prefills + self.prompt_token_s * prompts
        work_s = prefilling_s + self._stream_s(traffic) * outputs + self.step_s * steps
        return len(traffic.first_turns) / work_s if work_s else math.inf

    def long_run(self, traffic: Traffic, rate_rps: float, gap_cv: float, seed: int = 0, growth: float = 1) -> LongRun:
        """What the requests of this kind meet once the server is steady. `growth` lengthens the run."""
        repeated = traffic.repeated(rate_rps, gap_cv, seed, growth)
        return LongRun.of(repeated, self.play(repeated))

    def play(self, traffic: Traffic) -> TimesMs:
        steps = self.steps(traffic)
        due_s = steps.due_s
        first_s = steps.ends_s(steps.first_step)
        last_s = steps.ends_s(steps.first_step + traffic.output_tokens.astype(int) - 1)
        gaps = np.where(traffic.output_tokens > 1, traffic.output_tokens - 1, np.nan)
        return {
            "due": 1000 * due_s,
            "latency": 1000 * (last_s - due_s + self.overhead_s),
            "ttft": 1000 * (first_s - due_s + self.overhead_s),
            "tpot": 1000 * (last_s - first_s) / gaps,
        }

    def _stream_s(self, traffic: Traffic) -> float:
        return self.stream_s + self.context_token_s * traffic.held_tokens

    def steps(self, traffic: Traffic) -> Steps:
        stream_s = self._stream_s(traffic)
        slots = min(self.slots, self.token_budget or math.inf)
        earliest_s = traffic.due_s.tolist()
        think_s = [*traffic.think_s.tolist(), math.nan]
        left = traffic.prompt_tokens.tolist()
        outputs = traffic.output_tokens.astype(int).tolist()
        waiting = sorted((earliest_s[row], row) for row in traffic.first_turns.tolist())
        running: list[tuple[int, int]] = []  # a heap, by the step that ends each stream
        due_s = np.zeros(len(left))
        first_steps = np.zeros(len(left), int)
        runs: list[tuple[float, float, int, int]] = []
        now_s = -math.inf
        steps = 0
        while waiting or running:
            if not running:
                now_s = max(now_s, waiting[0][0])
            joins_s = waiting[0][0] if waiting and len(running) < slots else math.inf
            until_an_end = running[0][0] - steps if running else math.inf
            room = self.token_budget - len(running) if self.token_budget else math.inf
            streams = len(running)
            prefilled = 0.0
            count = 1
            if joins_s > now_s:
                count = math.ceil(min(until_an_end, (joins_s - now_s) / (self.step_s + stream_s * streams)))
            elif left[waiting[0][1]] > room:
                row = waiting[0][1]
                streams = streams + 1
                prefilled = room
                count = int(min(until_an_end, math.ceil(left[row] / room) - 1))
                left[row] -= count * room
            else:
                while waiting and waiting[0][0] <= now_s and streams < slots and prefilled < room:
                    row = waiting[0][1]
                    chunk = min(left[row], room - prefilled)
                    left[row] -= chunk
                    prefilled += chunk
                    streams += 1
                    if not left[row]:
                        due_s[row] = heapq.heappop(waiting)[0]
                        first_steps[row] = steps
                        heapq.heappush(running, (steps + outputs[row], row))
                    if not self.token_budget:
                        break
            step_s = self.step_s + stream_s * streams
            if prefilled:
                step_s += self.prefill_s + self.prompt_token_s * prefilled
            runs.append((now_s, step_s, count, streams))
            now_s += count * step_s
            steps += count
            while running and running[0][0] <= steps:
                row = heapq.heappop(running)[1]
                if not math.isnan(think_s[row + 1]):
                    ready_s = now_s + max(think_s[row + 1], TURNAROUND_S)
                    heapq.heappush(waiting, (max(earliest_s[row + 1], ready_s), row + 1))
        return Steps(due_s, first_steps, *np.array(runs).reshape(-1, 4).T)
