"""A long trial over time: its figures in equal windows, the SLO in each, and the figures that keep rising."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.result import counts_of, distribution
from harness.analysis.throughput import lies_in
from harness.analysis.timeline import over_the_run
from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.windows import judged_windows, window_spans
from harness.stats.intervals import finite
from harness.store.records import Window
from harness.store.result import Drift, TimeWindow

MIN_WINDOWS = 8
MIN_Z = 2.4
"""A drift needs this score in the Mann-Kendall test of a trend."""
LOAD_CHANGE = 0.1
DRIFTS: dict[str, tuple[Callable[[TimeWindow], float | None], float, float]] = {
    "latency.p50": (lambda each: each.latency_ms.p50 if each.latency_ms else None, 1.1, 0),
    "latency.p99": (lambda each: each.latency_ms.p99 if each.latency_ms else None, 1.25, 0),
    "ttft.p50": (lambda each: each.ttft_ms.p50 if each.ttft_ms else None, 1.1, 0),
    "error_rate": (lambda each: each.requests.faults / max(1, each.requests.scheduled), 1, 0.002),
    "kv_used_fraction": (lambda each: each.kv_used_fraction, 1, 0.05),
    "server_memory_bytes": (lambda each: each.server_memory_bytes, 1.05, 0),
}
"""Each figure, and the factor and the amount by which it must rise to matter."""


def windows_of(trial: Digest, clauses: Sequence[Clause], window_s: float | None) -> list[TimeWindow]:
    if not (spans := window_spans(trial.info, window_s)):
        return []

    def median(values: "pd.Series[float]", span: Window) -> float | None:
        return finite(values[lies_in(values.index.to_series(), span)].median())

    kv_used = over_the_run(Evidence([trial])).get("kv_used_fraction", pd.Series(index=[], dtype=float))
    memory = pd.Series(dict(trial.info.server_memory), dtype=float)
    judged = {clause.text: list(judged_windows(clause, clauses, trial, spans)) for clause in clauses}
    return [
        TimeWindow(
            round=trial.info.round,
            start_s=span.start_s,
            end_s=span.end_s,
            **window_figures(trial, span),
            kv_used_fraction=median(kv_used, span),
            server_memory_bytes=median(memory, span),
            missed=[text for text, windows in judged.items() if windows[number].state == "missed"],
        )
        for number, span in enumerate(spans)
    ]


def window_figures(trial: Digest, span: Window) -> dict[str, Any]:
    """The fields of a `TimeWindow` that follow from its requests alone."""
    own = trial.measured.loc[lies_in(trial.measured.due_s, span), ["ok", "is_meant_refusal", "latency_ms", "ttft_ms"]]
    return {
        "requests": counts_of(own),
        "latency_ms": distribution([own.latency_ms[own.ok]]),
        "ttft_ms": distribution([own.ttft_ms[own.ok]]),
    }


def drifts(trial: Digest, windows: Sequence[TimeWindow]) -> Iterator[Drift]:
    """Under a load that itself rises, a rising figure is no drift."""
    loads = [float(each.requests.scheduled) for each in windows]
    if not trial.info.concurrency and _rise(loads, 1 + LOAD_CHANGE, 0):
        return
    for name, (figure_of, factor, amount) in DRIFTS.items():
        values = [value for value in map(figure_of, windows) if value is not None]
        if levels := _rise(values, factor, amount):
            yield Drift(name, trial.info.round, *levels)


def _rise(values: Sequence[float], factor: float, amount: float) -> tuple[float, float] | None:
    count = len(values)
    if count < MIN_WINDOWS:
        return None
    score = np.triu(np.sign(np.subtract.outer(values, values).T)).sum()
    ties = np.unique(values, return_counts=True)[1]
    variance = (count * (count - 1) * (2 * count + 5) - (ties * (ties - 1) * (2 * ties + 5)).sum()) / 18
    first = float(np.median(values[: count // 4]))
    last = float(np.median(values[-(count // 4) :]))
    return (first, last) if score > MIN_Z * math.sqrt(variance) and last > factor * first + amount else None
