"""The chart of a sweep: each user's speed against the total throughput."""

from collections.abc import Iterator, Mapping, Sequence

from harness.analysis.verdicts.sweep_points import lengths_of, pace_of
from harness.report.html.plotly import INK, Figure, Look, axis, label
from harness.store.summary import SweepPoint

MAX_CHARTS = 12


def figures(points: Sequence[SweepPoint], looks: Mapping[str, Look]) -> Iterator[Figure]:
    """One chart for each combination of lengths. Each point is labelled with its concurrency or rate."""
    drawn = [each for each in points if each.status in ("measured", "overloaded") and each.latency_ms]
    for lengths in list(dict.fromkeys(lengths_of(each.point) for each in drawn))[:MAX_CHARTS]:
        sizes = (f"{count} {side} tokens" for count, side in zip(lengths, ("prompt", "output"), strict=True) if count)
        yield _figure(", ".join(sizes), [each for each in drawn if lengths_of(each.point) == lengths], looks)


def _figure(title: str, points: Sequence[SweepPoint], looks: Mapping[str, Look]) -> Figure:
    has_tokens = all(each.output_tokens_per_s and each.tokens_per_s_per_user for each in points)

    def places(some: Sequence[SweepPoint]) -> tuple[list[float | None], list[float | None]]:
        if has_tokens:
            return [each.tokens_per_s_per_user for each in some], [each.output_tokens_per_s for each in some]
        return [each.latency_ms.mean for each in some if each.latency_ms], [each.throughput_rps for each in some]

    x, y = (
        ("tokens a second per user", "total tokens a second")
        if has_tokens
        else ("mean latency, ms", "requests a second")
    )
    figure = Figure(title, {"xaxis": axis(x, rangemode="tozero"), "yaxis": axis(y, rangemode="tozero"), "height": 360})
    frontier = [each for each in points if each.on_frontier]
    frontier.sort(key=lambda each: each.output_tokens_per_s or each.throughput_rps or 0)
    figure.add("frontier", Look("#C5CBD3", "circle", ""), *places(frontier), mode="lines", hoverinfo="skip")
    figure.traces[-1]["line"]["width"] = 7
    for target, look in looks.items():
        own = [each for each in points if each.target == target]
        texts = [label(f"{pace_of(each.point):g}{' !' * (each.status == 'overloaded')}") for each in own]
        marker = {"color": look.colour, "symbol": look.symbol, "size": 8}
        figure.add(target, look, *places(own), mode="lines+markers+text", text=texts, marker=marker)
        figure.traces[-1]["textposition"] = "top right"
    ring = {"symbol": "circle-open", "size": 20, "color": INK, "line": {"width": 2}}
    best = places([each for each in points if each.is_best])
    figure.add("best under the SLO", Look(INK, "circle", ""), *best, mode="markers", marker=ring)
    return figure
