"""The chart of a run over time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.evidence import Evidence
from harness.analysis.timeline import TIME_COLUMNS, over_the_run
from harness.report.html.charts import Series
from harness.report.html.plotly import INK, Figure, Json, Look, axis, axis_from_zero, log_axis
from harness.store.result import TimeWindow

ROWS = {
    "offered_rps": "Offered, requests/s",
    "attempts_rps": "Sent, with retries, attempts/s",
    "latency_ms": "Latency p95, ms",
    "ttft_ms": "TTFT p95, ms",
    "tpot_ms": "TPOT p95, ms",
    "failed_rps": "Failed, requests/s",
    "queue_depth": "Queue depth, requests",
    "mean_size": "Mean batch size, requests",
    "kv_used_fraction": "KV cache in use",
    "gpu_fraction": "GPU in use",
}
FROM_RECORDS = ("attempts_rps", *TIME_COLUMNS, "failed_rps")
"""These need nothing from the server, so they are absent only if there was nothing to show."""
WINDOW_FIGURES: dict[str, Callable[[TimeWindow], float | None]] = {
    "latency.p50, ms": lambda each: each.latency_ms.p50 if each.latency_ms else None,
    "latency.p99, ms": lambda each: each.latency_ms.p99 if each.latency_ms else None,
    "ttft.p99, ms": lambda each: each.ttft_ms.p99 if each.ttft_ms else None,
    "Failed requests": lambda each: each.requests.faults,
    "The server's memory, MiB": lambda each: each.server_memory_bytes and each.server_memory_bytes / 2**20,
}
MAX_SHAPES = 200
HEADING = {"xref": "paper", "yref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
ACROSS = {"xref": "x", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
BOUNDARY = ACROSS | {"type": "line", "line": {"color": "#9aa5b1", "width": 1, "dash": "dot"}}
SPIKE = ACROSS | {"type": "rect", "fillcolor": "#fdf0d5", "line": {"width": 0}}


def time_axis(evidence: Evidence, **more: Any) -> Json:
    title = "seconds, with the rounds end to end" if len(evidence.rounds) > 1 else "seconds"
    return axis(title, range=[0, evidence.offsets_s[-1]], showgrid=False, **more)


def by_time(targets: Sequence[Series]) -> tuple[Figure, list[str]]:
    """Return the chart, and the names of the rows that have no data."""
    tables = []
    for result, evidence, _ in targets:
        tables.append(over_the_run(evidence, has_sizes=bool(result.batches and result.batches.mean_size)))
    rows = [row for row in ROWS if any(_has_row(table, row) for table in tables)]
    longest = max((each.evidence for each in targets), key=lambda each: each.offsets_s[-1])
    xaxis = time_axis(longest, anchor=f"y{len(rows)}")
    shapes = list(islice(_shading([each.evidence for each in targets]), MAX_SHAPES))
    figure = Figure("", xaxis, axis(), height=70 + 110 * len(rows), hovermode="x", annotations=[], shapes=shapes)
    for position, row in enumerate(rows, 1):
        top = 1 - (position - 0.78) / len(rows)
        suffix = position if position > 1 else ""
        figure.layout[f"yaxis{suffix}"] = _row_axis(row, domain=[1 - position / len(rows), top], nticks=4)
        figure.layout["annotations"].append(HEADING | {"text": f"<b>{ROWS[row]}</b>", "y": top})
        if row == "offered_rps" and all(table[row].equals(tables[0][row]) for table in tables):
            figure.add("every target", Look(INK), tables[0][row].items(), mode="lines", line={"width": 1})
            continue
        for (result, evidence, look), table in zip(targets, tables, strict=True):
            if row in table:
                is_sampled = row == "gpu_fraction" or (evidence.batches is None and row not in FROM_RECORDS)
                known = table[row].dropna() if is_sampled else table[row]
                style: Json = {"line": {"width": 1.25}, "marker": {"size": 6, "maxdisplayed": 6}}
                figure.add(result.target, look, known.items(), yaxis=f"y{suffix}", **style)
    return figure, [ROWS[row].partition(",")[0] for row in ROWS if row not in (*rows, *FROM_RECORDS)]


def _has_row(table: pd.DataFrame, row: str) -> bool:
    return row in table and (row != "failed_rps" or bool(table[row].any()))


def _row_axis(row: str, **place: Any) -> Json:
    if row in TIME_COLUMNS:
        return log_axis(**place)
    return axis(tickformat=".0%", range=[0, 1.05], **place) if row.endswith("fraction") else axis_from_zero(**place)


def by_window(targets: Sequence[Series]) -> Iterator[Figure]:
    """A long trial's figures in each of its windows. The rounds are laid end to end."""
    for title, value_of in WINDOW_FIGURES.items():
        figure = Figure(title, axis_from_zero("minutes"), axis_from_zero(), height=240)
        for result, _, look in targets:
            values = list(map(value_of, result.windows))
            if any(values):
                starts_s, ends_s = np.array([(each.start_s, each.end_s) for each in result.windows]).T
                earlier_rounds_s = np.where(starts_s == 0, np.r_[0, ends_s[:-1]], 0).cumsum()
                middles_min = (earlier_rounds_s + (starts_s + ends_s) / 2) / 60
                figure.add(result.target, look, zip(middles_min, values, strict=True))
        if figure.traces:
            yield figure


def _shading(all_evidence: Sequence[Evidence]) -> Iterator[Json]:
    """Yield shapes for the round boundaries and the spikes, where they fall at the same times for all targets."""
    first = max(all_evidence, key=lambda each: len(each.rounds))
    spikes = first.rounds[0].info.spikes
    if all(np.allclose(each.offsets_s, first.offsets_s[: len(each.offsets_s)]) for each in all_evidence):
        spans = list(pairwise(first.offsets_s))
    elif spikes and not any(round(at_s / spikes.every_s, 6) % 1 for each in all_evidence for at_s in each.offsets_s):
        spans = [(0.0, max(each.offsets_s[-1] for each in all_evidence))]
    else:
        return
    for start_s, end_s in spans:
        if start_s:
            yield BOUNDARY | {"x0": start_s, "x1": start_s}
        if spikes:
            for cycle in range(min(MAX_SHAPES, math.ceil((end_s - start_s - spikes.start_s) / spikes.every_s))):
                at_s = start_s + spikes.start_s + cycle * spikes.every_s
                yield SPIKE | {"x0": at_s, "x1": min(end_s, at_s + spikes.length_s)}
