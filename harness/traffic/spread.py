"""Distributions of counts and times, as a profile or a flag gives them. Imports no numpy."""

import math
import random
import re
from statistics import NormalDist
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from harness.traffic.rows import MAX_TOKENS

MAX_TURNS = 1000
Tokens = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=3600)]


class Spread(Struct, frozen=True, forbid_unknown_fields=True):
    """A distribution of counts: uniform from `min` to `max` or, given a median and a sigma, log-normal within them."""

    min: Tokens | None = None
    max: Tokens | None = None
    median: Tokens | None = None
    sigma: Annotated[float, Meta(gt=0, le=10)] | None = None

    def __post_init__(self) -> None:
        if not ((self.median and self.sigma) if self.median or self.sigma else (self.min and self.max)):
            raise ValueError("give min and max for uniform lengths, or median and sigma for log-normal ones")
        if (self.min or 1) > (self.max or MAX_TOKENS):
            raise ValueError("min is above max")
        if self.median and not (self.min or 1) <= self.median <= (self.max or MAX_TOKENS):
            raise ValueError("median is outside min and max")


class TimeSpread(Struct, frozen=True, forbid_unknown_fields=True):
    """The same for a time in seconds."""

    min: Seconds = 0
    max: Seconds | None = None
    median: Seconds | None = None
    sigma: Annotated[float, Meta(gt=0, le=10)] | None = None

    def __post_init__(self) -> None:
        if not ((self.median and self.sigma) if self.median or self.sigma else self.max is not None):
            raise ValueError("give min and max for uniform times, or median and sigma for log-normal ones")
        if self.max is not None and self.min > self.max:
            raise ValueError("min is above max")


def draw_s(time_s: float | TimeSpread, rng: random.Random) -> float:
    if not isinstance(time_s, TimeSpread):
        return time_s
    if not (time_s.median and time_s.sigma):
        return rng.uniform(time_s.min, time_s.max or 0)
    drawn_s = time_s.median * math.exp(time_s.sigma * NormalDist().inv_cdf(rng.uniform(1e-9, 1 - 1e-9)))
    return min(max(drawn_s, time_s.min), time_s.max or 3600)


def mean_of(value: float | Spread | TimeSpread) -> float:
    """The mean, which for a log-normal distribution ignores all limits but the upper one."""
    if not isinstance(value, Spread | TimeSpread):
        return value
    if value.median and value.sigma:
        return min(value.median * math.exp(value.sigma**2 / 2), value.max or math.inf)
    return ((value.min or 0) + (value.max or 0)) / 2


def fields_in(text: str) -> dict[str, str] | None:
    """The fields of a spread that is written `LOW-HIGH` or `MEDIAN~SIGMA`, or None for any other text."""
    found = re.fullmatch(r"\s*([\w.]+?)\s*(?:-|\.\.|:)\s*([\w.]+)\s*", text)
    if found:
        return {"min": found[1], "max": found[2]}
    found = re.fullmatch(r"\s*([\w.]+)\s*~\s*([0-9.]+)\s*", text)
    return {"median": found[1], "sigma": found[2]} if found else None


def counts_in(given: int | str) -> int | Spread:
    """Read a flag's count or spread of counts. Raises `msgspec.ValidationError`."""
    counts: int | Spread = msgspec.convert(fields_in(str(given)) or given, Tokens | Spread, strict=False)
    return counts
