"""The summary for a terminal of 100 columns. Plain text: nothing in a label or a message can become markup."""

import textwrap
from collections.abc import Iterator

from harness.report.content import Section, Table, sections
from harness.report.text import MISSING, printable
from harness.results.summary import Summary

WIDTH = 100
TERMS = {
    "peak": "requests a second with the queue kept full",
    "TTFT": "time to first token; like latency, it counts from when the request was due",
    "p99": "99% of the successful requests were at least this fast",
    "mean batch": "requests served by each step of the model",
    "padding": "share of the computed tokens that served no request",
    MISSING: "not measured, too few requests, or the server does not expose it",
}


def render(summary: Summary) -> str:
    parts = sections(summary)
    causes = {name: meaning for section in parts for name, meaning in section.causes if name not in TERMS}
    shown = any(MISSING in row for section in parts for row in section.overview.rows)
    terms = {name: meaning for name, meaning in (TERMS | causes).items() if name != MISSING or shown}
    lines = [f"  {name:<14} {meaning}" for name, meaning in terms.items()]
    for section in parts:
        lines += ["", *_section(section)]
    return "\n".join(lines)


def _section(section: Section) -> Iterator[str]:
    yield from _wrap(f"{section.profile}: {section.setting}")
    yield ""
    yield from _table(section.overview)
    if section.notes:
        yield ""
    for note in section.notes:
        yield from _wrap(note)


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(printable(text), WIDTH, subsequent_indent="  ")


def _table(table: Table) -> Iterator[str]:
    """Figures are right-aligned between a label and a phrase. A label too long to fit gets a line to itself."""
    tops, _, bottoms = zip(*(header.rpartition("\n") for header in table.headers), strict=True)
    rows = [list(tops), list(bottoms), *([printable(cell) for cell in row] for row in table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[0] = max(len(bottoms[0]), min(widths[0], WIDTH - sum(widths[1:]) - len(widths)))
    for number, (label, *figures, phrase) in enumerate(rows):
        if len(label) > widths[0]:
            yield from _wrap(label)
            label = ""
        cells = [label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])]
        yield f"{' '.join(cells)}  {phrase}".rstrip()
        if number == 1:
            yield "─" * (sum(widths) + len(widths))
