"""Links streams that shared their steps: those of one replica get their tokens at the same instants."""

from dataclasses import dataclass, field

import numpy as np

from harness.stats.intervals import Sample

MIN_STEP_S = 0.004
SAME_INSTANT = 0.12
"""As a fraction of a step. Twice this share of two replicas' tokens fall together by chance."""
TOKENS_TO_PART = 4
"""One replica's streams never fall out of step, so a few tokens are enough to part two."""
TOKENS_TO_LINK = 20
ENOUGH_TO_LINK = 60
"""Two replicas may keep in step for a while by chance, so a link takes half of a stream's tokens, within these two."""
TOGETHER, APART, CLEARLY_CLOSER = 0.8, 0.55, 0.15
"""These three are shares of two streams' tokens that came at the same instants."""
MIN_JOINED_FRACTION = 0.6
MAX_ECHOED_FRACTION = 0.5


@dataclass(eq=False)
class Chain:
    """Streams that overlapped one another on one replica. It ends when that replica falls idle."""

    start_s: float
    """The time by which it could have been linked to an earlier chain."""
    latest_s: Sample
    """The token times of the member that ends last."""
    has_broken: bool
    """Whether that member failed."""
    rows: list[int]
    apart_from: list["Chain"] = field(default_factory=list)
    """The earlier chains that were seen to be on other replicas."""

    @property
    def end_s(self) -> float:
        return float(self.latest_s[-1])

    def add(self, row: int, times_s: Sample, has_failed: bool) -> None:
        self.rows.append(row)
        if times_s[-1] > self.end_s:
            self.latest_s = times_s
            self.has_broken = has_failed


class Chains:
    """It is given streams of more than `TOKENS_TO_LINK` tokens, in the order of their first tokens."""

    def __init__(self) -> None:
        self.all: list[Chain] = []
        self.running: list[Chain] = []
        self._streams = self._joined = self._echoed = 0

    @property
    def are_telling(self) -> bool:
        """Streams with timers of their own, or behind a proxy that buffers them, hardly ever join a chain.

        A chain that echoes another after a steady delay is the same replica, seen by another way or another clock.
        """
        has_echoes = self._echoed > MAX_ECHOED_FRACTION * self._joined
        return self._joined >= MIN_JOINED_FRACTION * self._streams and not has_echoes

    def add(self, row: int, times_s: Sample, has_failed: bool) -> None:
        self._streams += 1
        self.running = [each for each in self.running if each.end_s > times_s[0]]
        step_s = float(np.median(np.diff(times_s)))
        if step_s < MIN_STEP_S:
            return
        overlapping = [each for each in self.running if each.end_s > times_s[TOKENS_TO_PART]]
        shares = {each: _share_together(times_s, each.latest_s, step_s) for each in overlapping}
        start_s = float(times_s[np.clip(len(times_s) // 2, TOKENS_TO_LINK, ENOUGH_TO_LINK)])
        likely = [each for each in overlapping if each.end_s > start_s and shares[each] >= APART]
        if not likely:
            chain = Chain(start_s, times_s, has_failed, [row], [each for each in shares if shares[each] < APART])
            self.all.append(chain)
            self.running.append(chain)
            return
        closest, *others = sorted(likely, key=shares.__getitem__, reverse=True)
        if shares[closest] < TOGETHER or any(shares[each] > shares[closest] - CLEARLY_CLOSER for each in others):
            return
        self._joined += 1
        self._echoed += any(_echoes(times_s, each.latest_s, step_s) for each in overlapping if each is not closest)
        closest.add(row, times_s, has_failed)


def _share_together(own_s: Sample, other_s: Sample, step_s: float) -> float:
    """The share of two streams' tokens that came at the same instants, while both ran."""
    near_s = SAME_INSTANT * step_s
    from_s = own_s[0] - near_s
    until_s = min(own_s[-1], other_s[-1]) + near_s
    own_s = own_s[own_s <= until_s]
    others = np.searchsorted(other_s, until_s) - np.searchsorted(other_s, from_s)
    is_together = np.searchsorted(other_s, own_s + near_s) > np.searchsorted(other_s, own_s - near_s)
    return float(is_together.sum() / max(len(own_s), others))


def _echoes(own_s: Sample, other_s: Sample, step_s: float) -> bool:
    """It takes most of a stream to tell, since two replicas at one speed drift apart only slowly."""
    shared_s = own_s[own_s <= other_s[-1]]
    if 2 * len(shared_s) <= len(own_s):
        return False
    nearest = np.searchsorted((other_s[1:] + other_s[:-1]) / 2, shared_s)
    delay_s = np.median(shared_s - other_s[nearest])
    return _share_together(own_s - delay_s, other_s, step_s) >= 1 - CLEARLY_CLOSER
