"""Finds the batches behind replies that are not streamed: those of one batch arrive together.

One device finishes its batches at least a batch time apart. Replies that are independent of one another, or that come
from several replicas, also end at the distances in between. That is the test of the assumption.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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
    usual_size,
)

TOGETHER = 0.25
"""The longest gap within a batch, as a fraction of a short batch's time."""
APART = 0.6
"""The shortest gap between two batches, as the same fraction."""
MAX_OF_CHANCE = 0.3
MIN_BY_CHANCE = 5
MIN_Z = 4
MAX_OVERTAKEN = 0.15


def find_steps(rounds: Sequence[Digest], devices: Sequence[Device]) -> list[Steps]:
    trials = list(map(_Replies, devices))
    latencies_s = np.concatenate([each.ended_s - each.sent_s for each in trials])
    shortest_s = float(np.quantile(latencies_s, min(0.01, 1 / len(latencies_s)), method="higher"))
    if shortest_s < MIN_STEP_S:
        raise NotInSteps(TOO_SHORT)
    batch_s = _short_batch_s(trials, shortest_s)
    counts = _Counts(*np.sum([each.counts(batch_s) for each in trials], axis=0))
    if counts.close > MAX_OF_CHANCE * counts.close_by_chance + 1 or counts.impossible > 0.1 * len(latencies_s):
        raise NotInSteps(
            "its replies do not end in separate batches, as with several replicas, continuous batching or no batching"
        )
    # A continuous batcher's replies end on its steps too, but short ones overtake long ones.
    often_overtake = counts.overtaken > MAX_OVERTAKEN * len(latencies_s)
    if often_overtake and any(trial.succeeded.tokens.nunique() > 1 for trial in rounds):
        raise NotInSteps("its replies overtake one another, as with continuous batching: stream them to see its steps")
    if counts.together - counts.sent_together <= MIN_Z * math.sqrt(counts.sent_together + 1):
        if counts.close_by_chance < MIN_BY_CHANCE:
            raise NotInSteps(TOO_FEW)
        if np.quantile(latencies_s, 0.95) < (1 + TOGETHER) * shortest_s:
            raise NotInSteps(LOCKSTEP)
    return [each.steps(batch_s) for each in trials]


def _short_batch_s(trials: Sequence["_Replies"], shortest_s: float) -> float:
    """The shortest latency is a batch's time, unless every request queued. The pauses between replies then show it."""
    gaps_s = np.concatenate([np.diff(each.ended_s) for each in trials])
    pause_s = float(np.quantile(gaps_s, 1 / 3, weights=gaps_s, method="inverted_cdf")) if gaps_s.any() else 0
    return min(shortest_s, pause_s) if pause_s >= MIN_STEP_S else shortest_s


class _Counts(NamedTuple):
    """The evidence for and against batches."""

    close: float
    """The gaps between bursts that are too short for a batch."""
    close_by_chance: float
    impossible: float
    """The requests that were sent too late to have been in their burst's batch."""
    together: float
    """The replies that ended with the one before."""
    sent_together: float
    overtaken: float
    """The replies that ended in a later burst than some request that was sent after them."""


class _Replies:
    """One device's successes, in the order in which they ended."""

    def __init__(self, device: Device) -> None:
        records = device.records[device.records.error.isna()]
        ended_s = records.first_output_s.fillna(records.last_output_s).sort_values(kind="stable")
        self.rows: Indexes = ended_s.index.to_numpy()
        self.sent_s: Times = records.sent_s[ended_s.index].to_numpy()
        self.ended_s: Times = ended_s.to_numpy()

    def counts(self, batch_s: float) -> _Counts:
        is_opener = np.diff(self.ended_s, prepend=-np.inf) > TOGETHER * batch_s
        bursts_s = self.ended_s[is_opener]
        burst_ended_s = self.ended_s[is_opener][is_opener.cumsum() - 1]
        gaps_s = np.diff(bursts_s)
        # Had the bursts come at random, their gaps would be exponential beyond the shortest that can be seen.
        scale_s = float(np.median(gaps_s) - TOGETHER * batch_s) / math.log(2) if len(gaps_s) else math.inf
        latest_sent_before_s = np.r_[-np.inf, np.maximum.accumulate(self.sent_s)][np.flatnonzero(is_opener)]
        return _Counts(
            close=(gaps_s < APART * batch_s).sum(),
            close_by_chance=-len(gaps_s) * math.expm1(-(APART - TOGETHER) * batch_s / scale_s),
            impossible=(self.sent_s > burst_ended_s - APART * batch_s).sum(),
            together=(~is_opener).sum(),
            sent_together=(np.diff(np.sort(self.sent_s)) <= TOGETHER * batch_s).sum(),
            overtaken=(self.sent_s < latest_sent_before_s[is_opener.cumsum() - 1] - TOGETHER * batch_s).sum(),
        )

    def steps(self, batch_s: float) -> Steps:
        """A burst that a hiccup cut in two counts as one batch. A reply sent too late for a batch opens the next."""
        openers = [0]
        ended_s = self.ended_s.tolist()
        sent_s = self.sent_s.tolist()
        for position in range(1, len(ended_s)):
            opened_s = ended_s[openers[-1]]
            is_apart = ended_s[position] - ended_s[position - 1] > TOGETHER * batch_s
            if (is_apart and ended_s[position] - opened_s >= APART * batch_s) or sent_s[position] > opened_s:
                openers.append(position)
        starts, ends_s = self._within_cap(np.array(openers), batch_s)
        by_row = np.argsort(self.rows)
        return Steps(ends_s, self.rows[by_row], np.searchsorted(starts, by_row, "right") - 1)

    def _within_cap(self, openers: Indexes, batch_s: float) -> tuple[Indexes, Times]:
        """Cut the bursts that are larger than the server's limit: a stalled front end sends several batches at once."""
        ends_s = self.ended_s[openers]
        sizes = np.diff(openers, append=len(self.rows))
        sent_in_time = np.searchsorted(np.sort(self.sent_s), np.append(-np.inf, ends_s[:-1]) - batch_s)
        cap = usual_size(sizes[sent_in_time > openers + sizes])
        if not cap:
            return openers, ends_s
        counts = np.maximum(1, np.round(sizes / cap)).astype(int)
        burst = np.repeat(np.arange(len(openers)), counts)
        later = counts.cumsum()[burst] - 1 - np.arange(len(burst))
        spacing_s = np.minimum(batch_s, np.diff(ends_s, prepend=-np.inf) / counts)
        return openers[burst] + cap * (counts[burst] - 1 - later), ends_s[burst] - later * spacing_s[burst]
