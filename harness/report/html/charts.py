"""The charts of distributions on one profile: latency, batches and groups."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.evidence import Evidence
from harness.analysis.metric import TIMES, Metric
from harness.analysis.verdicts.rules import Clause
from harness.report.html.plotly import INK, Figure, Json, Look, axis, label, log_axis
from harness.report.text import FEW_BEYOND, number
from harness.store.histogram import rank
from harness.store.result import Result
from harness.store.summary import Curve

TITLES = {
    "latency": "Latency",
    "ttft": "Time to first token (TTFT)",
    "tpot": "Time per output token (TPOT)",
    "itl": "Gap between chunks (ITL)",
}
PERCENTS = [round(100 - 100 / 10 ** (step / 12), 3) for step in range(1, 61)]
MAX_GROUPS = 12


class Series(NamedTuple):
    result: Result
    evidence: Evidence
    look: Look


def by_percentile(targets: Sequence[Series], clauses: Sequence[Clause]) -> Iterator[Figure]:
    for name in TIMES:
        ticks = {
            "tickvals": [2, *(10**n for n in range(1, 6))],
            "ticktext": ["50%", "90%", "99%", "99.9%", "99.99%", "99.999%"],
        }
        figure = Figure(TITLES[name], {"xaxis": axis("percentile", type="log", **ticks), "yaxis": log_axis("ms")})
        for result, evidence, look in targets:
            ordered = np.concatenate([Metric(name, counts_failures=False).sample(trial) for trial in evidence.timed])
            ordered.sort()
            points = [(percent, at) for percent in sorted({50, *PERCENTS}) if (at := rank(percent, len(ordered)))]
            firm = sum(len(ordered) - at >= FEW_BEYOND for _, at in points)
            for part, dash in ((points[:firm], "solid"), (points[max(0, firm - 1) :], "dot")):
                if len(part) > 1:
                    hover = [f"p{percent:g}: {number(ordered[at - 1])} ms" for percent, at in part]
                    x, y = [100 / (100 - percent) for percent, _ in part], [ordered[at - 1] for _, at in part]
                    marker = {"color": look.colour, "symbol": look.symbol, "size": 7, "maxdisplayed": 4}
                    figure.add(
                        result.target,
                        look,
                        x,
                        y,
                        dash,
                        text=hover,
                        hoverinfo="name+text",
                        marker=marker,
                        mode="lines" if dash == "dot" else "lines+markers",
                    )
        if figure.traces:
            for clause in clauses:
                if clause.metric.name == name and clause.metric.percent and not clause.metric.group:
                    figure.add_limit(clause.text, clause.limit)
                    x = [100 / (100 - clause.metric.percent)]
                    figure.add(clause.text, Look(INK, "x-thin-open", ""), x, [clause.limit], hoverinfo="name")
            yield figure


def by_batch_size(targets: Sequence[Series]) -> Iterator[Figure]:
    largest = max((max(each.result.batches.size_counts or [1]) for each in targets if each.result.batches), default=1)
    size_axis = axis("batch size, requests", rangemode="tozero", **({"dtick": 1} if largest <= 10 else {}))
    sizes = Figure(
        "Batch sizes", {"xaxis": size_axis, "yaxis": axis("share of batches", tickformat=".0%", rangemode="tozero")}
    )
    times = Figure(
        "Batch time by size: median and quartiles",
        {
            "xaxis": size_axis | {"title": {"text": "batch size, with idle slots"}},
            "yaxis": axis("ms", rangemode="tozero"),
        },
    )
    for result, evidence, look in targets:
        if counts := result.batches and result.batches.size_counts:
            # Plot the sizes next to each observed one too, so that the line drops to 0 at sizes that never ran.
            seen = sorted({min(max(size + step, 1), max(counts)) for size in counts for step in (-1, 0, 1)})
            sizes.add(result.target, look, seen, [counts.get(size, 0) / sum(counts.values()) for size in seen])
        if (batches := evidence.batches) is not None:
            grouped = batches.duration_ms.groupby(batches.slots)
            low, median, high = (grouped.quantile(each) for each in (0.25, 0.5, 0.75))
            bars = {"array": (high - median).round(3).tolist(), "arrayminus": (median - low).round(3).tolist()}
            times.add(
                result.target,
                look,
                median.index,
                median,
                error_y=bars | {"color": look.colour, "thickness": 1, "width": 0},
            )
    return (figure for figure in (sizes, times) if figure.traces)


def by_cost(curves: Sequence[Curve], looks: Mapping[str, Look]) -> Iterator[Figure]:
    """Steps and whole calls are different work, so they never share a chart."""
    for streams, title in ((True, "Step time by batch size"), (False, "Call time by batch size")):
        drawn = {each.target: each.step_ms for each in curves if each.step_ms and each.streams == streams}
        if not drawn:
            continue
        largest = max(max(step_ms) for step_ms in drawn.values())
        ticks = [2**power for power in range(largest.bit_length() + 1)]
        size_axis = log_axis("batch size, requests", tickvals=ticks, ticktext=list(map(str, ticks)))
        figure = Figure(title, {"xaxis": size_axis, "yaxis": axis("ms", rangemode="tozero")})
        for target, step_ms in drawn.items():
            sizes = sorted(step_ms)
            figure.add(target, looks[target], sizes, [step_ms[size] for size in sizes], hoverinfo="name+x+y")
        yield figure


def by_group(targets: Sequence[Series]) -> Iterator[Figure]:
    for by, title in (("length", "By length class"), ("model", "By model"), ("phase", "By phase")):
        counts = pd.Series(
            {group.name: group.requests.scheduled for each in targets for group in each.result.groups if group.by == by}
        )
        if counts.empty:
            continue
        names = sorted(counts.nlargest(MAX_GROUPS).index)
        ticks: Json = {
            "tickvals": list(range(len(names))),
            "ticktext": [label(name[:30]) for name in names],
            "showgrid": False,
        }
        figure = Figure(
            f"{title}: median, with a line up to p90",
            {"xaxis": axis(range=[-0.5, len(names) - 0.5], **ticks), "yaxis": log_axis("latency, ms")},
        )
        for position, (result, _, look) in enumerate(targets):
            found = [
                (names.index(each.name), times.p50, times.p90 or times.p50)
                for each in result.groups
                if each.by == by and each.name in names and (times := each.latency_ms) and times.p50
            ]
            shift = 0.6 * ((position + 0.5) / len(targets) - 0.5)
            bars = {
                "array": [p90 - p50 for _, p50, p90 in found],
                "arrayminus": [0] * len(found),
                "color": look.colour,
                "width": 3,
            }
            marker = {"color": look.colour, "symbol": look.symbol, "size": 10}
            figure.add(
                result.target,
                look,
                [at + shift for at, _, _ in found],
                [p50 for _, p50, _ in found],
                mode="markers",
                marker=marker,
                error_y=bars,
                hoverinfo="name+y",
            )
        yield figure
