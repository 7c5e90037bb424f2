"""The outputs of `bench trend`: its sentences, its charts, and the list of runs."""

import os
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from urllib.parse import quote

from harness.report import junit, markdown
from harness.report.causes import CAUSES
from harness.report.differences import settings_sentences
from harness.report.html.page import render_page
from harness.report.html.plotly import INK, Figure, Look, axis, axis_from_zero, label, look_of
from harness.report.text import number, printable
from harness.stats.change_points import MIN_RUNS
from harness.store.folder import as_json
from harness.store.history import Change, History, Run, Series

COMMIT_CHARACTERS, MAX_TICKS = 8, 6


def files(history: History, command: str, folder: Path) -> dict[str, bytes]:
    """One JUnit case holds the verdict, so it is red exactly when the exit code is not 0."""
    verdict = history.verdict or "pass"
    case = junit.testcase("trend", "no lasting change for the worse", verdict, heading(history), _as_text(history))
    return {
        "summary.json": as_json(history),
        "summary.md": markdown.paragraphs(f"bench trend: {heading(history)}", sentences(history)).encode(),
        "report.html": page(history, command, folder),
        "junit.xml": junit.document("trend", [case]),
    }


def page(history: History, command: str, folder: Path) -> bytes:
    """`folder` is where the page will be, since it links to each run's report."""
    links = {each.folder: quote(os.path.relpath(Path(each.folder, "report.html"), folder)) for each in history.runs}
    return render_page(
        "trend.html.j2",
        history=history,
        heading=heading(history),
        sentences=sentences(history),
        command=command,
        charts=[list(_figures(history, each)) for each in history.series],
        links=links,
        looks={},
    ).encode()


def for_terminal(history: History, folder: Path) -> str:
    lines = [textwrap.fill(each, 100, break_long_words=False, break_on_hyphens=False) for each in _as_text(history)]
    return "\n\n".join([*lines, printable(f"Report: {folder / 'report.html'}")])


def _as_text(history: History) -> list[str]:
    runs = f"{len(history.runs)} runs from {history.runs[0].created[:10]} to {history.runs[-1].created[:10]}"
    return list(map(printable, [runs, *sentences(history), heading(history)]))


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


def sentences(history: History) -> list[str]:
    runs, found = {each.folder: each for each in history.runs}, []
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
        f"{each.metric} {each.ratio - 1:+.1%} ({_level(each.before, each)} to {_level(each.after, each)})"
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


def _level(value: float, change: Change) -> str:
    return f"{value:.1%}" if change.metric == "success_rate" else f"{number(value)}{_unit(change.metric)}"


def _unit(metric: str) -> str:
    return " ms" if "." in metric else "" if metric == "success_rate" else "/s"


def _figures(history: History, series: Series) -> Iterator[Figure]:
    """Runs are spaced evenly, since several may share a day."""
    by_folder = {each.folder: each for each in history.runs}
    runs = [by_folder[each.folder] for each in series.points]
    places = {each.folder: place for place, each in enumerate(runs, 1)}
    names = [
        f"{label(each.created[:10])}<br>{label((each.commit or each.created[11:16])[:COMMIT_CHARACTERS])}"
        for each in runs
    ]
    step = len(runs) // MAX_TICKS + 1
    run_axis = axis(tickvals=list(places.values())[::step], ticktext=names[::step], showgrid=False)
    for metric in series.metric_names:
        levels = {each.folder: each.metrics[metric] for each in series.points if metric in each.metrics}
        if metric == "success_rate" and all(each.value == 1 for each in levels.values()):
            continue
        points, above, below, hover = [], [], [], []
        for folder, level in levels.items():
            points.append((places[folder], level.value))
            above.append((level.high or level.value) - level.value)
            below.append(level.value - (level.low or level.value))
            hover.append(f"{label(folder)}<br>{names[places[folder] - 1]}<br>{level.value:.4g}{_unit(metric)}")
        bars = {"array": above, "arrayminus": below, "thickness": 1, "width": 2}
        figure = Figure(metric, run_axis, axis_from_zero(_unit(metric)), height=260)
        figure.add(metric, look_of(0), points, error_y=bars, text=hover, hoverinfo="text")
        for each in history.changes:
            if (each.series, each.metric) == (series.name, metric):
                figure.add_mark("change", look_of(5), places[each.folder], f"{each.ratio - 1:+.0%}", 0.3)
        for earlier, run in pairwise(runs):
            if run.machine != earlier.machine:
                figure.add_mark("machine", Look(INK), places[run.folder] - 0.5, "new machine", 0.1)
        yield figure
