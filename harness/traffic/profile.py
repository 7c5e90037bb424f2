"""A profile: Poisson arrivals, with or without spikes, and weighted classes of lengths."""

import math
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from harness.traffic.schedule import MAX_TOKENS, Lengths, Timing

Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]


class Uniform(Struct, frozen=True, forbid_unknown_fields=True):
    min: Tokens
    max: Tokens

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError("min is above max")


class LengthClass(Struct, frozen=True, forbid_unknown_fields=True):
    prompt_tokens: Tokens | Uniform
    output_tokens: Tokens | Uniform
    name: str = ""
    weight: Positive = 1
    model: str | None = None
    """Unset, the target's only model, or the one that --model names."""


class Spikes(Struct, frozen=True, forbid_unknown_fields=True):
    """From `start_s` into each cycle of `every_s`, for `length_s`, the rate is `factor` times the base rate."""

    every_s: Annotated[float, Meta(ge=0.1, le=86_400)]
    length_s: Positive
    factor: Positive
    start_s: Annotated[float, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.start_s + self.length_s > self.every_s:
            raise ValueError("start_s + length_s is above every_s")

    def contain(self, time_s: NDArray[np.float64]) -> NDArray[np.bool_]:
        return (time_s - self.start_s) % self.every_s < self.length_s


class Profile(Struct, frozen=True, forbid_unknown_fields=True):
    lengths: Annotated[list[LengthClass], Meta(min_length=1, max_length=100)]
    description: str = ""
    rate: Positive | None = None
    spikes: Spikes | None = None

    @property
    def classes(self) -> list[tuple[str, str | None]]:
        """Each length class's name and model."""
        return [(each.name or each.model or f"class {n}", each.model) for n, each in enumerate(self.lengths, 1)]

    def due_times_s(self, rate_rps: float, timing: Timing, rng: np.random.Generator) -> NDArray[np.float64]:
        """A Poisson process of rate 1, with time stretched so that whole cycles have a mean of `rate_rps`."""
        knots_s, expected = self._expected_arrivals(rate_rps, timing)
        total = expected[-1]
        unit_times = rng.exponential(size=int(total + 10 * math.sqrt(total) + 50)).cumsum()
        return np.asarray(np.interp(unit_times[unit_times < total], expected, knots_s))

    def draw_lengths(self, count: int, rng: np.random.Generator) -> Lengths:
        # One row of draws for each request, so that a longer schedule starts with the same requests.
        which, prompt, output = rng.random((count, 3)).T
        weights = np.cumsum([each.weight for each in self.lengths])
        classes = np.searchsorted(weights / weights[-1], which, side="right")
        return Lengths(
            _draw_tokens([each.prompt_tokens for each in self.lengths], classes, prompt),
            _draw_tokens([each.output_tokens for each in self.lengths], classes, output),
            classes,
        )

    def _expected_arrivals(self, rate_rps: float, timing: Timing) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The times at which the rate changes, and the number of arrivals expected up to each."""
        first_s, last_s = -timing.warmup_s, timing.duration_s + timing.cooldown_s
        if not (spikes := self.spikes):
            return np.array([first_s, last_s]), np.array([0, rate_rps * timing.longest_s])
        cycles = np.arange(math.floor(first_s / spikes.every_s), math.ceil(last_s / spikes.every_s))
        starts_s = cycles * spikes.every_s + spikes.start_s
        knots_s = np.unique(np.r_[first_s, last_s, starts_s, starts_s + spikes.length_s].clip(first_s, last_s))
        base_rps = rate_rps / (1 + (spikes.factor - 1) * spikes.length_s / spikes.every_s)
        rates_rps = base_rps * np.where(spikes.contain((knots_s[:-1] + knots_s[1:]) / 2), spikes.factor, 1)
        return knots_s, np.r_[0, np.cumsum(rates_rps * np.diff(knots_s))]


def _draw_tokens(
    choices: list[int | Uniform], classes: NDArray[np.int64], draws: NDArray[np.float64]
) -> NDArray[np.int64]:
    bounds = np.array([(each, each) if isinstance(each, int) else (each.min, each.max) for each in choices])
    low, high = bounds[classes].T
    return np.asarray(low + np.floor(draws * (high - low + 1)), dtype=np.int64)
