"""The estimator for a limit: the interval of one target's figure, from the blocks of its unbroken load.

Requests share a queue and are not independent, so the variance comes from whole trials or long blocks. Intervals that
assume independent requests are only ever used to widen that.
"""

import math
from collections.abc import Sequence

import numpy as np

from harness.stats.intervals import Interval, Risks, Sample, figure_of, proportion, sectioned, student

REQUESTS_FOR_A_MEAN = 50
SHORT_TRIAL_FACTOR = 40
OFTEN_IDLE = 0.4
"""A server that this fraction of the requests find idle is far from its capacity. Short trials of simulated queues at
80% load or more seldom reach it."""


def time_interval(
    parts: Sequence[Sample], percent: float | None, risks: Risks, shares_a_queue: bool, idle_fraction: float = 0
) -> Interval:
    """`shares_a_queue` says that the parts are requests at a steady rate, in the order of their arrival.

    `idle_fraction` of them found nothing else in flight.
    """
    pooled = np.concatenate(parts)
    whole = figure_of(pooled, percent)
    each = np.array([figure_of(part, percent) for part in parts])
    if np.isinf(each).any():
        return Interval(whole, -math.inf, math.inf)
    interval = sectioned(math.log(whole), np.log(each), risks).exp()._replace(value=whole)
    if not percent:
        return interval if len(pooled) >= REQUESTS_FOR_A_MEAN else interval._replace(high=math.inf)
    if percent >= 50 and shares_a_queue:
        error = queue_error(parts, percent)
        if idle_fraction > OFTEN_IDLE:
            reach = student(whole, error, math.inf, risks)
        else:  # Near capacity, the busy periods that were missed can be many times as long as those that were seen.
            reach = student(math.log(whole), error / whole, math.inf, risks).exp()
        interval = interval.widened(whole, reach.high)
    return interval.widened(*order_bounds(pooled, percent, risks))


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

    count = len(sample)
    fraction = percent / 100
    reach = 10 + 10 * math.sqrt(count * fraction * (1 - fraction))
    below = np.arange(max(0, int(count * fraction - reach)), min(count, int(count * fraction + reach)))
    # This is the probability that the value at each index is above the true percentile.
    at_most = bdtr(below, count, fraction)
    lows = below[at_most <= risks.low]
    highs = below[at_most >= 1 - risks.high]
    ordered = np.sort(sample)
    low = float(ordered[lows[-1]]) if len(lows) else 0
    high = float(ordered[highs[0]]) if len(highs) else math.inf
    return low, high


def queue_error(parts: Sequence[Sample], percent: float) -> float:
    """The standard error of a percentile, assuming an exponential tail and the observed autocorrelation.

    Short trials near capacity can all miss the long busy periods that make the tail, and then agree with each other.
    The queue's autocorrelation time still shows in the middle of the distribution. A trial that is not many times that
    long underestimates even this, so the error is raised by way of `SHORT_TRIAL_FACTOR`.
    """
    longest = max(map(len, parts))
    are_slow = [part > np.median(part) for part in parts]
    spectra = [np.abs(np.fft.rfft(each - each.mean(), 2 * longest)) ** 2 for each in are_slow]
    covariances = np.fft.irfft(np.sum(spectra, axis=0))[:longest]
    pooled = np.concatenate(parts)
    excess = pooled[np.isfinite(pooled) & (pooled > np.median(pooled))] - np.median(pooled)
    if covariances[0] <= 0 or not len(excess):
        return 0
    memory = 2 * covariances[: np.argmax(np.r_[covariances, 0] <= 0)].sum() / covariances[0] - 1
    error = excess.mean() * math.sqrt(memory * percent / (100 - percent) / len(pooled))
    return float(error * (1 + SHORT_TRIAL_FACTOR * memory / longest))
