"""The charts of speed against a rate: a capacity search, the settings that were tuned, and a sweep."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from harness.analysis.metric import TIMES, Metric
from harness.analysis.verdicts.rules import Clause
from harness.analysis.verdicts.sweep_points import pace_of
from harness.report import checks, recovery, sweep
from harness.report.html.check_charts import value_axis
from harness.report.html.plotly import GREY, INK, Figure, Look, Point, axis_from_zero, log_axis
from harness.report.statements import was_met
from harness.report.text import Table, number, rate
from harness.store.manifest import Prediction
from harness.store.summary import Capacity, CurvePoint, SweepPoint

MAX_SWEEP_CHARTS = 12


def by_rate(searches: Sequence[Capacity], clauses: Sequence[Clause], looks: Mapping[str, Look]) -> Iterator[Figure]:
    """A chart for each metric of the SLO, with the figures that its clause counts. If none is a time, add latency."""
    rate_axis = axis_from_zero(f"offered, {recovery.unit_of(searches[0])} a second")
    metrics = [clause.metric for clause in clauses]
    if not any(metric.name in TIMES for metric in metrics):
        metrics += [Metric("latency", 50), Metric("latency", 99)]
    for metric in dict.fromkeys(metrics):
        figure = Figure(str(metric), rate_axis, value_axis(metric))
        for capacity in searches:
            _add_search(figure, capacity, metric, looks[capacity.target])
        if not figure.traces:
            continue
        for clause in clauses:
            if clause.metric == metric:
                figure.add_limit(clause.text, clause.limit)
        for capacity in searches:
            if rate_rps := capacity.max_rps or capacity.at_least_rps:
                figure.add_mark(capacity.target, looks[capacity.target], rate_rps, f"{rate(rate_rps)}/s", height=0.1)
            if rate_rps := capacity.recovers_at_rps:
                text = f"recovers at {rate(rate_rps)}/s"
                figure.add_mark(capacity.target, looks[capacity.target], rate_rps, text, height=0.25)
        yield figure


def _add_search(figure: Figure, capacity: Capacity, metric: Metric, look: Look) -> None:
    for stage, mode, size in (("search", "lines+markers", 7), ("confirmation", "markers", 14)):
        points, symbols, hover = [], [], []
        for each in sorted(capacity.curve, key=lambda each: each.rate_rps):
            value = _figure_at(each, metric)
            if each.stage == stage and value is not None:
                points.append((each.rate_rps, value))
                symbols.append(look.symbol if was_met(each) else f"{look.symbol}-open")
                hover.append(f"{stage} at {each.rate_rps:g}/s: {checks.figure(value, _unit_of(metric))}")
        if points:
            figure.add(capacity.target, look, points, hover=hover, mode=mode, marker={"symbol": symbols, "size": size})


def _figure_at(point: CurvePoint, metric: Metric) -> float | None:
    if str(metric) in point.figures:
        return point.figures[str(metric)]
    usual = {"latency.p50": point.latency_ms.p50, "latency.p99": point.latency_ms.p99} if point.latency_ms else {}
    return usual.get(str(metric))


def _unit_of(metric: Metric) -> str:
    if metric.name in TIMES:
        return "ms"
    return "per_s" if metric.higher_is_better else "fraction"


def spikes_tried(capacity: Capacity) -> Table:
    """What is behind the rate from which the target recovers."""
    return Table.of(
        {
            "steady rate\na second": rate(each.rate_rps),
            "spike\na second": rate(each.spike_rps),
            "spike\nlength, s": number(each.spike_s),
            "watched\nfor, s": number(each.watched_s),
            "goodput back\nafter, s": number(each.recovery_s),
            "outcome": each.outcome.replace("_", " "),
        }
        for each in (capacity.recovery.trials if capacity.recovery else [])
    )


def by_setting(
    predictions: Sequence[Prediction], best: str | None, clauses: Sequence[Clause], looks: Mapping[str, Look]
) -> Figure:
    """The latency shown is the first that the SLO limits."""
    limited = [each for each in clauses if each.metric.name in TIMES and str(each.metric) in predictions[0].figures]
    metric = str(limited[0].metric) if limited else "latency.p95"
    across = "rate that meets the SLO" if any(each.rate_rps for each in predictions) else "peak"
    rate_axis = axis_from_zero(f"simulated {across}, requests/s")
    figure = Figure("Latency against throughput, simulated", rate_axis, log_axis(f"{metric}, ms"), height=380)
    places = {
        each.target: (rate_rps, value_ms)
        for each in predictions
        if (rate_rps := each.rate_rps or each.figures["peak_rps"]) and (value_ms := each.figures.get(metric))
        if each.margin is not None or each.target in looks
    }

    def add(name: str, look: Look, targets: Sequence[str], size: int) -> None:
        hover = [f"{each}: {number(places[each][1])} ms, {rate(places[each][0])}/s" for each in targets]
        figure.add(name, look, [places[each] for each in targets], hover=hover, mode="markers", marker={"size": size})

    add("simulated", Look(GREY), list(places), 5)
    if places:
        figure.add("frontier", Look(INK), _frontier_steps(places.values()), hover=False, mode="lines")
    for target in filter(places.__contains__, looks):
        add(target, looks[target], [target], 12)
    if best in places:
        add("chosen", Look(INK, "circle-open"), [best], 22)
        figure.traces[-1] |= {"mode": "markers+text", "text": ["chosen"], "textposition": "bottom center"}
    if limited:
        figure.add_limit(limited[0].text, limited[0].limit)
    return figure


def _frontier_steps(places: Iterable[tuple[float, float]]) -> Iterator[Point]:
    """For each rate from 0, the lowest latency of a setting that reaches it."""
    lowest_ms = math.inf
    for rate_rps, value_ms in sorted(places, key=lambda each: (-each[0], each[1])):
        if value_ms < lowest_ms:
            if math.isfinite(lowest_ms):
                yield rate_rps, lowest_ms
            yield rate_rps, value_ms
            lowest_ms = value_ms
    yield 0, lowest_ms


def of_sweep(points: Sequence[SweepPoint], looks: Mapping[str, Look]) -> Iterator[Figure]:
    """Each user's speed against the total throughput, in one chart for each combination of lengths."""
    drawn = [each for each in points if each.status in ("measured", "overloaded") and each.latency_ms]
    for sizes, own in list(sweep.by_lengths(drawn).items())[:MAX_SWEEP_CHARTS]:
        yield _sweep_figure(", ".join(f"{size} tokens" for size in sizes) or "Throughput against speed", own, looks)


def _sweep_figure(title: str, points: Sequence[SweepPoint], looks: Mapping[str, Look]) -> Figure:
    """Each point is labelled with its concurrency or rate."""
    has_tokens = all(each.output_tokens_per_s and each.tokens_per_s_per_user for each in points)

    def places(some: Iterable[SweepPoint]) -> list[Point]:
        if has_tokens:
            return [(each.tokens_per_s_per_user, each.output_tokens_per_s) for each in some]
        return [(each.latency_ms.mean, each.throughput_rps) for each in some if each.latency_ms]

    xaxis = axis_from_zero("tokens a second per user" if has_tokens else "mean latency, ms")
    yaxis = axis_from_zero("total tokens a second" if has_tokens else "requests a second")
    figure = Figure(title, xaxis, yaxis, height=360)
    frontier = sorted((each for each in points if each.on_frontier), key=sweep.total_speed)
    figure.add("frontier", Look("#C5CBD3"), places(frontier), hover=False, mode="lines", line={"width": 7})
    for target, look in looks.items():
        own = [each for each in points if each.target == target]
        texts = [f" {pace_of(each.point):g}" + (" !" if each.status == "overloaded" else "") for each in own]
        symbols = [f"{look.symbol}-open" if each.meets_slo is False else look.symbol for each in own]
        marker = {"size": 10, "symbol": symbols, "line": {"width": 1.5, "color": look.colour}}
        shown = {"mode": "lines+markers+text", "text": texts, "textposition": "top right"}
        figure.add(target, look, places(own), hover=[each.profile for each in own], marker=marker, **shown)
    best = places(each for each in points if each.is_best)
    ring = {"size": 20, "line": {"width": 2}}
    figure.add("best under the SLO", Look(INK, "circle-open"), best, hover=False, mode="markers", marker=ring)
    return figure
