"""The outputs of `bench trend`: its sentences, its charts, and the list of runs."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from harness.report import junit, markdown
from harness.report.causes import CAUSES
from harness.report.differences import settings_sentences
from harness.report.html.page import render_page
from harness.report.html.plotly import INK, Figure, Look, axis, axis_from_zero, label, look_of
from harness.report.text import MISSING, Row, Table, number, printable
from harness.stats.change_points import MIN_RUNS
from harness.store.folder import as_json
from harness.store.history import Change, History, Level, Point, Run, Series

COMMIT_CHARACTERS, MAX_TICKS = 8, 4
MIN_CHARTED = 3
"""A series of fewer runs has only rows in a table."""
MAX_TERMINAL_SENTENCES = 5


class Shown(NamedTuple):
    """One series on the page. Its table has the latest run first, and a link for each row."""

    name: str
    figures: list[Figure]
    table: Table
    links: list[str]


def files(history: History, command: str, folder: Path) -> dict[str, bytes]:
    """One JUnit case holds the verdict, so it is red exactly when the exit code is not 0."""
    verdict = history.verdict or "pass"
    as_text = _as_text(history, sentences(history))
    case = junit.testcase("trend", "no lasting change for the worse", verdict, heading(history), as_text)
    return {
        "summary.json": as_json(history),
        "summary.md": markdown.paragraphs(f"bench trend: {heading(history)}", sentences(history)).encode(),
        "report.html": page(history, command, folder),
        "junit.xml": junit.document("trend", [case]),
    }


def page(history: History, command: str, folder: Path) -> bytes:
    """`folder` is where the page will be, since it links to each run's report."""
    links = {each.folder: _link(each.folder, folder) for each in history.runs}
    changed = {each.series for each in history.changes}
    charted = [each for each in history.series if len(each.points) >= MIN_CHARTED]
    charted.sort(key=lambda each: each.name not in changed)
    short = [(each, point) for each in history.series if len(each.points) < MIN_CHARTED for point in each.points]
    short_metrics = list(dict.fromkeys(name for _, point in short for name in point.metrics))
    return render_page(
        "trend.html.j2",
        history=history,
        heading=heading(history),
        sentences=sentences(history),
        next_step=next_step(history),
        command=command,
        charted=[_shown(history, each, links) for each in charted],
        short=Table.of(_short_row(series, point, short_metrics) for series, point in short),
        short_links=[links[point.folder] for _, point in short],
        runs=Table.of(map(_run_row, reversed(history.runs))),
        run_links=[links[each.folder] for each in reversed(history.runs)],
        looks={},
    ).encode()


def _link(run_folder: str, page_folder: Path) -> str:
    return "./" + quote(os.path.relpath(Path(run_folder, "report.html"), page_folder))


def for_terminal(history: History, folder: Path) -> str:
    said = sentences(history)
    if len(said) > MAX_TERMINAL_SENTENCES + 1:
        said = [*said[:MAX_TERMINAL_SENTENCES], f"The page has {len(said) - MAX_TERMINAL_SENTENCES} more notes."]
    fill = partial(textwrap.fill, width=100, break_long_words=False, break_on_hyphens=False)
    last_lines = [printable(f"Report: {folder / 'report.html'}")]
    if step := next_step(history):
        last_lines.insert(0, fill(printable(f"Next: {step}")))
    return "\n\n".join([*map(fill, _as_text(history, said)), "\n".join(last_lines)])


def _as_text(history: History, said: Sequence[str]) -> list[str]:
    runs = f"{len(history.runs)} runs from {history.runs[0].created[:10]} to {history.runs[-1].created[:10]}"
    return list(map(printable, [runs, *said, heading(history)]))


def heading(history: History) -> str:
    word = f"{history.verdict.upper()}: " if history.verdict else ""
    if history.verdict == "invalid":
        return f"{word}A series has had no usable run since {Path(history.unmeasured[0].folder).name} was skipped"
    if history.changes:
        change = max(history.changes, key=lambda each: (each.fails, each.is_worse and each.persists))
        since = "since" if change.persists else "for a time, from"
        return f"{word}{change.metric} has changed by {change.ratio - 1:+.1%} {since} {Path(change.folder).name}"
    if all(len(each.points) < MIN_RUNS for each in history.series):
        return f"{word}Too few like runs to show a change, which takes {MIN_RUNS}"
    return f"{word}No lasting change in {len(history.runs)} runs"


def next_step(history: History) -> str | None:
    if history.verdict != "invalid" and any(each.is_worse and each.persists for each in history.changes):
        return "Find what changed in that run, and confirm it with bench gate on the builds before and after."
    if history.unmeasured:
        folder = history.unmeasured[-1].folder
        return f"Fix what spoiled {folder} and run it again. If that series has ended, leave out its skipped runs."
    return None


def sentences(history: History) -> list[str]:
    runs = {each.folder: each for each in history.runs}
    found = []
    together: dict[tuple[str, str, str], list[Change]] = {}
    for each in history.changes:
        together.setdefault((each.series, each.folder, each.kind), []).append(each)
    for changes in together.values():
        found.append(" ".join(_change_sentences(changes, runs[changes[0].folder])))
    for earlier, run in pairwise(history.runs):
        if run.machine != earlier.machine:
            found.append(f"The machine changed at {run.folder}, to {run.machine}.")
    return found + [f"Skipped {each.folder}: {each.reason}." for each in history.skipped]


def _change_sentences(changes: list[Change], run: Run) -> Iterator[str]:
    first = changes[0]
    when = ", ".join(filter(None, [run.created[:10], run.commit and f"commit {run.commit[:COMMIT_CHARACTERS]}"]))
    began = "a lasting change began in" if first.kind == "step" else "a slow creep began at about"
    sizes = [
        f"{each.metric} {each.ratio - 1:+.1%} ({_value(each.before, each.metric)} to {_value(each.after, each.metric)})"
        for each in changes
    ]
    yield f"For {first.series}, {began} {run.folder} ({when}): {', '.join(sizes)}."
    if first.part and first.part_ms:
        sign = "+" if first.part_ms > 0 else "−"
        yield f"It is mostly in {CAUSES[first.part][0]} ({sign}{number(abs(first.part_ms))} ms)."
    yield from settings_sentences(first.changed_settings)
    if first.machine_changed:
        yield "The machine changed in that run, which may be the cause."
    if not any(each.persists for each in changes):
        yield "A later change undid it."


def _value(value: float, metric: str) -> str:
    return f"{value:.1%}" if metric == "success_rate" else f"{number(value)}{_unit(metric)}"


def _unit(metric: str) -> str:
    return " ms" if "." in metric else "" if metric == "success_rate" else "/s"


def _shown(history: History, series: Series, links: Mapping[str, str]) -> Shown:
    by_folder = {each.folder: each for each in history.runs}
    runs = [by_folder[each.folder] for each in series.points]
    rows = []
    for run, point in zip(runs, series.points, strict=True):
        cells = {metric: _level_text(point.metrics.get(metric), metric) for metric in series.metric_names}
        rows.append({"run": Path(run.folder).name, "started": run.created[:10], **cells})
    figures = []
    for metric in series.metric_names:
        values = [each.metrics[metric].value for each in series.points if metric in each.metrics]
        if len(values) >= MIN_CHARTED and not (metric == "success_rate" and min(values) == 1):
            figures.append(_figure(series, metric, runs, links))
            _mark_changes(figures[-1], [each for each in history.changes if each.series == series.name], metric, runs)
    return Shown(series.name, figures, Table.of(reversed(rows)), [links[each.folder] for each in reversed(runs)])


def _level_text(level: Level | None, metric: str) -> str:
    if not level:
        return MISSING
    bounds = f" ({number(level.low)} to {number(level.high)})" if level.low and level.high else ""
    return _value(level.value, metric) + bounds


def _short_row(series: Series, point: Point, metrics: Sequence[str]) -> Row:
    cells = {name: _value(point.metrics[name].value, name) if name in point.metrics else MISSING for name in metrics}
    return {"series": series.name, "run": Path(point.folder).name, **cells}


def _run_row(run: Run) -> Row:
    return {
        "report": run.folder,
        "started": run.created.replace("T", " ").replace("+00:00", " UTC"),
        "command": run.command,
        "verdict": run.verdict or MISSING,
        "commit": run.commit[:12] if run.commit else MISSING,
        "targets": ", ".join(run.targets),
        "CI job": run.ci_job or MISSING,
    }


def _figure(series: Series, metric: str, runs: Sequence[Run], links: Mapping[str, str]) -> Figure:
    """Runs are spaced evenly, since several may share a day. Each point links to its run's report."""
    names = [f"{label(each.created[:10])}<br>{label(_commit_or_time(each))}" for each in runs]
    step = len(runs) // MAX_TICKS + 1
    run_axis = axis(tickvals=list(range(1, len(runs) + 1, step)), ticktext=names[::step], showgrid=False)
    value_axis = axis_from_zero(tickformat=".0%") if metric == "success_rate" else axis_from_zero(_unit(metric))
    figure = Figure(metric, run_axis, value_axis, height=260, meta={"names": names})
    points, above, below, hover, addresses = [], [], [], [], []
    for place, (run, point) in enumerate(zip(runs, series.points, strict=True), 1):
        if level := point.metrics.get(metric):
            points.append((place, level.value))
            above.append((level.high or level.value) - level.value)
            below.append(level.value - (level.low or level.value))
            hover.append(f"{Path(run.folder).name}, {run.created[:10]}: {_level_text(level, metric)}")
            addresses.append(links[run.folder])
    bars = {"array": above, "arrayminus": below, "thickness": 1, "width": 2}
    figure.add(metric, look_of(0), points, hover=hover, error_y=bars, customdata=addresses, marker={"size": 7})
    return figure


def _commit_or_time(run: Run) -> str:
    return run.commit[:COMMIT_CHARACTERS] if run.commit else run.created[11:16]


def _mark_changes(figure: Figure, changes: Sequence[Change], metric: str, runs: Sequence[Run]) -> None:
    places = {each.folder: place for place, each in enumerate(runs, 1)}
    for each in changes:
        if each.metric == metric:
            figure.add_mark("change", look_of(5), places[each.folder], f"{each.ratio - 1:+.0%}", 0.3)
    for earlier, run in pairwise(runs):
        if run.machine != earlier.machine:
            figure.add_mark("machine", Look(INK), places[run.folder] - 0.5, "new machine", 0.1)
