"""Batch statistics for a server without a batch log, from its metrics and from the figures in its replies."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from harness.analysis.scrapes import Source, counted, sampled, sources_of
from harness.servers.metrics_table import SIZE_COUNT, Field, MetricsTable, Selector
from harness.store.histogram import exact_percentile
from harness.store.result import BatchStatistics, Problem, ReportedSplit
from harness.store.trial import Trial

MIN_REPORTED_FRACTION = 0.95
"""The fraction of replies that must report a figure for their mean to represent all replies."""


def server_statistics(trials: Sequence[Trial], succeeded: pd.DataFrame) -> BatchStatistics | None:
    """Figures from replies override those from metrics, because they describe only the measured requests."""
    table = next((trial.info.scrapes.table for trial in trials if trial.info.scrapes), None)
    statistics = _from_metrics(table, list(map(sources_of, trials))) if table else BatchStatistics(source="replies")
    statistics.queue_ms = _finer_mean(succeeded.server_queue_ms, statistics.queue_ms)
    statistics.compute_ms = _finer_mean(succeeded.server_compute_ms, statistics.compute_ms)
    cached, prompt_tokens = _mean(succeeded.cached_tokens), _mean(succeeded.prompt_tokens)
    if cached is not None and prompt_tokens:
        statistics.prefix_cache_hit_fraction = cached / prompt_tokens
    return None if statistics == BatchStatistics(source="replies") else statistics


def reported_split(slowest: pd.DataFrame) -> ReportedSplit | None:
    """Split the slowest requests' latency by the times in their replies.

    Return None if those exceed the measured latency, as when a reply sums the times of several inputs.
    """
    queue_ms, compute_ms = _mean(slowest.server_queue_ms), _mean(slowest.server_compute_ms)
    if queue_ms is None and compute_ms is None:
        return None
    other_ms = float(slowest.latency_ms.mean()) - (queue_ms or 0) - (compute_ms or 0)
    return (
        ReportedSplit(queue_ms, compute_ms, max(0, other_ms)) if other_ms > -0.02 * slowest.latency_ms.mean() else None
    )


def metrics_problems(trial: Trial) -> Iterator[Problem]:
    if (scrapes := trial.info.scrapes) and scrapes.failed:
        cause = f"{scrapes.failed} of {scrapes.tried} scrapes of its metrics failed"
        yield Problem("metrics_gap", f"{cause}, so their figures may not fit the window")
    sources = sources_of(trial)
    if others := [model for source in sources for model in source.other_models]:
        cause = f"its metrics name {', '.join(dict.fromkeys(others[:3]))}, and not the model under load"
        yield Problem("metrics_other_model", f"{cause}: unless that is an alias, give the right --metrics-url")
    if not all(source.is_one_server for source in sources):
        cause = "its counters went up and down, as with several replicas behind one address, so they are not used"
        yield Problem("metrics_unstable", f"{cause}: give each replica's --metrics-url")
    elif not all(source.unbroken.all() for source in sources):
        yield Problem(
            "metrics_reset", "its counters were reset, as by a restart, so their figures leave out that moment"
        )


def _from_metrics(table: MetricsTable, rounds: Sequence[Sequence[Source]]) -> BatchStatistics:
    sources = [source for each in rounds for source in each]

    def gauge(field: Field) -> list[pd.DataFrame]:
        options = (
            [sampled(formula, each) for each in rounds] for formula in table.fields.get(field, ()) if formula.gauge
        )
        return next((found for frames in options if (found := [each for each in frames if each.size])), [])

    def mean(field: Field) -> float | None:
        formulas = [formula for formula in table.fields.get(field, ()) if not formula.gauge]
        for formula in formulas:
            value = counted(formula, sources, table.significant_digits)
            # An embedding model generates no tokens, so a batch size derived from them reads 0.
            if value or (value == 0 and field != "mean_size"):
                return value
        values = _flat(gauge(field))
        # A sample taken while the server was idle is not a batch.
        values = values[values > 0] if field == "mean_size" else values
        return float(values.mean()) if len(values) else None

    depths, kv = (
        np.sort(_flat([each.sum(axis=1).to_frame() for each in gauge("queue_depth")])),
        _flat(gauge("kv_used_fraction")),
    )
    sizes, preemptions = _size_counts(sources), mean("preemptions")
    return BatchStatistics(
        source="metrics",
        server=table.name,
        mean_size=mean("mean_size"),
        median_size=float(np.median(np.repeat(list(sizes), list(sizes.values())))) if sizes else None,
        size_counts=sizes or None,
        single_fraction=sizes.get(1, 0) / sum(sizes.values()) if sizes else None,
        queue_depth_mean=float(depths.mean()) if len(depths) else None,
        queue_depth_p99=exact_percentile(depths, 99),
        queue_depth_max=float(depths[-1]) if len(depths) else None,
        queue_ms=mean("queue_ms"),
        compute_ms=mean("compute_ms"),
        kv_used_fraction=float(kv.mean()) if len(kv) else None,
        kv_used_max_fraction=float(kv.max()) if len(kv) else None,
        preemptions=None if preemptions is None else round(preemptions),
        prefix_cache_hit_fraction=mean("prefix_cache_hit_fraction"),
    )


def _size_counts(sources: Sequence[Source]) -> dict[int, int]:
    counts: Counter[int] = Counter()
    for source in sources:
        for column in source.columns(Selector(SIZE_COUNT)):
            if not source.is_one_server:
                return {}
            counts[int(source.series[column][1]["size"])] += round(source.growth(source.spanning[:, column]))
    return dict(sorted((+counts).items()))


def _flat(frames: Sequence[pd.DataFrame]) -> np.ndarray:
    values = np.concatenate([[], *(frame.to_numpy().ravel() for frame in frames)])
    return np.asarray(values[~np.isnan(values)])


def _mean(values: "pd.Series[float]") -> float | None:
    return float(values.mean()) if values.notna().mean() >= MIN_REPORTED_FRACTION else None


def _finer_mean(replies_ms: "pd.Series[float]", metrics_ms: float | None) -> float | None:
    """The mean of the replies, unless they were cut to whole milliseconds and the metrics have the exact figure."""
    mean_ms = _mean(replies_ms)
    return metrics_ms if mean_ms is None or (metrics_ms is not None and not (replies_ms % 1).any()) else mean_ms
