"""Finds the steps behind streamed replies: a server that batches gives its streams their tokens at the same instants.

Streams with timers of their own also fall into bursts by chance, so that is tested first, on pairs of streams.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.timing.steps import (
    LOCKSTEP,
    MIN_STEP_S,
    TOO_FEW,
    TOO_SHORT,
    Device,
    Indexes,
    NotInSteps,
    Steps,
    Times,
)

MAX_CHUNKS = 250_000
"""Only the start of a longer trial is analysed, to bound the time and memory."""
SAME_READ, NEW_STEP, NEW_BURST, ONE_STEP = 0.1, 0.5, 0.25, 1.9
"""Gaps between chunks, as fractions of a step."""
MAX_PAIRS = 600
MIN_PAIRS = 8
MIN_SHARED_TOKENS = 3
MIN_COHERENCE = 0.3
MIN_Z = 4
MIN_TOGETHER = 0.8
BUNDLED = 1.5
SHUFFLES = 4
TOO_FEW_TOKENS = "its replies have too few tokens to show whether they come in steps: raise --output-tokens"
MAX_OF_CHANCE, MIN_BY_CHANCE = 0.2, 15
"""Streams take turns if chance would put this many out of step, and at most this fraction of those are."""


def are_streamed(rounds: Sequence[Digest]) -> bool:
    """Whether most replies arrived over a time that is not negligible beside their latency."""
    replies = pd.concat(trial.succeeded[["sent_s", "first_output_s", "last_output_s"]] for trial in rounds)
    streaming_s = replies.last_output_s - replies.first_output_s
    return bool((streaming_s > np.minimum(MIN_STEP_S, 0.1 * (replies.last_output_s - replies.sent_s))).mean() > 0.25)


def look_buffered(rounds: Sequence[Digest]) -> bool:
    """For replies that came at one instant: whether they nevertheless had several chunks."""
    return bool(pd.concat(trial.succeeded.chunks for trial in rounds).median() > 2)


def find_steps(rounds: Sequence[Digest], devices: Sequence[Device]) -> list[Steps]:
    trials = list(map(_Streams, devices))
    step_s = float(np.median([each.step_s for each in trials]))
    if step_s < MIN_STEP_S:
        raise NotInSteps(TOO_SHORT)
    pairs = [pair for each in trials for pair in each.pairs(MAX_PAIRS // len(trials) + 1)]
    coherence, shifted, together = np.mean(pairs, axis=0) if pairs else (0, 0, 0)
    # The coherence of a pair with independent timers has a mean of 0, and a variance of at most 1/2.
    is_beyond_chance = coherence * math.sqrt(2 * len(pairs)) > MIN_Z
    if len(pairs) >= MIN_PAIRS / 2 and (coherence < MIN_COHERENCE or together < MIN_TOGETHER):
        raise NotInSteps(_why_not_aligned(rounds, step_s, is_beyond_chance))
    if not _take_turns(trials):
        if not is_beyond_chance:
            usual_tokens = np.median([len(times_s) for each in trials for times_s in each.times_s])
            raise NotInSteps(TOO_FEW if usual_tokens > MIN_SHARED_TOKENS + 1 else TOO_FEW_TOKENS)
        if shifted > coherence / 2 and not all(each.first_tokens_wait for each in trials):
            raise NotInSteps(LOCKSTEP)
    return [each.steps() for each in trials]


def _take_turns(trials: Sequence["_Streams"]) -> bool:
    """Whether streams waited for one another. A slow first token looks like a wait too, but keeps no turn."""
    if sum(each.pairs_that_waited for each in trials) < MIN_PAIRS:
        return False
    out_of_step = sum(each.streams_out_of_step(each.ttft_s) for each in trials)
    shuffle = np.random.default_rng(0).permutation
    shuffled = [sum(each.streams_out_of_step(shuffle(each.ttft_s)) for each in trials) for _ in range(SHUFFLES)]
    by_chance = np.mean(shuffled)
    return bool(by_chance >= MIN_BY_CHANCE and out_of_step <= MAX_OF_CHANCE * by_chance)


def _why_not_aligned(rounds: Sequence[Digest], step_s: float, is_partly_aligned: bool) -> str:
    tokens = sum(trial.succeeded.tokens.sum() for trial in rounds)
    chunks = sum(trial.succeeded.chunks.sum() for trial in rounds)
    if tokens > BUNDLED * chunks:
        return "its chunks hold several tokens and do not line up, as when a server or proxy buffers each stream"
    if not is_partly_aligned:
        return "its streams do not get their tokens together, so it does not batch in steps, or has many replicas"
    if step_s < 2 * MIN_STEP_S:
        return TOO_SHORT
    return (
        "only some of its streams get their tokens together, as with several models or replicas: see --replica-header"
    )


class _Pair(NamedTuple):
    """How well the tokens of two streams line up while both run."""

    coherence: float
    """The mean cosine of the phase of one's tokens within the other's gaps: 1 in step, and 0 by chance."""
    shifted_coherence: float
    """The same, had both taken equally long to their first token. It is high if the client caused the alignment."""
    is_together: bool
    """Whether most of their tokens came in the same bursts."""


class _Streams:
    """One device's streams, in the order of their first tokens."""

    def __init__(self, device: Device) -> None:
        trial, records = device
        records = records[records.first_output_s.notna()].sort_values("first_output_s")
        is_beyond = records.chunks.cumsum() > MAX_CHUNKS
        self.until_s = float(records.first_output_s[is_beyond].min()) if is_beyond.any() else math.inf
        records = records[records.first_output_s < self.until_s]
        self.rows: Indexes = records.index.to_numpy()
        self.sent_s: Times = records.sent_s.to_numpy()
        self.ttft_s: Times = records.first_output_s.to_numpy(float) - self.sent_s
        by_row_ms = dict(trial.gaps_of(records.index))
        gaps_s = np.concatenate([[], *by_row_ms.values()]) / 1000
        apart_s = gaps_s[gaps_s > SAME_READ * gaps_s.mean()] if gaps_s.any() else []
        self.step_s = float(np.quantile(apart_s, 0.25)) if len(apart_s) else 0
        """The length of a short step: the lower quartile of the gaps within a stream."""
        self.times_s: list[Times] = []
        for row, first_s in zip(records.index, records.first_output_s, strict=True):
            gaps_ms = by_row_ms[row]
            # Chunks that were read together count as one.
            later_s = (first_s + np.cumsum(gaps_ms) / 1000)[gaps_ms > 1000 * SAME_READ * self.step_s]
            self.times_s.append(np.append(first_s, later_s[later_s < self.until_s]))

    @property
    def first_tokens_wait(self) -> bool:
        """Whether the time to the first token varies by much of a step, which a timer's would not."""
        least_s = self.ttft_s.min()
        return bool(np.quantile(self.ttft_s, 0.75) - least_s > max(self.step_s / 2, least_s / 10))

    @property
    def pairs_that_waited(self) -> int:
        """How many streams began only after the one before had ended, though they were sent in time to overlap it."""
        if len(self.times_s) < 2:
            return 0
        previous_end_s = np.array([each[-1] for each in self.times_s[:-1]])
        could_overlap = self.sent_s[1:] + self.ttft_s.min() + MIN_SHARED_TOKENS * self.step_s < previous_end_s
        return int((could_overlap & ((self.sent_s + self.ttft_s)[1:] > previous_end_s)).sum())

    def streams_out_of_step(self, ttft_s: Times) -> int:
        """How many streams would have another's token in mid-step, had the first tokens taken these times."""
        lengths = list(map(len, self.times_s))
        times_s = np.concatenate([[], *self.times_s]) + np.repeat(ttft_s - self.ttft_s, lengths)
        is_same_stream = np.diff(np.repeat(self.rows, lengths)) == 0
        is_step = is_same_stream & (np.diff(times_s) < ONE_STEP * self.step_s)
        starts_s = times_s[:-1][is_step]
        gaps_s = np.diff(times_s)[is_step]
        middles_s = [starts_s + NEW_BURST * gaps_s, starts_s + (1 - NEW_BURST) * gaps_s]
        before, after = np.searchsorted(np.sort(times_s), middles_s)
        rows = np.repeat(self.rows, lengths)[:-1][is_step]
        return len(np.unique(rows[after > before]))

    def pairs(self, most: int) -> Iterator[_Pair]:
        """Pair streams with one of the few that began after them."""
        all_s = np.sort(np.concatenate([[], *self.times_s]))
        bursts_s = all_s[np.diff(all_s, prepend=-np.inf) > NEW_BURST * self.step_s]
        candidates = [(first, first + skip) for skip in (1, 2, 3) for first in range(len(self.times_s) - skip)]
        overlapping = [(a, b) for a, b in candidates if self.times_s[b][0] < self.times_s[a][-1]]
        for a, b in overlapping[:: len(overlapping) // most + 1]:
            own_s = self.times_s[a]
            other_s = self.times_s[b]
            phases, shared_s, nearest_s = _phases(own_s, other_s)
            if len(phases) >= MIN_SHARED_TOKENS:
                shifted = _phases(own_s + self.ttft_s[b] - self.ttft_s[a], other_s)[0]
                bursts = np.searchsorted(bursts_s, [shared_s, nearest_s], "right")
                yield _Pair(_coherence(phases), _coherence(shifted), bool((bursts[0] == bursts[1]).mean() > 0.7))

    def steps(self) -> Steps:
        """A new step begins after a pause, or when a stream gets a second token."""
        rows = np.repeat(self.rows, list(map(len, self.times_s)))
        times_s = np.concatenate(self.times_s)
        order = np.argsort(times_s, kind="stable")
        count = len(times_s)
        positions = np.argsort(order)
        next_of_stream = np.where(np.diff(rows, append=-1) == 0, np.roll(positions, -1), count)[order]
        after_pause = np.where(np.diff(times_s[order], append=np.inf) > NEW_STEP * self.step_s, np.arange(count), count)
        next_step = np.minimum.accumulate(np.minimum(next_of_stream, after_pause + 1)[::-1])[::-1]
        openers = [0]
        while (opener := int(next_step[openers[-1]])) < count:
            openers.append(opener)
        by_row = np.argsort(rows, kind="stable")
        steps = np.searchsorted(openers, positions, "right") - 1
        return Steps(times_s[order][openers], rows[by_row], steps[by_row], self.until_s)


def _phases(own_s: Times, other_s: Times) -> tuple[Times, Times, Times]:
    """For own tokens within the other's run: the phase in the other's gap, the time, and the other's nearest time.

    A gap much longer than the own stream's is left out, since the other stream was paused then.
    """
    after = np.searchsorted(other_s, own_s[1:])
    is_within = (after > 0) & (after < len(other_s))
    at_s = own_s[1:][is_within]
    own_gaps_s = np.diff(own_s)[is_within]
    after = after[is_within]
    gaps_s = other_s[after] - other_s[after - 1]
    phases = (at_s - other_s[after - 1]) / gaps_s
    is_running = gaps_s < 3 * own_gaps_s
    return phases[is_running], at_s[is_running], other_s[after - (phases < 0.5)][is_running]


def _coherence(phases: Times) -> float:
    return float(np.cos(2 * np.pi * phases).mean()) if len(phases) else 0
