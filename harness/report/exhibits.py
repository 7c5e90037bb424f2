"""The tables behind an answer, which every format lays out alike."""

from harness.report import checks, content, curves, replicas, replies, sweep, tenants
from harness.report.causes import main_cause
from harness.report.text import Exhibit, Row, Table, failure_cells, number, percentile_cells
from harness.store.result import Group
from harness.store.summary import Capacity, CurvePoint, Summary, in_words


def of_curves(summary: Summary) -> list[Exhibit]:
    profiles = dict.fromkeys(each.profile for each in summary.curves)
    return [curves.exhibit(curves.on_profile(summary, profile)) for profile in profiles]


def of_results(summary: Summary) -> list[Exhibit]:
    if summary.sweep:
        return [Exhibit(sweep.setting(summary), [sweep.table(summary.sweep)], sweep.notes(summary))]
    return [each for section in content.sections(summary) for each in section.exhibits]


def of_replies(summary: Summary) -> list[Exhibit]:
    return list(replies.exhibits(summary))


def of_classes(summary: Summary) -> list[Exhibit]:
    tables = {section.profile: section.groups for section in content.sections(summary) if not summary.sweep}
    return [
        Exhibit(f"{profile}: latency by kind of request", [each], []) for profile, each in tables.items() if each.rows
    ]


def terms(summary: Summary) -> dict[str, str]:
    """The meaning of each term and mark in the tables of results."""
    if summary.sweep:
        return sweep.table(summary.sweep).terms_used(sweep.TERMS)
    used: dict[str, str] = {}
    for section in content.sections(summary):
        causes = {cause.name: cause.meaning for cause in map(main_cause, section.results) if cause}
        used = causes | used
        by_tenant = [tenants.overview(section.results), tenants.delays(section.results)]
        for table in (section.overview, section.cache, *by_tenant, *map(replicas.overview, section.results)):
            used |= table.terms_used(content.TERMS)
    return dict(sorted(used.items(), key=lambda term: term[0] not in content.TERMS))


def of_capacities(summary: Summary) -> list[Exhibit]:
    return list(map(of_capacity, summary.capacity))


def of_capacity(capacity: Capacity) -> Exhibit:
    by_tenant = Table.of(_tenant_row(point, tenant) for point in capacity.curve for tenant in point.tenants)
    whose = f"{capacity.tenant}'s rate" if capacity.tenant else "rate"
    tables = [Table.of(map(_rate_row, capacity.curve)), by_tenant]
    return Exhibit(f"{capacity.target} on {capacity.profile}, by {whose}", tables, [])


def _rate_cell(point: CurvePoint) -> Row:
    rounds = " × 1 round" if point.rounds == 1 else f" × {point.rounds} rounds"
    return {"rate\na second": f"{point.rate_rps:g}" + (rounds if point.stage == "confirmation" else "")}


def _tenant_row(point: CurvePoint, tenant: Group) -> Row:
    return {
        **_rate_cell(point),
        "tenant": tenant.name,
        "ok": f"{tenant.requests.ok:,}",
        **percentile_cells("latency", tenant.latency_ms, "p50", "p95"),
        **percentile_cells("TTFT", tenant.ttft_ms, "p50", "p95"),
        **percentile_cells("TPOT", tenant.tpot_ms, "p50"),
        **failure_cells(tenant.requests),
    }


def _rate_row(point: CurvePoint) -> Row:
    """A figure that the SLO names is given once, as its clause counts it."""
    named = checks.clause_cells(point.figures)
    usual = {
        **percentile_cells("latency", point.latency_ms, "mean", "p50", "p99"),
        **percentile_cells("TTFT", point.ttft_ms, "p99"),
        **percentile_cells("TPOT", point.tpot_ms, "p50"),
    }
    return {
        **_rate_cell(point),
        **named,
        "served\nreq/s": number(point.throughput_rps),
        "output\ntok/s": number(point.output_tokens_per_s or None),
        **{header: cell for header, cell in usual.items() if header not in named},
        **failure_cells(point.requests),
        "outcome": _outcome(point),
    }


def _outcome(point: CurvePoint) -> str:
    if point.missed:
        return f"missed: {in_words(point.missed)}"
    return f"unproven: {in_words(point.unproven)}" if point.unproven else "met"
