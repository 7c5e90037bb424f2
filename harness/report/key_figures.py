"""The one table of the terminal's screen: the figures that the command's question turns on."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.report import cache, checks, content, curves, exhibits, replicas, tenants
from harness.report.text import MISSING, Row, Table, percentile, rate
from harness.store.result import Result
from harness.store.summary import Capacity, Summary, Tuning, in_words

MAX_CLASSES, LONGEST_TITLE = 3, 80
SPARE_FIRST = (
    *("padding", "peak\nreq/s", "latency\nmean ms", "output\ntok/s", "offered\nreq/s", "cost per\n1k req"),
    *("latency\np99 ms", "TTFT\np99 ms", "mean\nbatch", "mean\nstep ms", "share of\nslowest 5%", "TPOT\np50 ms"),
    *("served\nreq/s", "TTFT\np50 ms", "latency\np50 ms"),
)
"""The columns to leave out of a table that is too wide, in that order."""


class KeyFigures(NamedTuple):
    title: str
    table: Table
    is_main: Sequence[bool] = ()
    """For each row, whether it is among the last to be left out."""
    needed: Sequence[str] = ()
    """The headers of the columns that are the last to be left out."""
    remarks: Sequence[str] = ()

    @property
    def spare_columns(self) -> list[str]:
        """After the usual ones come the others, from the right. The first and the last column always stay."""
        inner = self.table.headers[1:-1]
        ordered = dict.fromkeys([*SPARE_FIRST, *reversed(inner)])
        return [each for each in ordered if each in inner and each not in self.needed and each != "failed"]


def of(summary: Summary) -> KeyFigures | None:
    if summary.tuning:
        return _of_tuning(summary.tuning)
    if summary.sweep:
        return _of_sweep(summary)
    if summary.capacity:
        return _of_searches(summary.capacity) if summary.capacity[1:] else _of_search(summary.capacity[0])
    if summary.checks:
        return _of_checks(summary)
    if summary.results:
        return _of_results(summary)
    return _of_curves(summary) if summary.curves else None


def _title(section: content.Section) -> str:
    """The models are left out if there is no room for them."""
    whole = f"{section.profile}: {section.setting}"
    return whole if len(whole) <= LONGEST_TITLE else f"{section.profile}: {section.load}"


def _of_checks(summary: Summary) -> KeyFigures:
    listed = checks.worth_listing(summary.checks)
    [exhibit] = checks.exhibits(listed, ())
    sections = content.sections(summary)
    title = _title(sections[0]) if len(sections) == 1 else exhibit.title
    is_main = [each.verdict == summary.verdict for each in listed]
    return KeyFigures(title, exhibit.tables[0], is_main, needed=["value", "change", "interval"])


def _of_search(search: Capacity) -> KeyFigures:
    exhibit = exhibits.of_capacity(search)
    is_main = [point.stage == "confirmation" for point in search.curve]
    named = [header for point in search.curve for header in checks.clause_cells(point.figures)]
    return KeyFigures(exhibit.title, exhibit.tables[0], is_main, named)


def _of_searches(searches: Sequence[Capacity]) -> KeyFigures:
    profiles = dict.fromkeys(each.profile for each in searches)
    metrics = dict.fromkeys(metric for each in searches for point in each.curve for metric in point.figures)
    rows = []
    for each in searches:
        found_rps = each.max_rps or each.at_least_rps
        points = [point for point in each.curve if point.rate_rps == found_rps]
        figures = points[-1].figures if points else {}
        rows.append(
            {
                "target": each.target,
                "profile": each.profile if len(profiles) > 1 else MISSING,
                "highest rate\na second": f"at least {rate(found_rps)}" if each.at_least_rps else rate(found_rps),
                **checks.clause_cells({metric: figures.get(metric) for metric in metrics}),
                "limited by": in_words(each.limited_by),
            }
        )
    needed = ["profile", "highest rate\na second", *checks.clause_cells(metrics)]
    return KeyFigures(f"Capacity on {', '.join(profiles)}", Table.of(rows), needed=needed)


def _of_tuning(tuning: Tuning) -> KeyFigures:
    """No simulated figure stands beside a measured one, as they may be of different rates."""
    metrics = dict.fromkeys(name for each in tuning.confirmed for name in each.measured if name != "max_rps")
    rows = [
        {
            "setting": each.target,
            "highest rate\na second": rate(each.measured.get("max_rps")),
            **checks.clause_cells({metric: each.measured.get(metric) for metric in metrics}),
            "SLO": each.verdict,
        }
        for each in tuning.confirmed
    ]
    return KeyFigures("The settings that ran live", Table.of(rows), needed=["highest rate\na second"])


def _of_sweep(summary: Summary) -> KeyFigures:
    [exhibit] = exhibits.of_results(summary)
    table = exhibit.tables[0]
    has_best = any(each.is_best for each in summary.sweep)
    is_main = [each.is_best if has_best else each.on_frontier for each in summary.sweep]
    axes = table.headers[: table.headers.index("served\nreq/s")] if "served\nreq/s" in table.headers else []
    metrics = {metric for each in summary.sweep for metric in each.slo_figures}
    judged = [header for header in table.headers if header.partition("\n")[0] in metrics]
    return KeyFigures(exhibit.title, table, is_main, [*axes, *judged, "output\ntok/s", "tok/s\nper user"])


def _of_curves(summary: Summary) -> KeyFigures | None:
    exhibit = curves.exhibit(curves.on_profile(summary, summary.curves[0].profile))
    if not exhibit.tables:
        return None
    table = exhibit.tables[0]
    return KeyFigures(exhibit.title, table, needed=[*table.headers[1:3], *table.headers[-2:]])


def _of_results(summary: Summary) -> KeyFigures:
    sections = content.sections(summary)
    first = summary.results[0]
    if len(summary.results) == 1 and first.tenants:
        return KeyFigures(_title(sections[0]), tenants.overview([first]))
    if len(summary.results) == 1 and first.fleet:
        at_fault = {each.replica for each in summary.findings}
        is_main = [each.name in at_fault for each in replicas.shown(first)]
        [exhibit] = replicas.exhibits([first])
        return KeyFigures(exhibit.title, exhibit.tables[0], is_main, ["share", "slowness"], exhibit.notes)
    rows, is_main = [], []
    winners = {each.profile: each.order[0] for each in summary.rankings}
    for section in sections:
        for result in section.results:
            rows.append(_result_row(result, summary))
            is_main.append(winners.get(result.profile) == result.target)
    title = _title(sections[0]) if len(sections) == 1 else f"{len(sections)} profiles"
    needed = ["profile", "latency\np95 ms", "cache\nhits", *(_ratio_cells(first, summary))]
    return KeyFigures(title, Table.of(rows), is_main, needed)


def _result_row(result: Result, summary: Summary) -> Row:
    usual = content.overview_row(result)
    has_profiles = len({each.profile for each in summary.results}) > 1
    cache_table = cache.table([result])
    cache_cells = dict(zip(cache_table.headers, cache_table.rows[0], strict=True)) if cache_table.rows else {}
    kept = ("served\nreq/s", "output\ntok/s", "latency\np50 ms", "latency\np95 ms", "latency\np99 ms")
    later = ("TTFT\np50 ms", "TTFT\np99 ms", "TPOT\np50 ms", "attempts", "failed", "throttled", "mean\nbatch")
    return {
        "target": usual["target"],
        "profile": result.profile if has_profiles else MISSING,
        **{header: usual[header] for header in kept},
        **_class_cells(result, summary),
        **{header: usual[header] for header in later},
        "cache\nhits": cache_cells.get("cache\nhits", MISSING),
        **_ratio_cells(result, summary),
        content.CAUSE: usual[content.CAUSE],
    }


def _class_cells(result: Result, summary: Summary) -> Row:
    """The tail of each tenant or else of each class of length, which the whole's tail may hide."""
    everyone = [group for each in summary.results for group in each.groups]
    by = "tenant" if any(each.by == "tenant" for each in everyone) else "length"
    classes = list(dict.fromkeys(each.name for each in everyone if each.by == by))
    if len(classes) > MAX_CLASSES:
        return {}
    own = {each.name: each.latency_ms for each in result.groups if each.by == by}
    return {f"{name[:12]}\np95 ms": percentile(own.get(name), "p95") for name in classes}


def _ratio_cells(result: Result, summary: Summary) -> Row:
    """The ratio to the first target, in the metric by which the targets were ranked."""
    if not summary.rankings:
        return {}
    metric = summary.rankings[0].metric
    texts = {
        (each.candidate, each.profile): content.ratio_text(each)
        for each in summary.comparisons
        if each.metric == metric
    }
    texts[summary.results[0].target, result.profile] = "baseline"
    return {f"{metric} ratio\n(95% interval)": texts.get((result.target, result.profile), MISSING)}
