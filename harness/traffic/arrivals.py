"""When requests are due.

Gaps are drawn for a rate of 1, which makes each arrival a point on a scale of *expected arrivals*. The profile's rate
over time then maps that scale to seconds. So every kind of gap works with every shape of rate.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from harness.traffic.timing import Positive, Spikes, Stage, Timing

Gaps = Literal["poisson", "even", "gamma"]
BURSTINESS = (0.01, 100)
RAMP_STEPS = 256


@dataclass(frozen=True)
class _Cycle:
    """A repeating rate, given as times within one cycle and the expected number of arrivals up to each."""

    knots_s: NDArray[np.float64]
    expected: NDArray[np.float64]

    def expected_by(self, time_s: float) -> float:
        cycles, within_s = divmod(time_s, self.knots_s[-1])
        return float(cycles * self.expected[-1] + np.interp(within_s, self.knots_s, self.expected))

    def times_s(self, expected: NDArray[np.float64]) -> NDArray[np.float64]:
        cycles, within = np.divmod(expected, self.expected[-1])
        return np.asarray(cycles * self.knots_s[-1] + np.interp(within, self.expected, self.knots_s))


class Arrivals(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    rate: Positive | None = None
    arrivals: Gaps | None = None
    burstiness: Annotated[float, Meta(ge=BURSTINESS[0], le=BURSTINESS[1])] | None = None
    """The shape of gamma gaps: 1 is Poisson, and less is burstier."""
    spikes: Spikes | None = None
    stages: Annotated[list[Stage], Meta(max_length=1000)] = []

    def __post_init__(self) -> None:
        if self.arrivals and (self.arrivals == "gamma") != bool(self.burstiness):
            raise ValueError("gamma arrivals need a burstiness, and the others take none")
        if self.stages and (self.spikes or self.rate):
            raise ValueError("stages set the rate themselves: leave out rate and spikes")
        if self.stages and not self.own_rps:
            raise ValueError("every stage has a rate of 0")

    @property
    def cycle_s(self) -> float | None:
        return self.spikes.every_s if self.spikes else sum(stage.length_s for stage in self.stages) or None

    @property
    def own_rps(self) -> float | None:
        return self._stated_requests() / self.cycle_s if self.stages and self.cycle_s else self.rate

    def time_for_s(self, requests: int, rate_rps: float) -> float:
        """The shortest window in which that many requests are expected."""
        return round(float(self._cycle(rate_rps).times_s(np.array(requests * (1 - 1e-14)))), 9)

    def expected_requests(self, rate_rps: float, timing: Timing) -> float:
        first, _, last = self._edges(self._cycle(rate_rps), timing)
        return last - first

    def due_times_s(
        self, rate_rps: float, timing: Timing, rng: np.random.Generator, requests: int | None = None
    ) -> NDArray[np.float64]:
        """Draw the due times.

        With `requests`, a window of `time_for_s` holds exactly that many, and a shorter window holds the first of them.
        """
        cycle = self._cycle(rate_rps)
        first, end, last = self._edges(cycle, timing)
        around_rng, counted_rng = rng.spawn(2)
        points = self._points(first, last, around_rng)
        if requests:
            points = np.r_[points[points < 0], self._exactly(requests, counted_rng), points[points >= requests]]
            points = points[points < last]
        due_s = cycle.times_s(points)
        if self.stages:
            before = points < 0
            after = points >= end
            due_s[before] = np.interp(points[before], [first, 0], [-timing.warmup_s, 0])
            due_s[after] = timing.duration_s + np.interp(points[after], [end, last], [0, timing.cooldown_s])
        return due_s

    def _stated_requests(self) -> float:
        return sum(
            each.length_s * (each.rate + (each.rate if each.to_rate is None else each.to_rate)) / 2
            for each in self.stages
        )

    def _edges(self, cycle: _Cycle, timing: Timing) -> tuple[float, float, float]:
        """The arrivals expected by the start of warm-up, the end of the window and the end of cool-down."""
        end = cycle.expected_by(timing.duration_s)
        if not self.stages:
            return cycle.expected_by(-timing.warmup_s), end, cycle.expected_by(timing.duration_s + timing.cooldown_s)
        # Outside the window, stages hold their first and last rate. Repeating them would warm up at a ramp's top.
        opening_rps = self.stages[0].rate * float(cycle.expected[-1]) / self._stated_requests()
        closing_rps = (end - cycle.expected_by(timing.duration_s - 1e-4)) / 1e-4
        return -opening_rps * timing.warmup_s, end, end + closing_rps * timing.cooldown_s

    def _points(self, first: float, last: float, rng: np.random.Generator) -> NDArray[np.float64]:
        if self.arrivals == "even":
            return np.asarray(np.arange(math.ceil(first - 0.5), math.ceil(last - 0.5)) + 0.5, dtype=np.float64)
        shape = self.burstiness or 1
        # The start falls at random inside a length-biased gap. Starting on an arrival would add a burst.
        points = np.array([first + rng.random() * rng.gamma(shape + 1, 1 / shape)])
        while points[-1] < last:
            points = np.r_[points, points[-1] + rng.gamma(shape, 1 / shape, int(last - points[-1]) + 100).cumsum()]
        return points[points < last]

    def _exactly(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Place exactly `count` arrivals, by scaling random gaps to fill a circle and cutting it at a random point.

        For exponential gaps, this is a Poisson process conditioned on its count.
        """
        if self.arrivals == "even":
            return np.linspace(0.5, count - 0.5, count)
        ends = (rng.gamma(self.burstiness or 1, size=count) + 1e-300).cumsum()
        return np.asarray(np.sort((ends / ends[-1] + rng.random()) % 1) * count)

    def _cycle(self, rate_rps: float) -> _Cycle:
        knots_s, rates = self._shape()
        area = np.r_[0, np.cumsum(rates * np.diff(knots_s))]
        return _Cycle(knots_s, area / area[-1] * rate_rps * knots_s[-1])

    def _shape(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The times within a cycle at which the rate changes, and the rates between them, in any unit."""
        spikes = self.spikes
        if spikes:
            knots_s = np.array([0, spikes.start_s, spikes.start_s + spikes.length_s, spikes.every_s], dtype=float)
            return knots_s, np.array([1.0, spikes.factor, 1])
        stages = self.stages or [Stage(1, 1)]
        middles = (np.arange(RAMP_STEPS) + 0.5) / RAMP_STEPS
        rates = [
            np.array([stage.rate]) if stage.to_rate is None else stage.rate + (stage.to_rate - stage.rate) * middles
            for stage in stages
        ]
        steps_s = [np.full(len(each), stage.length_s / len(each)) for stage, each in zip(stages, rates, strict=True)]
        return np.r_[0, np.concatenate(steps_s).cumsum()], np.concatenate(rates)
