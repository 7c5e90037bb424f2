"""The intervals that the estimators are built from, and the amount of data that an interval needs."""

import math
from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Sample = NDArray[np.float64]

MAX_ROUNDS = 1000
MAX_GROWTH = 50
POWER_Z = 0.84
"""The standard normal quantile for a statistical power of 80%."""


class Risks(NamedTuple):
    """The probability that the true value lies below the low bound, and that it lies above the high bound."""

    low: float
    high: float


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def widened(self, low: float, high: float) -> "Interval":
        return Interval(self.value, min(self.low, low), max(self.high, high))

    def exp(self) -> "Interval":
        return Interval(*(math.exp(each) if each < 700 else math.inf for each in self))


def figure_of(sample: Sample, percent: float | None) -> float:
    """The percentile or, without one, the mean. It is NaN for an empty sample."""
    if not len(sample):
        return math.nan
    if not percent:
        return float(sample.mean())
    index = math.ceil(round(percent / 100 * len(sample), 6)) - 1
    return float(np.partition(sample, index)[index])


def student(value: float, error: float, freedom: float, risks: Risks) -> Interval:
    if freedom < 1:
        return Interval(value, -math.inf, math.inf)
    return Interval(
        value, value - t_quantile(freedom, risks.low) * error, value + t_quantile(freedom, risks.high) * error
    )


def sectioned(whole: float, parts: Sample, risks: Risks) -> Interval:
    """Confidence interval by sectioning, centred on the statistic of the pooled data.

    The error is the distance of the parts' statistics from the pooled one, so it includes their bias.
    """
    freedom = len(parts) - 1
    return student(whole, math.sqrt(((parts - whole) ** 2).sum() / max(freedom, 1) / len(parts)), freedom, risks)


def proportion(hits: int, count: int, risks: Risks) -> Interval:
    """Exact Clopper-Pearson interval for a proportion. Its width is above 0 even with no hits."""
    from scipy.special import betaincinv

    low = float(betaincinv(hits, count - hits + 1, risks.low)) if hits else 0
    high = float(betaincinv(hits + 1, count - hits, 1 - risks.high)) if hits < count else 1
    return Interval(hits / count, low, high)


def requests_needed(seen: float, allowed: float, risk: float) -> int | None:
    """The requests needed to prove a proportion under `allowed` if it stays at `seen`, or None if impossible."""
    if not seen:
        return math.ceil(math.log(risk) / math.log1p(-allowed))
    for count in np.unique(np.geomspace(10, 1e8, 400).astype(int)).tolist():
        if proportion(math.ceil(seen * count), count, Risks(risk, risk)).high < allowed:
            return int(count)
    return None


def rounds_needed(rounds: int, margin: float, distance: float, risk: float) -> int | None:
    """The rounds needed for a bound now `margin` from its estimate to come within `distance`, with 80% power."""
    if rounds < 2 or not math.isfinite(margin):
        return None
    deviation = margin / t_quantile(rounds - 1, risk) * math.sqrt(rounds)
    counts = range(rounds + 1, max(MAX_ROUNDS, MAX_GROWTH * rounds) + 1)
    first = bisect_left(counts, True, key=lambda n: (t_quantile(n - 1, risk) + POWER_Z) * deviation < distance * n**0.5)
    return counts[first] if first < len(counts) else None


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def t_quantile(freedom: float, risk: float) -> float:
    from scipy.special import stdtrit  # SciPy is slow to import, and a run of one target with no SLO never needs it.

    return float(stdtrit(freedom, 1 - risk))
