"""The charts of a search: for the highest rate, or for the best setting."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from harness.analysis.metric import TIMES, Metric
from harness.analysis.verdicts.rules import Clause
from harness.report.html.colours import Look
from harness.report.html.plotly import INK, Figure, axis, label, log_axis
from harness.report.text import percentile
from harness.results.simulation import Prediction
from harness.results.summary import Capacity


def by_rate(searches: Sequence[tuple[Capacity, Look]], clauses: Sequence[Clause]) -> Iterator[Figure]:
    limited = [clause.metric for clause in clauses if clause.metric.name in TIMES and not clause.metric.group]
    for metric in dict.fromkeys([*limited, Metric("latency", 50), Metric("latency", 99)]):
        field, statistic = f"{metric.name}_ms", str(metric).partition(".")[2].replace(".", "")
        figure = Figure(str(metric), {"xaxis": axis("served, requests/s", rangemode="tozero"), "yaxis": log_axis("ms")})
        for capacity, look in searches:
            for stage in ("search", "confirmation"):
                points = [
                    (point, value_ms)
                    for point in capacity.curve
                    if point.stage == stage and (value_ms := getattr(getattr(point, field), statistic, None))
                ]
                if points:
                    symbols = [look.symbol + "-open" * bool(point.missed) for point, _ in points]
                    figure.add(
                        capacity.target,
                        look,
                        [point.throughput_rps for point, _ in points],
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
            yield figure


def by_setting(predictions: Sequence[Prediction], frontier: Sequence[Prediction], looks: Mapping[str, Look]) -> Figure:
    across = "rate that meets the SLO" if any(each.rate_rps for each in predictions) else "peak"
    layout = {
        "height": 380,
        "xaxis": axis(f"simulated {across}, requests/s", rangemode="tozero"),
        "yaxis": log_axis("simulated latency p95, ms"),
    }
    figure = Figure("Latency against throughput, simulated", layout)

    def add(look: Look, chosen: Iterable[Prediction], mode: str, size: int) -> None:
        kept = [each for each in chosen if each.margin is not None]
        x, y = (
            [each.rate_rps or each.figures["peak_rps"] for each in kept],
            [each.figures.get("latency.p95") for each in kept],
        )
        marker = {"color": look.colour, "symbol": look.symbol, "size": size}
        figure.add(
            "simulated",
            look,
            x,
            y,
            mode=mode,
            marker=marker,
            text=[label(each.target) for each in kept],
            hoverinfo="x+y+text",
        )

    add(Look("#b8c2cc", "circle", ""), predictions, "markers", 5)
    add(Look(INK, "circle", ""), frontier, "lines+markers", 5)
    for each in predictions:
        if each.target in looks:
            add(looks[each.target], [each], "markers", 12)
    return figure
