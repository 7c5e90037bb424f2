"""The parts of a result that are estimated from the times of replies."""

from collections.abc import Sequence

import pandas as pd
from msgspec.structs import replace

from harness.analysis.evidence import Disagreement, Evidence
from harness.analysis.join import PARTS
from harness.analysis.result import batch_statistics
from harness.analysis.timing import Rebuilt
from harness.store.result import PartialSplit, Phases, Problem, Result, TimingEstimate


def add_estimates(result: Result, evidence: Evidence) -> None:
    """Fill in what the timing shows of a server with no batch log. Its own figures are never replaced."""
    rebuilt = evidence.rebuilt
    if isinstance(rebuilt, Disagreement):
        _note_disagreement(result, rebuilt)
    if not isinstance(rebuilt, list):
        result.timing = TimingEstimate(reason=str(rebuilt)) if rebuilt else None
        return
    estimate = evidence.with_log
    statistics = batch_statistics(estimate)
    assert statistics
    assert estimate.batches is not None
    steps = pd.concat(each.steps for each in rebuilt)
    step_ms = steps.groupby("size").ms.median()
    caps = estimate.batches.max_size.dropna()
    result.timing = TimingEstimate(
        mean_size=statistics.mean_size,
        max_size=int(caps.median()) if len(caps) else None,
        step_ms=dict(zip(step_ms.index.tolist(), step_ms.round(3).tolist(), strict=True)),
    )
    if steps.worker.nunique() > 1:  # Replicas may differ in speed, so each has its own.
        result.timing.step_ms = None
    if estimate.is_explained:
        result.timing.tail_phases_ms = _phases(estimate.slowest, rebuilt)
        result.estimated_typical_ms = mean_estimated_split(estimate.typical)
        result.estimated_tail_ms = mean_estimated_split(estimate.slowest)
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
        retrying=float(means.retrying),
    )


def _phases(slowest: pd.DataFrame, rebuilt: Sequence[Rebuilt]) -> Phases | None:
    own = [each.phases_ms.loc[slowest.row[slowest.trial == number]] for number, each in enumerate(rebuilt)]
    means = pd.concat(own).mean()
    if not means.decode:
        return None
    queue_ms = float((slowest.send_lag + slowest.fill_wait + slowest.busy_wait).mean())
    retrying_ms = float(slowest.retrying.mean())
    return Phases(queue_ms, float(means.prefill), float(means.decode), float(means.prefill_stall), retrying_ms)


def _note_disagreement(result: Result, disagreement: Disagreement) -> None:
    """Other clients explain batches that are larger than ours alone. Nothing explains smaller ones but a miscount."""
    batches = result.batches
    assert batches
    if disagreement.is_estimate_larger:
        result.batches = replace(batches, mean_size=None, median_size=None, size_counts=None, single_fraction=None)
        message = "its replies come in larger batches than its metrics count, so neither size is given"
    else:
        message = "its metrics count larger batches than its replies show, as with other clients"
        message += ", so nothing is estimated from timing"
    result.problems.append(Problem("timing_disagrees", message))
