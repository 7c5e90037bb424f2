"""Confidence intervals.

Requests in a trial share a queue and are not independent, so the variance always comes from whole trials or long
blocks. Intervals that assume independent requests are only ever used to widen those.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from harness.analysis.metric import Sample

MAX_ROUNDS, MAX_GROWTH = 1000, 50
BIAS_Z = 1.96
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


def student(value: float, error: float, freedom: float, risks: Risks) -> Interval:
    if freedom < 1:
        return Interval(value, -math.inf, math.inf)
    return Interval(value, value - _t(freedom, risks.low) * error, value + _t(freedom, risks.high) * error)


def trimmed_mean(values: Sample, risks: Risks) -> Interval:
    """The Tukey-McLaughlin interval for the mean of what is left without the lowest and the highest fifth."""
    ordered, trimmed = np.sort(values), len(values) // 5
    kept = ordered[trimmed : len(values) - trimmed]
    winsorized_squares = len(values) * float(ordered.clip(kept[0], kept[-1]).var())
    return student(
        float(kept.mean()), math.sqrt(winsorized_squares / len(kept) / (len(kept) - 1)), len(kept) - 1, risks
    )


def with_bias(interval: Interval, bias_sd: float) -> Interval:
    """Widen an interval for a normal error that is common to all its samples.

    That error does not change from one analysis to the next, so it takes no sequential correction.
    """
    value, low, high = interval
    margin = BIAS_Z * bias_sd
    return Interval(value, value - math.hypot(value - low, margin), value + math.hypot(high - value, margin))


def sectioned(whole: float, parts: Sample, risks: Risks) -> Interval:
    """Confidence interval by sectioning, centred on the statistic of the pooled data.

    The error is the distance of the parts' statistics from the pooled one, so it includes their bias.
    """
    freedom = len(parts) - 1
    return student(whole, math.sqrt(((parts - whole) ** 2).sum() / max(freedom, 1) / len(parts)), freedom, risks)


def difference(baseline: Sample, candidate: Sample, paired: bool, risks: Risks) -> Interval:
    """Confidence interval for the difference of two means: paired if the samples are, else Welch's."""
    value = float(candidate.mean() - baseline.mean())
    if paired:
        return sectioned(value, candidate - baseline, risks)
    if min(len(baseline), len(candidate)) < 2:
        return student(value, 0, 0, risks)
    variances = np.array([side.var(ddof=1) / len(side) for side in (baseline, candidate)]) + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / [len(baseline) - 1, len(candidate) - 1]).sum()
    return student(value, math.sqrt(variances.sum()), max(1, freedom), risks)


def proportion(hits: int, count: int, risks: Risks) -> Interval:
    """Exact Clopper-Pearson interval for a proportion. Its width is above 0 even with no hits."""
    from scipy.special import betaincinv

    low = float(betaincinv(hits, count - hits + 1, risks.low)) if hits else 0
    high = float(betaincinv(hits + 1, count - hits, 1 - risks.high)) if hits < count else 1
    return Interval(hits / count, low, high)


def share(parts: Sequence[Sample], risks: Risks) -> Interval:
    """Confidence interval for a proportion, from samples of 0s and 1s. It also covers the variance between samples."""
    pooled = proportion(round(sum(part.sum() for part in parts)), sum(map(len, parts)), risks)
    spread = sectioned(pooled.value, np.array([part.mean() for part in parts]), risks)
    return pooled.widened(max(0, spread.low), min(1, spread.high))


def order_bounds(sample: Sample, percent: float, risks: Risks) -> tuple[float, float]:
    """Confidence bounds for a percentile, from order statistics.

    The high bound follows MLPerf's rule, and is infinite if there are too few samples.
    """
    from scipy.special import bdtr

    count, fraction = len(sample), percent / 100
    reach = 10 + 10 * math.sqrt(count * fraction * (1 - fraction))
    below = np.arange(max(0, int(count * fraction - reach)), min(count, int(count * fraction + reach)))
    # This is the probability that the value at each index is above the true percentile.
    at_most = bdtr(below, count, fraction)
    lows, highs, ordered = below[at_most <= risks.low], below[at_most >= 1 - risks.high], np.sort(sample)
    return float(ordered[lows[-1]]) if len(lows) else 0, float(ordered[highs[0]]) if len(highs) else math.inf


def queue_error(parts: Sequence[Sample], percent: float, memories: float) -> float:
    """The standard error of a percentile, assuming an exponential tail and the observed autocorrelation.

    Short trials near capacity can all miss the long busy periods that make the tail, and then agree with each other.
    The queue's autocorrelation time still shows in the middle of the distribution. A trial that is not many times that
    long underestimates even this, so the error is raised in proportion to `memories`.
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
    return float(error * (1 + memories * memory / longest))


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
    deviation = margin / _t(rounds - 1, risk) * math.sqrt(rounds)
    counts = range(rounds + 1, max(MAX_ROUNDS, MAX_GROWTH * rounds) + 1)
    first = bisect_left(counts, True, key=lambda n: (_t(n - 1, risk) + POWER_Z) * deviation < distance * n**0.5)
    return counts[first] if first < len(counts) else None


def finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _t(freedom: float, risk: float) -> float:
    from scipy.special import stdtrit  # SciPy is slow to import, and a run of one target with no SLO never needs it.

    return float(stdtrit(freedom, 1 - risk))
