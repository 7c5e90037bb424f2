"""The charts of distributions on one profile: latency, batches and groups."""

from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest
from typing import NamedTuple

import numpy as np

from harness.analysis.evidence import Evidence
from harness.analysis.metric import TIMES, Metric
from harness.analysis.verdicts.rules import Clause
from harness.report import replicas
from harness.report.html.plotly import INK, Figure, Json, Look, axis, axis_from_zero, label, log_axis, look_of
from harness.report.text import FEW_BEYOND, number
from harness.stats.intervals import Sample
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
PERCENT_TICKS = {2: "50%", 10: "90%", 100: "99%", 1000: "99.9%", 10_000: "99.99%", 100_000: "99.999%"}
GROUP_TITLES = {"tenant": "By tenant", "length": "By length class", "model": "By model", "phase": "By phase"}
MAX_GROUPS = 16


class Series(NamedTuple):
    result: Result
    evidence: Evidence
    look: Look


def by_percentile(targets: Sequence[Series], clauses: Sequence[Clause]) -> Iterator[Figure]:
    percent_axis = log_axis("percentile", tickvals=list(PERCENT_TICKS), ticktext=list(PERCENT_TICKS.values()))
    for name in TIMES:
        figure = Figure(TITLES[name], percent_axis, log_axis("ms"))
        for result, evidence, look in targets:
            successes = Metric(name, counts_failures=False)
            ordered_ms = np.sort(np.concatenate([successes.sample(trial) for trial in evidence.timed]))
            _add_percentiles(figure, result.target, look, ordered_ms)
        if figure.traces:
            for clause in clauses:
                if clause.metric.name == name and clause.metric.percent and not clause.metric.group:
                    figure.add_limit(clause.text, clause.limit)
                    crossing = (100 / (100 - clause.metric.percent), clause.limit)
                    figure.add(clause.text, Look(INK, "x-thin-open"), [crossing], hover=False)
            yield figure


def _add_percentiles(figure: Figure, target: str, look: Look, ordered_ms: Sample) -> None:
    """The line is solid as far as enough samples lie beyond it, and dotted from there."""
    ranks = [(percent, at) for percent in sorted({50, *PERCENTS}) if (at := rank(percent, len(ordered_ms)))]
    firm = sum(len(ordered_ms) - at >= FEW_BEYOND for _, at in ranks)
    for part, dash, mode in [(ranks[:firm], "solid", "lines+markers"), (ranks[max(0, firm - 1) :], "dot", "lines")]:
        if len(part) > 1:
            points = [(100 / (100 - percent), ordered_ms[at - 1]) for percent, at in part]
            hover = [f"p{percent:g}: {number(ordered_ms[at - 1])} ms" for percent, at in part]
            marker = {"size": 7, "maxdisplayed": 4}
            figure.add(target, look, points, hover=hover, mode=mode, line={"dash": dash}, marker=marker)


def by_batch_size(targets: Sequence[Series]) -> Iterator[Figure]:
    largest = max((max(each.result.batches.size_counts or [1]) for each in targets if each.result.batches), default=1)
    slots_axis = _size_axis(largest, "batch size, with idle slots")
    sizes = Figure("Batch sizes", _size_axis(largest), axis_from_zero("share of batches", tickformat=".0%"))
    times = Figure("Batch time by size: median and quartiles", slots_axis, axis_from_zero("ms"))
    for result, evidence, look in targets:
        if counts := result.batches and result.batches.size_counts:
            # Plot the sizes next to each observed one too, so that the line drops to 0 at sizes that never ran.
            seen = sorted({min(max(size + step, 1), max(counts)) for size in counts for step in (-1, 0, 1)})
            sizes.add(result.target, look, [(size, counts.get(size, 0) / sum(counts.values())) for size in seen])
        if (batches := evidence.batches) is not None:
            grouped = batches.duration_ms.groupby(batches.slots)
            low, median, high = (grouped.quantile(each) for each in (0.25, 0.5, 0.75))
            bars = {"array": (high - median).round(3).tolist(), "arrayminus": (median - low).round(3).tolist()}
            times.add(result.target, look, median.items(), error_y=bars | {"thickness": 1, "width": 0})
    return (figure for figure in (sizes, times) if figure.traces)


def curve_name(curve: Curve) -> str:
    return f"replica {curve.replica} of {curve.target}" if curve.replica else curve.target


def curve_looks(curves: Sequence[Curve], looks: Mapping[str, Look]) -> dict[str, Look]:
    """The look of each curve that has a line. Replicas take the looks that follow those of the targets."""
    drawn = [each for each in curves if each.step_ms]
    own = {each.target: looks[each.target] for each in drawn if not each.replica}
    of_replicas = [curve_name(each) for each in drawn if each.replica]
    return own | {name: look_of(place) for place, name in enumerate(of_replicas, len(looks))}


def by_cost(curves: Sequence[Curve], looks: Mapping[str, Look]) -> Iterator[Figure]:
    """Steps and whole calls are different work, so they never share a chart."""
    for streams, title in ((True, "Step time by batch size"), (False, "Call time by batch size")):
        drawn = {curve_name(each): each.step_ms for each in curves if each.step_ms and each.streams == streams}
        if drawn:
            yield _times_by_size(title, drawn, curve_looks(curves, looks))


def by_replica(result: Result, looks: Mapping[str, Look]) -> tuple[Figure, dict[str, Look]] | None:
    """The replicas' cost curves under the traffic, and their looks. One curve alone would compare nothing."""
    drawn = {f"replica {each.name}": each.step_ms for each in replicas.shown(result) if each.step_ms}
    if len(drawn) < 2:
        return None
    own_looks = {name: look_of(place) for place, name in enumerate(drawn, len(looks))}
    title = "Step time by batch size, estimated" if result.timing else "Step time by batch size"
    return _times_by_size(title, drawn, own_looks), own_looks


def _times_by_size(title: str, lines: Mapping[str, Mapping[int, float]], looks: Mapping[str, Look]) -> Figure:
    figure = Figure(title, _size_axis(max(max(times_ms) for times_ms in lines.values())), axis_from_zero("ms"))
    for name, times_ms in lines.items():
        points = sorted(times_ms.items())
        hover = [f"batch of {size}: {number(time_ms)} ms" for size, time_ms in points]
        figure.add(name, looks[name], points, hover=hover)
    return figure


def _size_axis(largest: int, title: str = "batch size, requests") -> Json:
    return axis_from_zero(title, dtick=1) if largest <= 10 else axis_from_zero(title)


def by_group(targets: Sequence[Series]) -> Iterator[Figure]:
    for by, title in GROUP_TITLES.items():
        counts = {each.name: each.requests.scheduled for own in targets for each in own.result.groups if each.by == by}
        if not counts:
            continue
        names = sorted(nlargest(MAX_GROUPS, counts, key=counts.__getitem__))
        ticks: Json = {"tickvals": list(range(len(names))), "ticktext": [label(name[:30]) for name in names]}
        name_axis = axis(range=[-0.5, len(names) - 0.5], showgrid=False, **ticks)
        figure = Figure(f"{title}: median, with a line up to p90", name_axis, log_axis("latency, ms"))
        for position, (result, _, look) in enumerate(targets):
            shift = 0.6 * ((position + 0.5) / len(targets) - 0.5)
            points, rises_ms = [], []
            for each in result.groups:
                if each.by == by and each.name in names and (times := each.latency_ms) and times.p50:
                    points.append((names.index(each.name) + shift, times.p50))
                    rises_ms.append((times.p90 or times.p50) - times.p50)
            bars = {"array": rises_ms, "arrayminus": [0] * len(points), "width": 3}
            style: Json = {"mode": "markers", "marker": {"size": 10}}
            figure.add(result.target, look, points, error_y=bars, **style)
        yield figure
