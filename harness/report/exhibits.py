"""The tables behind an answer, which every format lays out alike."""

from harness.report import content, curves, sweep
from harness.report.statements import was_met
from harness.report.text import Exhibit, Table, number, percentile
from harness.store.summary import Capacity, CurvePoint, Summary, in_words


def of_curves(summary: Summary) -> list[Exhibit]:
    profiles = dict.fromkeys(each.profile for each in summary.curves)
    return [curves.exhibit(curves.on_profile(summary, profile)) for profile in profiles]


def of_results(summary: Summary) -> list[Exhibit]:
    if summary.sweep:
        return [Exhibit(sweep.setting(summary), [sweep.table(summary.sweep)], sweep.notes(summary))]
    return [section.exhibit for section in content.sections(summary)]


def terms(summary: Summary) -> dict[str, str]:
    """The meaning of each term and mark in the tables of results."""
    if summary.sweep:
        return sweep.table(summary.sweep).terms_used(sweep.TERMS)
    used: dict[str, str] = {}
    for section in content.sections(summary):
        used = dict(section.causes) | used | section.overview.terms_used(content.TERMS)
    return dict(sorted(used.items(), key=lambda term: term[0] not in content.TERMS))


def of_capacities(summary: Summary) -> list[Exhibit]:
    return list(map(of_capacity, summary.capacity))


def of_capacity(capacity: Capacity) -> Exhibit:
    rows = [
        [
            f"{point.rate_rps:g}" + (f" × {point.rounds} rounds" if point.stage == "confirmation" else ""),
            number(point.throughput_rps),
            number(point.output_tokens_per_s or None),
            *(percentile(point.latency_ms, name) for name in ("mean", "p50", "p99")),
            percentile(point.ttft_ms, "p99"),
            percentile(point.tpot_ms, "p50"),
            f"{point.requests.failed:,}",
            _outcome(point),
        ]
        for point in capacity.curve
    ]
    latencies = [f"latency\n{name} ms" for name in ("mean", "p50", "p99")]
    headers = ["rate\nreq/s", "served\nreq/s", "output\ntok/s", *latencies, "TTFT\np99 ms", "TPOT\np50 ms"]
    table = Table([*headers, "failed", "outcome"], rows).without_empty_columns()
    return Exhibit(f"{capacity.target} on {capacity.profile}, by rate", [table], [])


def _outcome(point: CurvePoint) -> str:
    if point.missed:
        return f"missed: {in_words(point.missed)}"
    return "met" if was_met(point) else f"unproven: {in_words(point.unproven or '')}"
