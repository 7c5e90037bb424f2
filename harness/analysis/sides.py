"""The samples of two targets, and the confidence interval for the ratio between them."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.intervals import Interval, Risks, difference, student, trimmed_mean, with_bias
from harness.analysis.metric import Metric, Sample
from harness.store.histogram import rank

PROCESS_SD = 0.02
"""The assumed standard deviation of a process's speed. Memory layout and the like last as long as the process does."""
DRIFT_SD, DRIFT_CONFIDENCE = 0.1, 0.9
"""The assumed standard deviation of the machine's speed between trials, when too few trials ran to measure it."""
MIN_UNITS, MIN_SLICES_TO_TRIM, MAX_BLOCKS_AS_SLICES = 5, 10, 3
RESAMPLES, GRID_POINTS = 400, 400


@dataclass(frozen=True)
class Sides:
    """Each sample is one unit of the analysis: a round, a slice, or a block of a round.

    If `paired`, the samples at the same index had the same requests.
    """

    baseline: Sequence[Sample]
    candidate: Sequence[Sample]
    paired: bool = True
    pooled: bool = False
    """Whether the figure is that of all samples together. If not, it is the geometric mean of each one's figure."""
    bias_sd: float = 0
    """The standard deviation of the part of the log ratio that more samples cannot average away."""
    are_slices: bool = False

    @classmethod
    def of(
        cls, metric: Metric, baseline: Sequence[Digest], candidate: Sequence[Digest], adaptive: bool = False
    ) -> "Sides":
        """An `adaptive` study's trials are short, so their samples are pooled, and sliced trials are preferred."""
        sliced = _shared_rounds(*([each for each in side if each.info.slices] for side in (baseline, candidate)))
        baseline, candidate = ([each for each in side if not each.info.slices] for side in (baseline, candidate))
        if adaptive and all(sliced):
            before, after = (
                [
                    *_blocks_like(own[0], metric, unbroken),
                    *(part for each in own for part in metric.slice_samples(each)),
                ]
                for own, unbroken in zip(sliced, _shared_rounds(baseline, candidate), strict=True)
            )
            if (count := min(len(before), len(after))) >= MIN_UNITS or not baseline:
                return cls(before[:count], after[:count], True, True, process_sd(*sliced), are_slices=True)
        if paired := len({trial.info.seed for trial in (*baseline, *candidate)}) == 1:
            baseline, candidate = _shared_rounds(baseline, candidate)
        if not (adaptive and baseline and candidate):
            return cls(list(map(metric.sample, baseline)), list(map(metric.sample, candidate)), paired)
        rounds, bias_sd = min(len(baseline), len(candidate)), process_sd(baseline, candidate)
        blocks = 1 if baseline[0].info.fills_queue else math.ceil(MIN_UNITS / rounds)
        before, after = (
            [metric.sample(each, block, blocks) for each in side for block in range(blocks)]
            for side in (baseline, candidate)
        )
        # No interval covers the drift since a stored side was measured. Its result says so.
        if blocks > 1 and not any(each.info.is_stored for each in (*baseline, *candidate)):
            bias_sd = math.hypot(bias_sd, _drift_sd(metric, baseline, candidate) / math.sqrt(rounds))
        return cls(before, after, paired, True, bias_sd)

    @property
    def units(self) -> int:
        return min(len(self.baseline), len(self.candidate))

    def is_enough_for(self, metric: Metric) -> bool:
        sizes = [list(map(len, side)) for side in (self.baseline, self.candidate)]
        smallest = min(map(sum if self.pooled else min, sizes)) if self.units else 0
        return bool(rank(metric.percent, smallest) if metric.percent else smallest)

    def values(self, metric: Metric) -> tuple[Sample, Sample]:
        before, after = (
            np.array([metric.of(each) for each in ([np.concatenate(side)] if self.pooled else side)])
            for side in (self.baseline, self.candidate)
        )
        return before, after

    def log_ratio(self, metric: Metric, risks: Risks) -> Interval:
        """Confidence interval for the log of the candidate's figure divided by the baseline's.

        A figure that falls on a failed request, or a rate of 0, gives no ratio. One side then counts as worse only if
        that happened throughout on that side and never on the other.
        """
        if typical := self._typical_log_ratio(metric, risks):
            return typical
        with np.errstate(divide="ignore", invalid="ignore"):
            baseline, candidate = map(np.log, self._resampled(metric) if self.pooled else self.values(metric))
        if np.isfinite(baseline).all() and np.isfinite(candidate).all():
            if not self.pooled:
                return difference(baseline, candidate, self.paired, risks)
            freedom, ratios = self.units - 1, candidate - baseline
            error = float(ratios[1:].std()) * math.sqrt(self.units / max(1, freedom))
            return with_bias(student(float(ratios[0]), error, freedom, risks), self.bias_sd)
        for lost, kept, sign in ((candidate, baseline, 1), (baseline, candidate, -1)):
            if self.units > 1 and np.isinf(lost[0]) and np.isinf(lost).mean() > 0.99 and np.isfinite(kept).all():
                return Interval(*[sign * float(lost[0])] * 3)
        return Interval(math.nan, -math.inf, math.inf)

    def _typical_log_ratio(self, metric: Metric, risks: Risks) -> Interval | None:
        """For a median or a rate, the interval of the trimmed mean of each pair of slices' own log ratio.

        A burst of other work on the machine spoils a few slices of either side, and trimming ignores those. It would
        also ignore a server that is slow now and then, so the interval keeps its margins around the pooled ratio too.
        """
        if not self.are_slices or not (metric.percent == 50 or metric.higher_is_better):
            return None
        pairs = [each for each in zip(self.baseline, self.candidate, strict=True) if all(map(len, each))]
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.array([np.log(metric.of(after)) - np.log(metric.of(before)) for before, after in pairs])
            whole = float(np.diff(np.log(self.values(metric)), axis=0)[0, 0])
        if len(ratios) < MIN_SLICES_TO_TRIM or not np.isfinite([*ratios, whole]).all():
            return None
        typical, low, high = with_bias(trimmed_mean(ratios, risks), self.bias_sd)
        return Interval(whole, low, high).widened(low + whole - typical, high + whole - typical)

    def _resampled(self, metric: Metric) -> tuple[Sample, Sample]:
        """Each side's pooled figure, followed by that figure in each bootstrap resample of whole units."""
        rng = np.random.default_rng(0)  # A stored folder must always give the same report.

        def counts(units: int) -> NDArray[np.int64]:
            return np.vstack([np.ones(units, int), rng.multinomial(units, np.full(units, 1 / units), RESAMPLES)])

        drawn = counts(len(self.baseline))
        return (
            _weighted(metric, self.baseline, drawn),
            _weighted(metric, self.candidate, drawn if self.paired else counts(len(self.candidate))),
        )


def _blocks_like(sliced: Digest, metric: Metric, unbroken: Sequence[Digest]) -> Iterator[Sample]:
    """If slices are nearly as long as the unbroken trials, those are no noisier, and their blocks count as slices."""
    slice_s = sliced.info.timing.duration_s / len(sliced.info.slices)
    for trial in unbroken:
        if (blocks := round(trial.info.timing.duration_s / slice_s)) <= MAX_BLOCKS_AS_SLICES:
            yield from (metric.sample(trial, block, blocks) for block in range(blocks))


def _drift_sd(metric: Metric, baseline: Sequence[Digest], candidate: Sequence[Digest]) -> float:
    """The standard deviation of one round's log ratio: the assumed one, unless the rounds show that it is smaller."""
    from scipy.special import chdtri

    assumed, freedom = math.sqrt(2) * DRIFT_SD, min(len(baseline), len(candidate)) - 1
    figures = np.array(
        [[metric.of(metric.sample(each)) for each in pair] for pair in zip(baseline, candidate, strict=False)]
    )
    if not freedom or not (np.isfinite(figures) & (figures > 0)).all():
        return assumed
    spread = float(np.diff(np.log(figures)).std(ddof=1))
    return min(assumed, spread * math.sqrt(freedom / chdtri(freedom, DRIFT_CONFIDENCE)))


def process_sd(*sides: Sequence[Digest]) -> float:
    """The standard deviation that the processes behind these sides add to a log ratio."""
    return PROCESS_SD * math.sqrt(sum(1 / processes_behind(side) for side in sides))


def processes_behind(trials: Sequence[Digest]) -> float:
    """The number of server processes, as Kish's effective number: one that served fewer trials counts for less."""
    counts = Counter(-each.info.round if each.info.start is None else each.info.start for each in trials).values()
    return sum(counts) ** 2 / sum(each**2 for each in counts) if counts else 1


def _shared_rounds(*sides: Sequence[Digest]) -> list[list[Digest]]:
    shared = set.intersection(*({trial.info.round for trial in side} for side in sides))
    return [
        sorted((each for each in side if each.info.round in shared), key=lambda each: each.info.round) for side in sides
    ]


def _weighted(metric: Metric, samples: Sequence[Sample], weights: NDArray[np.int64]) -> Sample:
    """The metric of the pooled samples, for each row of `weights`, which says how often each sample counts."""
    sizes, whole = weights @ np.array(list(map(len, samples))), metric.of(pooled := np.concatenate(samples))
    if not metric.percent:
        figures = weights @ np.array([each.sum() for each in samples]) / sizes
    else:
        # Counting each sample's values below a grid of candidates is far quicker than sorting each resample.
        fraction = metric.percent / 100
        reach = min(0.4, 10 * min(fraction, 1 - fraction))
        levels = np.linspace(fraction - reach, fraction + reach, GRID_POINTS).clip(0, 1)
        grid = np.sort(pooled)[np.rint(levels * (len(pooled) - 1)).astype(int)]
        at_most = weights @ np.array([np.searchsorted(np.sort(each), grid, "right") for each in samples], float)
        figures = grid[(at_most < fraction * sizes[:, None]).sum(axis=1).clip(0, GRID_POINTS - 1)]
    return np.append(whole, np.where(sizes > 0, figures, whole)[1:])
