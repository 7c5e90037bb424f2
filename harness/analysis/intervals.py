"""Confidence bounds. Requests in a trial share a queue, so the spread always comes from whole trials or long blocks.

Bounds that assume independent requests are only ever used to widen those.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.analysis.metric import Sample

MOST_ROUNDS = 1000
MEMORIES = 10
POWER_Z = 0.84
"""The normal quantile of 80%."""


class Risks(NamedTuple):
    """The chance that the truth lies below the low bound, and above the high one."""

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


def student(value: float, error: float, freedom: float, risks: Risks) -> Interval:
    if freedom < 1:
        return Interval(value, -math.inf, math.inf)
    return Interval(value, value - _t(freedom, risks.low) * error, value + _t(freedom, risks.high) * error)


def sectioned(whole: float, parts: Sample, risks: Risks) -> Interval:
    """Around a figure of the pooled data, by how far those of its parts lie from it: so their bias counts too."""
    freedom = len(parts) - 1
    return student(whole, math.sqrt(((parts - whole) ** 2).sum() / max(freedom, 1) / len(parts)), freedom, risks)


def difference(baseline: Sample, candidate: Sample, paired: bool, risks: Risks) -> Interval:
    """Of their means: Student's paired interval, or else Welch's."""
    value = float(candidate.mean() - baseline.mean())
    if paired:
        return sectioned(value, candidate - baseline, risks)
    if min(len(baseline), len(candidate)) < 2:
        return student(value, 0, 0, risks)
    variances = np.array([side.var(ddof=1) / len(side) for side in (baseline, candidate)]) + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / [len(baseline) - 1, len(candidate) - 1]).sum()
    return student(value, math.sqrt(variances.sum()), max(1, freedom), risks)


def proportion(hits: int, count: int, risks: Risks) -> Interval:
    """Clopper and Pearson's exact bounds, so that no hits do not give a width of 0."""
    from scipy.special import betaincinv

    low = float(betaincinv(hits, count - hits + 1, risks.low)) if hits else 0
    high = float(betaincinv(hits + 1, count - hits, 1 - risks.high)) if hits < count else 1
    return Interval(hits / count, low, high)


def share(parts: Sequence[Sample], risks: Risks) -> Interval:
    """Of the ones among zeros."""
    pooled = proportion(round(sum(part.sum() for part in parts)), sum(map(len, parts)), risks)
    spread = sectioned(pooled.value, np.array([part.mean() for part in parts]), risks)
    return pooled.widened(max(0, spread.low), min(1, spread.high))


def order_bounds(sample: Sample, percent: float, risks: Risks) -> tuple[float, float]:
    """The values between which a percentile lies. The high one is MLPerf's rule; with too few it is infinite."""
    from scipy.special import bdtr

    count, fraction = len(sample), percent / 100
    reach = 10 + 10 * math.sqrt(count * fraction * (1 - fraction))
    below = np.arange(max(0, int(count * fraction - reach)), min(count, int(count * fraction + reach)))
    at_most = bdtr(below, count, fraction)  # the chance that the value at this index is above the percentile
    lows, highs, ordered = below[at_most <= risks.low], below[at_most >= 1 - risks.high], np.sort(sample)
    return float(ordered[lows[-1]]) if len(lows) else 0, float(ordered[highs[0]]) if len(highs) else math.inf


def queue_error(parts: Sequence[Sample], percent: float) -> float:
    """The standard error of a percentile, if the tail is exponential and neighbours are as alike as they seem.

    Short trials near capacity can all miss the long busy spells that make the tail, and then agree with each other.
    How long the queue remembers still shows in the middle of the distribution. A trial that is not many times that
    long understates even this, so the error is raised by a factor that benchmarks/verdicts.py checks.
    """
    longest = max(map(len, parts))
    spectra = [
        np.abs(np.fft.rfft((part > np.median(part)) - (part > np.median(part)).mean(), 2 * longest)) ** 2
        for part in parts
    ]
    covariances = np.fft.irfft(np.sum(spectra, axis=0))[:longest]
    pooled = np.concatenate(parts)
    excess = pooled[np.isfinite(pooled) & (pooled > np.median(pooled))] - np.median(pooled)
    if covariances[0] <= 0 or not len(excess):
        return 0
    memory = 2 * covariances[: np.argmax(np.r_[covariances, 0] <= 0)].sum() / covariances[0] - 1
    error = excess.mean() * math.sqrt(memory * percent / (100 - percent) / len(pooled))
    return float(error * (1 + MEMORIES * memory / longest))


def requests_needed(seen: float, allowed: float, risk: float) -> int | None:
    """To show that a share is under `allowed`, if it stays at `seen`. None if it never could."""
    if not seen:
        return math.ceil(math.log(risk) / math.log1p(-allowed))
    for count in np.unique(np.geomspace(10, 1e8, 400).astype(int)).tolist():
        if proportion(math.ceil(seen * count), count, Risks(risk, risk)).high < allowed:
            return int(count)
    return None


def rounds_needed(rounds: int, margin: float, distance: float, risk: float) -> int | None:
    """For a bound that is `margin` from its value to come within `distance`, four times in five."""
    if rounds < 2 or not math.isfinite(margin):
        return None
    deviation = margin / _t(rounds - 1, risk) * math.sqrt(rounds)
    enough = (
        n for n in range(rounds + 1, MOST_ROUNDS + 1) if (_t(n - 1, risk) + POWER_Z) * deviation < distance * n**0.5
    )
    return next(enough, None)


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _t(freedom: float, risk: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a single target with no SLO never needs it

    return float(stdtrit(freedom, 1 - risk))
