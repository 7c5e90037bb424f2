"""Batch statistics for a server without a batch log, from its metrics and from the figures in its replies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.abandonment import Unknown, abandoned_in
from harness.analysis.scrapes import Source, counted, flattened, mean_over_steps, sampled, sources_of
from harness.servers.metrics_table import SIZE_COUNT, Field, Formula, MetricsTable, Selector
from harness.store.histogram import exact_percentile
from harness.store.records import GAVE_UP
from harness.store.result import BatchStatistics, Problem, ReportedSplit
from harness.store.trial import Trial

MIN_REPORTED_FRACTION = 0.95
"""The fraction of replies that must report a figure for their mean to represent all replies."""
MEANS_OVER_STEPS = ("mean_size", "acceptance_length")


def server_statistics(trials: Sequence[Trial], succeeded: pd.DataFrame) -> BatchStatistics | None:
    """Figures from replies override those from metrics, because they describe only the measured requests."""
    statistics = metrics_statistics(trials) or BatchStatistics(source="replies")
    statistics.queue_ms = _finer_mean(succeeded.server_queue_ms, statistics.queue_ms)
    statistics.compute_ms = _finer_mean(succeeded.server_compute_ms, statistics.compute_ms)
    cached = _mean(succeeded.cached_tokens)
    prompt_tokens = _mean(succeeded.prompt_tokens)
    if cached is not None and prompt_tokens:
        statistics.prefix_cache_hit_fraction = cached / prompt_tokens
    return None if statistics == BatchStatistics(source="replies") else statistics


def reported_split(slowest: pd.DataFrame) -> ReportedSplit | None:
    """Split the slowest requests' latency by the times in their replies.

    Return None if those exceed the measured latency, as when a reply sums the times of several inputs.
    """
    queue_ms = _mean(slowest.server_queue_ms)
    compute_ms = _mean(slowest.server_compute_ms)
    if queue_ms is None and compute_ms is None:
        return None
    latency_ms = float(slowest.latency_ms.mean())
    other_ms = latency_ms - (queue_ms or 0) - (compute_ms or 0)
    return ReportedSplit(queue_ms, compute_ms, max(0, other_ms)) if other_ms > -0.02 * latency_ms else None


def metrics_problems(trial: Trial) -> Iterator[Problem]:
    sources = sources_of(trial)
    scrapes = trial.info.scrapes
    if scrapes and scrapes.failed:
        cause = f"{scrapes.failed} of {scrapes.tried} scrapes of its metrics failed"
        if sources and all(source.spans_window and source.samples_window for source in sources):
            yield Problem("metrics_gap", f"{cause}, but the others cover the window")
        else:
            yield Problem("metrics_gap", f"{cause}, so the figures that needed them are left out")
    others = [model for source in sources for model in source.other_models]
    if others:
        cause = f"its metrics name {', '.join(dict.fromkeys(others[:3]))}, and not the model under load"
        remedy = "give the right --metrics-url or --model or, for an alias, a --metrics-table with an empty model_label"
        yield Problem("metrics_other_model", f"{cause}, so they are not used: {remedy}")
    if not all(source.is_one_server for source in sources):
        cause = "its counters went up and down, as with several replicas behind one address"
        yield Problem("metrics_unstable", f"{cause}, so its metrics are not used: give each replica's --metrics-url")
    elif not all(source.unbroken.all() for source in sources):
        cause = "its counters were reset, as by a restart"
        yield Problem("metrics_reset", f"{cause}, so its means leave out that moment, and it has no totals")
    if (trial.records.error == GAVE_UP).any():
        abandoned = abandoned_in(trial)
        if isinstance(abandoned, Unknown):
            cause = "whether it stops working for clients that have left is not known"
            yield Problem("abandoned_unknown", f"{cause}, as {abandoned.cause}")


class Figure(NamedTuple):
    """A field's value, and the formula that gave it."""

    value: float
    formula: Formula


def figure_of(field: Field, table: MetricsTable, rounds: Sequence[Sequence[Source]]) -> Figure | None:
    """Evaluate the first of the field's formulas that applies. `rounds` has the sources of each trial."""
    for formula in table.fields.get(field, ()):
        if formula.gauge:
            value = _gauge_mean(field, _samples(field, formula, rounds))
        else:
            value = counted(formula, [source for each in rounds for source in each], table.significant_digits)
        # An embedding model generates no tokens, so a batch size derived from them reads 0.
        if value is not None and (value > 0 or field not in MEANS_OVER_STEPS):
            return Figure(value, formula)
    return None


def _samples(field: Field, formula: Formula, rounds: Sequence[Sequence[Source]]) -> NDArray[np.float64]:
    frames = [frame for frame in (sampled(formula, each) for each in rounds) if frame.size]
    if field == "queue_depth":
        frames = [frame.sum(axis=1).to_frame() for frame in frames]
    return np.sort(flattened(frames))


def _gauge_mean(field: Field, samples: NDArray[np.float64]) -> float | None:
    if field in MEANS_OVER_STEPS:
        return mean_over_steps(samples)
    return float(samples.mean()) if len(samples) else None


def metrics_statistics(trials: Sequence[Trial]) -> BatchStatistics | None:
    table = next((trial.info.scrapes.table for trial in trials if trial.info.scrapes), None)
    if not table:
        return None
    rounds = list(map(sources_of, trials))

    def mean(field: Field) -> float | None:
        figure = figure_of(field, table, rounds)
        return figure.value if figure else None

    def samples(field: Field) -> NDArray[np.float64]:
        figure = figure_of(field, table, rounds)
        return _samples(field, figure.formula, rounds) if figure else np.zeros(0)

    depths = samples("queue_depth")
    kv = samples("kv_used_fraction")
    sizes = _size_counts([source for each in rounds for source in each])
    preemptions = mean("preemptions")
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
        acceptance_length=mean("acceptance_length"),
    )


def _size_counts(sources: Sequence[Source]) -> dict[int, int]:
    counts: Counter[int] = Counter()
    for source in sources:
        for column in source.columns(Selector(SIZE_COUNT)):
            if not (source.is_of_target and source.spans_window and source.unbroken.all()):
                return {}
            counts[int(source.series[column][1]["size"])] += round(source.growth(source.spanning[:, column]))
    return dict(sorted((+counts).items()))


def _mean(values: "pd.Series[float]") -> float | None:
    return float(values.mean()) if values.notna().mean() >= MIN_REPORTED_FRACTION else None


def _finer_mean(replies_ms: "pd.Series[float]", metrics_ms: float | None) -> float | None:
    """The mean of the replies, unless they were cut to whole milliseconds and the metrics have the exact figure."""
    mean_ms = _mean(replies_ms)
    if mean_ms is None:
        return metrics_ms
    are_whole = not (replies_ms % 1).any()
    return metrics_ms if are_whole and metrics_ms is not None else mean_ms
