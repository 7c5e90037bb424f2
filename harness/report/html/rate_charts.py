"""The charts of latency against a rate: a capacity search, and the settings that were tuned."""

import math
from collections.abc import Iterator, Mapping, Sequence

from harness.analysis.metric import TIMES, Metric
from harness.analysis.verdicts.rules import Clause
from harness.report.html.plotly import INK, Figure, Look, axis, label, log_axis
from harness.report.statements import was_met
from harness.report.text import number, percentile
from harness.store.records import Prediction
from harness.store.summary import Capacity


def by_rate(searches: Sequence[tuple[Capacity, Look]], clauses: Sequence[Clause]) -> Iterator[Figure]:
    limited = [clause.metric for clause in clauses if clause.metric.name in TIMES and not clause.metric.group]
    for metric in dict.fromkeys([*limited, Metric("latency", 50), Metric("latency", 99)]):
        field, statistic = f"{metric.name}_ms", str(metric).partition(".")[2].replace(".", "")
        figure = Figure(
            str(metric), {"xaxis": axis("offered, requests/s", rangemode="tozero"), "yaxis": log_axis("ms")}
        )
        for capacity, look in searches:
            for stage in ("search", "confirmation"):
                points = [
                    (point, value_ms)
                    for point in capacity.curve
                    if point.stage == stage and (value_ms := getattr(getattr(point, field), statistic, None))
                ]
                if points := sorted(points, key=lambda each: each[0].rate_rps):
                    symbols = [look.symbol if was_met(point) else f"{look.symbol}-open" for point, _ in points]
                    figure.add(
                        capacity.target,
                        look,
                        [point.rate_rps for point, _ in points],
                        [value_ms for _, value_ms in points],
                        mode="lines+markers" if stage == "search" else "markers",
                        marker={"color": look.colour, "symbol": symbols, "size": 7 if stage == "search" else 14},
                        text=[
                            f"{stage} at {point.rate_rps:g}/s: {percentile(getattr(point, field), statistic)} ms"
                            for point, _ in points
                        ],
                        hoverinfo="name+text",
                    )
        if figure.traces:
            for clause in clauses:
                if clause.metric == metric:
                    figure.add_limit(clause.text, clause.limit)
            for capacity, look in searches:
                if rate_rps := capacity.max_rps or capacity.at_least_rps:
                    figure.add_mark(capacity.target, look, rate_rps, f"{number(rate_rps)}/s")
            yield figure


def by_setting(
    predictions: Sequence[Prediction], best: str | None, clauses: Sequence[Clause], looks: Mapping[str, Look]
) -> Figure:
    """The latency shown is the first that the SLO limits."""
    limited = [each for each in clauses if each.metric.name in TIMES and str(each.metric) in predictions[0].figures]
    metric = str(limited[0].metric) if limited else "latency.p95"
    across = "rate that meets the SLO" if any(each.rate_rps for each in predictions) else "peak"
    axes = {"xaxis": axis(f"simulated {across}, requests/s", rangemode="tozero"), "yaxis": log_axis(f"{metric}, ms")}
    figure = Figure("Latency against throughput, simulated", {"height": 380, **axes})
    places = {
        each.target: (rate_rps, value_ms)
        for each in predictions
        if (rate_rps := each.rate_rps or each.figures["peak_rps"]) and (value_ms := each.figures.get(metric))
        if each.margin is not None or each.target in looks
    }

    def add(name: str, look: Look, targets: Sequence[str], size: int) -> None:
        x, y = ([places[each][side] for each in targets] for side in (0, 1))
        marker = {"color": look.colour, "symbol": look.symbol, "size": size}
        figure.add(
            name, look, x, y, mode="markers", marker=marker, text=list(map(label, targets)), hoverinfo="x+y+text"
        )

    add("simulated", Look("#b8c2cc", "circle", ""), list(places), 5)
    if steps := _frontier_steps(list(places.values())):
        figure.add(
            "frontier",
            Look(INK, "circle", ""),
            [x for x, _ in steps],
            [y for _, y in steps],
            mode="lines",
            hoverinfo="skip",
        )
    for target in filter(places.__contains__, looks):
        add(target, looks[target], [target], 12)
    if best in places:
        add("chosen", Look(INK, "circle-open", ""), [best], 22)
        figure.traces[-1] |= {"mode": "markers+text", "text": ["chosen"], "textposition": "bottom center"}
    for clause in limited[:1]:
        figure.add_limit(clause.text, clause.limit)
    return figure


def _frontier_steps(places: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """For each rate from 0, the lowest latency of a setting that reaches it."""
    corners, lowest_ms = [], math.inf
    for rate_rps, value_ms in sorted(places, key=lambda each: (-each[0], each[1])):
        if value_ms < lowest_ms:
            corners += [(rate_rps, lowest_ms)] * math.isfinite(lowest_ms) + [(rate_rps, value_ms)]
            lowest_ms = value_ms
    return [*corners, (0, lowest_ms)] if corners else []
