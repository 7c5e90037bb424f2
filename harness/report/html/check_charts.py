"""The charts behind a verdict: each clause of an SLO over time, and a gate's changes against their tolerances."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from harness.analysis.metric import TIMES, Metric
from harness.analysis.summary import EvidenceByResult
from harness.analysis.verdicts.breaches import Course, course_of, is_beyond, stretches
from harness.analysis.verdicts.rules import Clause, clauses_of
from harness.analysis.verdicts.windows import Judged
from harness.report import checks
from harness.report.answer import Answer
from harness.report.html.plotly import BROKEN, INK, Figure, Json, Look, axis, axis_from_zero, label, log_axis
from harness.report.html.time_chart import ACROSS, MAX_SHAPES, time_axis
from harness.report.text import MISSING
from harness.store.summary import Check
from harness.values import in_series

MAX_DOTS, MAX_STRETCHES = 600, 4
SHADE = ACROSS | {"type": "rect", "fillcolor": BROKEN, "line": {"width": 0}, "name": "broken"}
STATES = {
    "met": "met",
    "missed": "broken",
    "too_few": "too few requests to judge",
    "spoiled": "a pause of the load generator",
}
VERDICT_COLOURS = {"pass": "#009E73", "fail": "#D55E00", "inconclusive": "#E69F00", "invalid": "#CC79A7"}


class Reading(NamedTuple):
    """What the chart of a clause shows of one target."""

    check: Check
    """The verdict on the whole run."""
    in_windows: Check | None
    """The verdict under `--slo-window`."""
    when: str

    @property
    def whole(self) -> str:
        value = checks.value_of(self.check)
        return "The whole run has no figure." if value == MISSING else f"Over the whole run: {value}."


class ClauseChart(NamedTuple):
    figure: Figure
    readings: list[Reading]


def by_clause(
    answer: Answer, profile: str, evidence: EvidenceByResult, looks: Mapping[str, Look]
) -> Iterator[ClauseChart]:
    """A chart for each clause that was checked on this profile, with a line for each target."""
    question = answer.manifest.question
    clauses = clauses_of(question, profile)
    own = [each for each in answer.summary.checks if each.profile == profile and (each.target, profile) in evidence]
    for clause in clauses:
        wholes = {each.target: each for each in own if each.rule == clause.text}
        if not wholes:
            continue
        longest = max((evidence[target, profile] for target in wholes), key=lambda each: each.offsets_s[-1])
        figure = Figure(clause.text, time_axis(longest), value_axis(clause.metric), height=260)
        readings = []
        for target, check in wholes.items():
            course = course_of(clause, clauses, evidence[target, profile], question.slo_window_s)
            _add_course(figure, target, looks[target], course, check.unit, MAX_DOTS // len(wholes))
            if len(wholes) == 1:
                broken = stretches(each for each in course.windows if is_beyond(clause, each))[:MAX_SHAPES]
                figure.layout["shapes"] = [SHADE | {"x0": each.start_s, "x1": each.end_s} for each in broken]
            readings.append(Reading(check, _window_check(check, own), _when(clause, course.windows)))
        figure.add_limit(f"limit {checks.figure(clause.limit, readings[0].check.unit)}", clause.limit)
        yield ClauseChart(figure, readings)


def _window_check(whole: Check, all_checks: Sequence[Check]) -> Check | None:
    alike = (each for each in all_checks if (each.target, each.metric) == (whole.target, whole.metric))
    return next((each for each in alike if each.limit == whole.limit and each.rule != whole.rule), None)


def value_axis(metric: Metric) -> Json:
    if metric.name in TIMES:
        return log_axis("ms")
    if metric.higher_is_better:
        return axis_from_zero("a second")
    return axis_from_zero("of the requests", tickformat="~%")


def _add_course(figure: Figure, target: str, look: Look, course: Course, unit: str | None, most_dots: int) -> None:
    if 0 < len(course.requests_ms) <= most_dots:
        dots = {"size": 4, "opacity": 0.35, "symbol": "circle"}
        figure.add(target, look, course.requests_ms.items(), hover=False, mode="markers", marker=dots)

    def middle_s(window: Judged) -> float:
        return (window.span.start_s + window.span.end_s) / 2

    def hover(window: Judged) -> str:
        value = "failed requests" if math.isinf(window.value) else checks.figure(window.value, unit)
        return f"{_seconds(window.span.start_s)} to {_seconds(window.span.end_s)} s: {value}, {STATES[window.state]}"

    windows = course.windows
    figure.add(
        target,
        look,
        [(middle_s(each), each.value if math.isfinite(each.value) else None) for each in windows],
        hover=list(map(hover, windows)),
        marker={"size": 8 if len(windows) <= 60 else 3, "symbol": [_symbol(look, each) for each in windows]},
        meta="windows",
    )
    if failed := [each for each in windows if math.isinf(each.value)]:
        figure.add_off_scale(target, look, list(map(middle_s, failed)), list(map(hover, failed)))


def _symbol(look: Look, window: Judged) -> str:
    return look.symbol if window.state in ("met", "missed") else f"{look.symbol}-open"


def _when(clause: Clause, windows: Sequence[Judged]) -> str:
    if all(math.isnan(each.value) for each in windows):
        return "Nothing measured it."
    beyond = [each for each in windows if is_beyond(clause, each)]
    if not beyond:
        measured = sum(not math.isnan(each.value) for each in windows)
        return f"Within the limit in {measured:,} of {_windows(len(windows))}{_unjudged(windows)}."
    return f"Beyond the limit in {len(beyond):,} of {_windows(len(windows))}, {_times(beyond)}{_unjudged(beyond)}."


def _unjudged(windows: Sequence[Judged]) -> str:
    """The clause that says how many of these windows a verdict would not count."""
    counts = Counter(each.state for each in windows)
    parts = [f"{counts[state]:,} with {STATES[state]}" for state in ("too_few", "spoiled") if counts[state]]
    return f" ({' and '.join(parts)})" if parts else ""


def _windows(count: int) -> str:
    return "1 window" if count == 1 else f"{count:,} windows"


def _times(windows: Sequence[Judged]) -> str:
    joined = stretches(windows)
    texts = [f"{_seconds(each.start_s)} to {_seconds(each.end_s)} s" for each in joined[:MAX_STRETCHES]]
    if len(joined) > MAX_STRETCHES:
        texts.append(f"{len(joined) - MAX_STRETCHES} later")
    return f"from {in_series(texts)}"


def _seconds(time_s: float) -> str:
    return f"{time_s:,.0f}" if time_s >= 100 else f"{time_s:.3g}"


def of_tolerances(all_checks: Sequence[Check]) -> list[Figure]:
    """Each check with a ratio has a row, on which its tolerance is an upright bar.

    There is no chart if the gate failed only on other checks, since it would look like a pass.
    """
    shown = [each for each in all_checks if each.unit == "ratio" and each.value and each.limit]
    has_failed = any(each.verdict == "fail" for each in all_checks)
    if not shown or (has_failed and all(each.verdict != "fail" for each in shown)):
        return []
    has_profiles = len({each.profile for each in shown}) > 1
    names = [label(f"{each.metric} on {each.profile}" if has_profiles else f"{each.metric}") for each in shown]
    row_axis = axis(tickvals=list(range(len(shown))), ticktext=names, range=[len(shown) - 0.5, -0.5], fixedrange=True)
    change_axis = axis(
        "the candidate's change, with its interval",
        tickformat="+~%",
        rangemode="tozero",
        zeroline=True,
        zerolinecolor=INK,
    )
    title = "Against each tolerance"
    figure = Figure(title, change_axis, row_axis, height=80 + 46 * len(shown))
    for row, check in enumerate(shown):
        assert check.value and check.limit
        look = Look(VERDICT_COLOURS[check.verdict])
        if check.low and check.high:
            ends = [(check.low - 1, row), (check.high - 1, row)]
            figure.add(check.verdict, look, ends, hover=False, mode="lines", line={"width": 4})
        hover = [f"{checks.value_of(check)}, interval {checks.interval(check)}"]
        figure.add(check.verdict, look, [(check.value - 1, row)], hover=hover, mode="markers", marker={"size": 11})
        bar = {"size": 18, "line": {"width": 2.5}}
        limit = [(check.limit - 1, row)]
        text: Json = {"mode": "markers+text", "text": ["limit"], "textposition": "top center"}
        figure.add("tolerance", Look(INK, "line-ns-open"), limit, hover=[check.rule], marker=bar, **text)
    return [figure]
