"""Cutting a schedule into slices, which the targets of a round take turns to play."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from harness.traffic.timing import Timing
from harness.traffic.workload import Workload

ItemT = TypeVar("ItemT")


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


class Slice(NamedTuple):
    schedule: NDArray[np.void]
    """Its due times count from the start of the slice's window."""
    timing: Timing
    start_s: float


def slices_of(schedule: NDArray[np.void], workload: Workload, slicing: Slicing) -> Iterator[Slice]:
    """A closed loop has no due times, so each of its slices gets another stretch of the schedule's lengths."""
    inputs, count = workload.inputs_per_request, len(slicing.edges_s) - 1
    for number, (start_s, end_s) in enumerate(pairwise(slicing.edges_s)):
        timing = Timing(slicing.warmup_s, end_s - start_s, slicing.cooldown_s)
        if workload.concurrency:
            rows = np.roll(schedule, -inputs * (number * len(schedule) // inputs // count))
        else:
            first, end = np.searchsorted(schedule["due_s"], [start_s - timing.warmup_s, end_s + timing.cooldown_s])
            rows = schedule[first:end].copy()
            rows["due_s"] -= start_s
        yield Slice(rows, timing, start_s)


def turn_orders(items: Sequence[ItemT], seed: int, round_number: int) -> Iterator[list[ItemT]]:
    """A random order for each slice in turn, so that no target always follows another."""
    order = random.Random(f"{seed}-{round_number}")
    while True:
        yield order.sample(items, len(items))
