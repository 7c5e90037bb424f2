"""The pieces of work that targets take turns to play: slices of a schedule, or bursts."""

import math
import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.traffic.schedule import Lengths, as_schedule
from harness.traffic.timing import Burst, Timing
from harness.traffic.workload import Workload

ItemT = TypeVar("ItemT")
BURST_TIMING = Timing(0, 0.001, 0)


class Slice(NamedTuple):
    schedule: NDArray[np.void]
    """Its due times count from the start of the slice's window."""
    timing: Timing
    start_s: float | None = None
    """Its place in the whole schedule. Pieces that have none are laid end to end."""
    burst: Burst | None = None


class Slicing(NamedTuple):
    edges_s: Sequence[float]
    """Where the slices' windows start, and where the last one ends."""
    warmup_s: float
    """The traffic before its window that each slice replays, unmeasured, to rebuild the queue."""
    cooldown_s: float
    """The longest that the traffic after a window continues while measured requests are still in flight."""
    drain_s: float = 0
    """About how long the last replies of a slice take."""

    @property
    def expected_s(self) -> float:
        """The time under load of all of one target's slices."""
        return self.edges_s[-1] + (len(self.edges_s) - 1) * (self.warmup_s + self.drain_s)

    def pieces(self, workload: Workload, seed: int, round_number: int) -> Iterator[Slice | None]:
        """A closed loop has no due times, so each of its slices gets another stretch of the schedule's lengths."""
        schedule = workload.schedule(seed, round_number)
        inputs = workload.inputs_per_request
        for number, (start_s, end_s) in enumerate(pairwise(self.edges_s)):
            timing = Timing(self.warmup_s, end_s - start_s, self.cooldown_s)
            if workload.concurrency:
                first = number * len(schedule) // inputs // (len(self.edges_s) - 1)
                yield Slice(np.roll(schedule, -inputs * first), timing)
            else:
                first, end = np.searchsorted(schedule["due_s"], [start_s - self.warmup_s, end_s + self.cooldown_s])
                rows = schedule[first:end].copy()
                rows["due_s"] -= start_s
                yield Slice(rows, timing, start_s)


class Bursts(NamedTuple):
    bursts: Sequence[Burst]
    length_class: int
    """The class of the workload whose model and API they go to."""
    largest: float = math.inf
    """The target sits out any burst of more requests."""
    limit_s: float = math.inf
    """The turns end early once they have taken this long over all targets, since one may be far slower than planned."""

    def pieces(self, workload: Workload, seed: int, round_number: int) -> Iterator[Slice | None]:
        for burst in self.bursts:
            rows = burst.requests * workload.inputs_per_request
            columns = (burst.prompt_tokens, burst.output_tokens, self.length_class, 0)
            schedule = as_schedule(np.zeros(rows), Lengths(*(np.full(rows, each) for each in columns)))
            yield Slice(schedule, BURST_TIMING, burst=burst) if burst.requests <= self.largest else None


def turn_orders(items: Sequence[ItemT], seed: int, round_number: int) -> Iterator[list[ItemT]]:
    """A random order for each slice in turn, so that no target always follows another."""
    order = random.Random(f"{seed}-{round_number}")
    while True:
        yield order.sample(items, len(items))
