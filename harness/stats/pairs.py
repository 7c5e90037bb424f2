"""The estimator for a ratio: the same work was given to two targets, and the unit of the interval is such a pair.

An interval has two parts. The sampling error shrinks with more pairs. A margin stands for the errors that all pairs
share, such as the speed of one process, which no number of pairs can average away.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.stats.intervals import Interval, Risks, Sample, figure_of, proportion, t_quantile

RESAMPLES = 400
GRID_POINTS = 400
MARGIN_RISK = 0.025
ASSUMED_FREEDOM = 2
"""An assumed standard deviation counts for as much as one that was measured with this many degrees of freedom."""


class Estimate(NamedTuple):
    """The logarithm of a ratio, with its standard error on each side."""

    value: float
    low_error: float
    high_error: float
    freedom: int

    def interval(self, risks: Risks, margin: float) -> Interval:
        """A shared error is the same at every look, so its margin takes no part in the spending of risk."""
        if self.freedom < 1 or math.isnan(self.value):
            return Interval(self.value, -math.inf, math.inf)
        below = math.hypot(t_quantile(self.freedom, risks.low) * self.low_error, margin)
        above = math.hypot(t_quantile(self.freedom, risks.high) * self.high_error, margin)
        low = -math.inf if math.isinf(below) else self.value - below
        high = math.inf if math.isinf(above) else self.value + above
        return Interval(self.value, low, high)


class Unit(NamedTuple):
    """What one target gave for one piece of work."""

    sample: Sample
    size: float
    """What a mean is taken over: the number of values or, for a rate, the seconds."""


NO_UNIT = Unit(np.zeros(0), 0)


def pooled_figure(units: Sequence[Unit], percent: float | None) -> float:
    pooled = np.concatenate([each.sample for each in units])
    if percent or not len(pooled):
        return figure_of(pooled, percent)
    return float(pooled.sum() / sum(each.size for each in units))


def pooled_ratio(baseline: Sequence[Unit], candidate: Sequence[Unit], percent: float | None) -> Estimate:
    """The ratio of the figures of all samples together, with errors from a bootstrap of whole pairs.

    Units at the same index had the same work. A target that did not get that work has `NO_UNIT` there. A queue makes
    the errors lopsided, so each side of the interval has its own.
    """
    count = len(baseline)
    rng = np.random.default_rng(0)  # A stored folder must always give the same report.
    weights = rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)
    for side in (baseline, candidate):
        weights = weights[weights @ [each.size for each in side] > 0]
    with np.errstate(divide="ignore", invalid="ignore"):
        value = float(np.log(pooled_figure(candidate, percent)) - np.log(pooled_figure(baseline, percent)))
        ratios = np.log(_resampled(candidate, weights, percent)) - np.log(_resampled(baseline, weights, percent))
    low = float(np.quantile(np.where(np.isnan(ratios), -np.inf, ratios), 0.025, method="lower"))
    high = float(np.quantile(np.where(np.isnan(ratios), np.inf, ratios), 0.975, method="higher"))
    units = min(sum(each.size > 0 for each in side) for side in (baseline, candidate))
    scale = math.sqrt(units / max(1, units - 1)) / t_quantile(math.inf, 0.025)
    low_error = scale * (value - low) if low < value else 0
    high_error = scale * (high - value) if high > value else 0
    return Estimate(value, low_error, high_error, units - 1)


def typical_value(values: Sample) -> Estimate:
    """The mean without the lowest and the highest fifth, with the error of Tukey and McLaughlin.

    Other work on the machine spoils a few bursts of either side, and trimming ignores those.
    """
    ordered = np.sort(values)
    trimmed = len(values) // 5
    kept = ordered[trimmed : len(values) - trimmed]
    winsorized_squares = len(values) * float(ordered.clip(kept[0], kept[-1]).var())
    error = math.sqrt(winsorized_squares / len(kept) / max(1, len(kept) - 1))
    return Estimate(float(kept.mean()), error, error, len(kept) - 1)


class Spread(NamedTuple):
    """A standard deviation that starts from an assumption, and gives way to what is measured."""

    sd: float
    freedom: float = ASSUMED_FREEDOM

    def updated(self, values: Sample, sampling_variance: float = 0) -> "Spread":
        """`sampling_variance` is the part of the values' variance that is already allowed for elsewhere."""
        if len(values) < 2:
            return self
        variance = max(0, float(values.var(ddof=1)) - sampling_variance)
        freedom = self.freedom + len(values) - 1
        return Spread(math.sqrt((self.freedom * self.sd**2 + (len(values) - 1) * variance) / freedom), freedom)

    def margin(self, draws: float) -> float:
        """The margin for the mean of this many independent errors."""
        return t_quantile(self.freedom, MARGIN_RISK) * self.sd / math.sqrt(draws)


def effective_count(weights: Sequence[float]) -> float:
    """Kish's effective number of things that count with these weights."""
    return sum(weights) ** 2 / sum(each**2 for each in weights)


def added_share(baseline: tuple[int, int], candidate: tuple[int, int], risks: Risks) -> Interval:
    """Newcombe's interval for the increase in a proportion. Each side is its hits and its count."""
    before = proportion(*baseline, Risks(risks.high, risks.low))
    after = proportion(*candidate, risks)
    value = after.value - before.value
    below = math.hypot(after.value - after.low, before.high - before.value)
    above = math.hypot(after.high - after.value, before.value - before.low)
    return Interval(value, value - below, value + above)


def _resampled(units: Sequence[Unit], weights: NDArray[np.int64], percent: float | None) -> Sample:
    """The pooled figure for each row of `weights`, which says how often each unit counts."""
    sizes = weights @ np.array([each.size for each in units])
    if not percent:
        return np.asarray(weights @ np.array([each.sample.sum() for each in units]) / sizes)
    # Counting each sample's values below a grid of candidates is far quicker than sorting each resample.
    pooled = np.sort(np.concatenate([each.sample for each in units]))
    fraction = percent / 100
    reach = min(0.4, 10 * min(fraction, 1 - fraction))
    levels = np.linspace(fraction - reach, fraction + reach, GRID_POINTS).clip(0, 1)
    grid = pooled[np.rint(levels * (len(pooled) - 1)).astype(int)]
    at_most = weights @ np.array([np.searchsorted(np.sort(each.sample), grid, "right") for each in units], float)
    return np.asarray(grid[(at_most < fraction * sizes[:, None]).sum(axis=1).clip(0, GRID_POINTS - 1)])
