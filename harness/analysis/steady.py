"""What a figure would be in the long run, from holds that are too short for their luck to average out.

The queue model replays each hold's own arrivals, as a control variate. The ratio of the live figure to the replayed one
has little of that luck in it, and it corrects the figure of the model's long run.
"""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric
from harness.analysis.queue_model import MODELLED_TIMES, LongRun
from harness.stats.blocks import order_bounds
from harness.stats.intervals import Interval, Risks, Sample, sectioned
from harness.stats.pairs import Unit, pooled_figure, pooled_ratio

DOUBTED_SHARE = 0.5
"""The model may misjudge how much the luck of a hold mattered, so this share of its correction is a margin."""
MODEL_ERROR = 0.02
"""The ratio of the live figure to the model's may differ by this much between a hold and the long run."""
MIN_REQUESTS = 5
SECTIONS, LUCK_RISK = 10, 0.005


def is_modelled(metric: Metric, holds: Sequence[Digest]) -> bool:
    return metric.name in MODELLED_TIMES and bool(holds) and all(_has_enough(metric, each) for each in holds)


def _has_enough(metric: Metric, hold: Digest) -> bool:
    """Whether the model fits, and both of its runs have enough requests of the metric's group."""
    if not hold.queue_fit:
        return False
    is_timed = metric.covers(hold.succeeded, hold) & hold.succeeded[f"{metric.name}_ms"].notna()
    return bool(is_timed.reindex(hold.queue_fit.conversations.origin, fill_value=False).sum() >= MIN_REQUESTS)


def steady_interval(metric: Metric, holds: Sequence[Digest], blocks: int, risks: Risks) -> Interval:
    """Its value is the measured figure, which it always contains. The metric must be modelled."""
    live = [unit for each in holds for unit in metric.units(each, blocks)]
    replayed = [unit for each in holds for unit in replayed_units(metric, each, blocks)]
    fits = [(each, each.queue_fit) for each in holds if each.queue_fit]
    long_run = fmean(math.log(long_run_figure(metric, each, fit.long_run)) for each, fit in fits)
    heavier = fmean(math.log(long_run_figure(metric, each, fit.heavier_run)) for each, fit in fits)
    limited = fmean(math.log(long_run_figure(metric, each, fit.limited_run)) for each, fit in fits)
    correction = long_run - math.log(pooled_figure(replayed, metric.percent))
    luck = fmean(_luck(metric, each, fit.long_run) for each, fit in fits)
    sampling = math.hypot(heavier - long_run, luck) / math.sqrt(len(holds))
    margin = math.hypot(sampling, DOUBTED_SHARE * correction, MODEL_ERROR)
    ratio = pooled_ratio(replayed, live, metric.percent).interval(risks, margin)
    measured = pooled_figure(live, metric.percent)
    interval = Interval(0, long_run + ratio.low, max(long_run, limited) + ratio.high).exp()._replace(value=measured)
    if metric.percent:
        low, high = order_bounds(np.concatenate([each.sample for each in live]), metric.percent, risks)
        interval = interval.widened(low * math.exp(correction), high * math.exp(correction))
    return interval.widened(measured, measured)


def replayed_units(metric: Metric, hold: Digest, blocks: int) -> list[Unit]:
    assert hold.queue_fit
    requests = hold.succeeded[metric.covers(hold.succeeded, hold)]
    times_ms = hold.queue_fit.replayed_ms[metric.name].reindex(requests.index).dropna()
    numbers = (requests.due_s[times_ms.index] // (hold.info.timing.duration_s / blocks)).clip(upper=blocks - 1)
    samples: list[Sample] = [times_ms[numbers == block].to_numpy() for block in range(blocks)]
    return [Unit(each, len(each)) for each in samples]


def long_run_figure(metric: Metric, hold: Digest, run: LongRun) -> float:
    return metric.of(_long_run_sample(metric, hold, run))


def _luck(metric: Metric, hold: Digest, run: LongRun) -> float:
    """The margin of a long run's own logarithm. Near saturation, even hours hold only a few long busy periods."""
    sample = _long_run_sample(metric, hold, run)
    sections = np.log([metric.of(each) for each in np.array_split(sample, SECTIONS)])
    whole = math.log(metric.of(sample))
    return sectioned(whole, sections, Risks(LUCK_RISK, LUCK_RISK)).high - whole


def _long_run_sample(metric: Metric, hold: Digest, run: LongRun) -> Sample:
    is_covered = metric.covers(hold.requests, hold).reindex(run.origin).to_numpy(bool)
    times_ms = run.times_ms[metric.name][is_covered]
    return np.asarray(times_ms[~np.isnan(times_ms)])
