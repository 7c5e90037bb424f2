"""The parts of a result that are estimated from the times of replies."""

from collections.abc import Iterator, Sequence

import pandas as pd
from msgspec.structs import replace

from harness.analysis.batching import batch_statistics
from harness.analysis.evidence import Evidence
from harness.analysis.join import PARTS
from harness.analysis.timing import Rebuilt
from harness.store.result import BatchStatistics, PartialSplit, Phases, Problem, Result, TimingEstimate

MAX_DISAGREEMENT = 0.2


def add_estimates(result: Result, evidence: Evidence) -> None:
    """Fill in what the timing shows of a server with no batch log. Its own figures are never replaced."""
    if not isinstance(rebuilt := evidence.rebuilt, list):
        result.timing = TimingEstimate(reason=str(rebuilt)) if rebuilt else None
        return
    estimate = evidence.with_log
    statistics = batch_statistics(estimate)
    if not statistics or estimate.batches is None or estimate.joined.empty:
        result.timing = TimingEstimate(reason="no batch began inside the measured window")
        return
    step_ms = pd.concat(each.step_ms for each in rebuilt).groupby(level=0).median()
    caps = estimate.batches.max_size.dropna()
    result.timing = TimingEstimate(
        mean_size=statistics.mean_size,
        max_size=int(caps.median()) if len(caps) else None,
        step_ms=dict(zip(step_ms.index.tolist(), step_ms.round(3).tolist(), strict=True)),
        tail_phases_ms=_phases(estimate.slowest, rebuilt),
    )
    result.estimated_typical_ms = mean_estimated_split(estimate.typical)
    result.estimated_tail_ms = mean_estimated_split(estimate.slowest)
    result.problems += _disagreements(statistics, result.batches)
    if not result.batches or result.batches.source != "metrics":
        hits = result.batches.prefix_cache_hit_fraction if result.batches else None
        result.batches = replace(statistics, source="timing", triggers=None, prefix_cache_hit_fraction=hits)


def mean_estimated_split(requests: pd.DataFrame) -> PartialSplit:
    """The client cannot tell the network or padding from computing, so those count as `compute`."""
    means = requests[PARTS].mean()
    return PartialSplit(
        send_lag=float(means.send_lag),
        transport=None,
        fill_wait=float(means.fill_wait),
        busy_wait=float(means.busy_wait),
        compute=float(means.compute + means.transport + means.padding),
        padding=None,
        paused=float(means.paused),
    )


def _phases(slowest: pd.DataFrame, rebuilt: Sequence[Rebuilt]) -> Phases | None:
    own = [each.phases_ms.loc[slowest.row[slowest.trial == number]] for number, each in enumerate(rebuilt)]
    if not (means := pd.concat(own).mean()).decode:
        return None
    queue_ms = float((slowest.send_lag + slowest.fill_wait + slowest.busy_wait).mean())
    return Phases(queue_ms, float(means.prefill), float(means.decode), float(means.prefill_stall))


def _disagreements(estimated: BatchStatistics, reported: BatchStatistics | None) -> Iterator[Problem]:
    if not (reported and reported.mean_size and estimated.mean_size):
        return
    if abs(estimated.mean_size / reported.mean_size - 1) > MAX_DISAGREEMENT:
        sizes = f"{estimated.mean_size:.1f} from the timing of replies, but {reported.mean_size:.1f} in its metrics"
        causes = "it may have other clients, or count a batch in another way"
        yield Problem("timing_disagrees", f"the mean batch size is {sizes}: {causes}, so doubt the estimated split")
