"""What a figure would be in the long run, from holds that are too short for their luck to average out.

The queue model replays each hold's own arrivals, as a control variate. The ratio of the live figure to the replayed one
has little of that luck in it, and it corrects the figure of the model's long run.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric
from harness.analysis.queue_model import MODELLED_TIMES, LongRun
from harness.stats.blocks import order_bounds
from harness.stats.intervals import Interval, Risks, Sample, figure_of, sectioned
from harness.stats.pairs import Unit, pooled_figure, pooled_ratio

DOUBTED_SHARE = 0.5
"""The model may misjudge how much the luck of a hold mattered, so this share of its correction is a margin."""
MODEL_ERROR = 0.02
"""The ratio of the live figure to the model's may differ by this much between a hold and the long run."""
MIN_REQUESTS = 5
RANKS = 9
SECTIONS = 10
LUCK_RISK = 0.005
LENGTHS_RISK = 0.025


def is_modelled(metric: Metric, holds: Sequence[Digest]) -> bool:
    return metric.name in MODELLED_TIMES and bool(holds) and all(_has_enough(metric, each) for each in holds)


def _has_enough(metric: Metric, hold: Digest) -> bool:
    """Whether the model fits, and both of its runs have enough requests of the metric's group."""
    if not hold.queue_fit:
        return False
    is_timed = metric.covers(hold.succeeded, hold) & hold.succeeded[f"{metric.name}_ms"].notna()
    return bool(is_timed.reindex(hold.queue_fit.conversations.origin, fill_value=False).sum() >= MIN_REQUESTS)


def steady_interval(metric: Metric, holds: Sequence[Digest], blocks: int, risks: Risks) -> Interval:
    """Its value is the measured figure, which it always contains. Each round is cut into this many blocks."""
    live = [unit for each in holds for unit in metric.units(each, blocks * each.info.rounds)]
    replayed = [unit for each in holds for unit in _replayed_units(metric, each, blocks * each.info.rounds)]
    weights = [each.info.rounds for each in holds]
    run = _Steady(*np.average([_steady(metric, each) for each in holds], axis=0, weights=weights))
    correction = run.figure - math.log(pooled_figure(replayed, metric.percent))
    margin = math.hypot(run.margin / math.sqrt(len(holds)), DOUBTED_SHARE * correction, MODEL_ERROR)
    ratio = pooled_ratio(replayed, live, metric.percent).interval(risks, margin).exp()
    if metric.percent:
        ratio = ratio.widened(*_ratios_at_order_bounds(replayed, live, metric.percent, risks))
    measured = pooled_figure(live, metric.percent)
    low = math.exp(run.figure) * ratio.low
    high = math.exp(max(run.figure, run.limited)) * ratio.high
    return Interval(measured, low, high).widened(measured, measured)


def scaled_figure(metric: Metric, hold: Digest, run: LongRun) -> float:
    """The figure of a long run at any rate or limit, times the ratio of the hold's live figure to its replayed one.

    In a short hold, one percentile falls on one request. So the ratio is the median over the ranks around it.
    """
    live = metric.sample(hold)
    replayed = _replayed_units(metric, hold, 1)[0].sample
    percents: list[float | None] = [None]
    if metric.percent:
        reach = min(metric.percent, 100 - metric.percent)
        percents = np.linspace(metric.percent - reach, metric.percent + reach, RANKS + 2)[1:-1].tolist()
    ratio = median(figure_of(live, each) / figure_of(replayed, each) for each in percents)
    return ratio * _figure(metric, hold, run)


class _Steady(NamedTuple):
    """What one hold's model gives for the long run, in logarithms."""

    figure: float
    limited: float
    margin: float


def _steady(metric: Metric, hold: Digest) -> _Steady:
    """Had the hold drawn longer requests, each would be slower by itself, and would also add to the load."""
    fit = hold.queue_fit
    assert fit
    sample, origin = _covered(metric, hold, fit.long_run)
    figure = math.log(metric.of(sample))
    by_load = abs(math.log(_figure(metric, hold, fit.heavier_run)) - figure)
    sections = fit.conversation_of(origin) % SECTIONS
    by_length = _margin(metric, sample, [sample[sections == each] for each in np.unique(sections)], LENGTHS_RISK)
    # Near saturation, even hours hold only a few long busy periods.
    luck = _margin(metric, sample, np.array_split(sample, SECTIONS), LUCK_RISK)
    return _Steady(figure, math.log(_figure(metric, hold, fit.limited_run)), math.hypot(by_load, by_length, luck))


def _margin(metric: Metric, sample: Sample, sections: Sequence[Sample], risk: float) -> float:
    whole = math.log(metric.of(sample))
    return sectioned(whole, np.log([metric.of(each) for each in sections]), Risks(risk, risk)).high - whole


def _ratios_at_order_bounds(
    replayed: Sequence[Unit], live: Sequence[Unit], percent: float, risks: Risks
) -> tuple[float, float]:
    """The live figure over the replayed one at MLPerf's ranks, which shows a tail that the model knows nothing of."""
    live_low, live_high = order_bounds(np.concatenate([each.sample for each in live]), percent, risks)
    low, high = order_bounds(np.concatenate([each.sample for each in replayed]), percent, risks)
    low_ratio = live_low / low if low else 0
    high_ratio = live_high / high if math.isfinite(high) else math.inf
    return low_ratio, high_ratio


def _replayed_units(metric: Metric, hold: Digest, blocks: int) -> list[Unit]:
    assert hold.queue_fit
    requests = hold.succeeded[metric.covers(hold.succeeded, hold)]
    times_ms = hold.queue_fit.replayed_ms[metric.name].reindex(requests.index).dropna()
    numbers = (requests.due_s[times_ms.index] // (hold.info.timing.duration_s / blocks)).clip(upper=blocks - 1)
    samples: list[Sample] = [times_ms[numbers == block].to_numpy() for block in range(blocks)]
    return [Unit(each, len(each)) for each in samples]


def _figure(metric: Metric, hold: Digest, run: LongRun) -> float:
    return metric.of(_covered(metric, hold, run)[0])


def _covered(metric: Metric, hold: Digest, run: LongRun) -> tuple[Sample, NDArray[np.intp]]:
    """The times that the metric covers, and the record row that each has its lengths from."""
    times_ms = run.times_ms[metric.name]
    is_covered = metric.covers(hold.requests, hold).reindex(run.origin).to_numpy(bool) & ~np.isnan(times_ms)
    return times_ms[is_covered], run.origin[is_covered]
