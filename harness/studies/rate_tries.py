"""What a capacity search has tried so far."""

import math
from dataclasses import dataclass
from functools import cached_property

from harness.store.summary import GENERATOR
from harness.studies.rate_point import Point


@dataclass(frozen=True)
class Tries:
    in_order: list[Point]
    """The point as it stood after each trial."""

    @property
    def last(self) -> Point:
        return self.in_order[-1]

    @cached_property
    def points(self) -> list[Point]:
        """The latest of each step, by rate."""
        return sorted({each.step: each for each in self.in_order}.values(), key=lambda point: point.step.rate_rps)

    @property
    def searched(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "search"]

    @property
    def confirmations(self) -> list[Point]:
        return [point for point in self.points if point.step.role == "measured"]

    @property
    def confirmed(self) -> Point | None:
        return next((point for point in reversed(self.confirmations) if point.verdict == "pass"), None)

    @property
    def met(self) -> Point | None:
        """The highest step of the search that met the SLO."""
        return next((point for point in reversed(self.searched) if not point.missed), None)

    @property
    def missed(self) -> Point | None:
        """The next step above that."""
        met_rps = self.met.step.rate_rps if self.met else 0
        return next((point for point in self.searched if point.step.rate_rps > met_rps), None)

    @property
    def found_rps(self) -> float:
        """The highest rate met, capped at the throughput under saturation, as a short trial hides slight overload."""
        assert self.met
        valid = [point for point in self.searched if point.missed != GENERATOR]
        if not any(point.is_saturated for point in valid):
            return self.met.step.rate_rps
        return min(self.met.step.rate_rps, max(point.served_rps for point in valid) or math.inf)

    @property
    def reported(self) -> Point:
        """The highest confirmed rate, else the lowest unconfirmed, else the highest met, else the lowest tried."""
        return self.confirmed or next(iter(self.confirmations), None) or self.met or self.points[0]
