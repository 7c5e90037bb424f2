"""What a command prints by default: the answer on one screen. `terminal.py` has all of it, for `--verbose`."""

import textwrap
from pathlib import Path
from typing import NamedTuple

from harness.report import content, key_figures, notes, terminal
from harness.report.answer import Answer
from harness.report.key_figures import KeyFigures
from harness.report.text import ESTIMATED, FEW, Table, clipped, inert, printable
from harness.store.summary import Finding

MAX_LINES = 27
"""A screen of 30 also holds the blank line before, and a note that the run was stopped."""
MARKS = {"!": content.TERMS["!"], ESTIMATED: "estimated", FEW: "few samples beyond it"}


class Room(NamedTuple):
    """How many of each are shown."""

    findings: int
    rows: int
    reasons: int
    names: int
    caveats: int = 99
    caveat_lines: int = 99
    lines: int = 99
    """The most for any other paragraph."""


ROOMS = [
    Room(findings=3, rows=16, reasons=12, names=4),
    Room(findings=3, rows=12, reasons=8, names=4),
    Room(findings=2, rows=12, reasons=8, names=4),
    Room(findings=2, rows=8, reasons=8, names=2),
    Room(findings=1, rows=8, reasons=8, names=2),
    Room(findings=1, rows=6, reasons=6, names=2),
    Room(findings=1, rows=4, reasons=4, names=2),
    Room(findings=0, rows=8, reasons=8, names=2),
    Room(findings=0, rows=6, reasons=6, names=2),
    Room(findings=0, rows=4, reasons=3, names=2),
    Room(findings=0, rows=4, reasons=3, names=1, caveat_lines=2, lines=3),
    Room(findings=0, rows=4, reasons=2, names=1, caveat_lines=2, lines=2),
    Room(findings=0, rows=4, reasons=2, names=1, caveat_lines=1, lines=2),
    Room(findings=0, rows=2, reasons=1, names=0, caveat_lines=1, lines=2, caveats=6),
]
"""The first with which the answer fits is used. The caveats are the last to give way."""


def render(answer: Answer, report_path: Path, width: int) -> str:
    figures = key_figures.of(answer.summary)
    for room in ROOMS:
        paragraphs = [
            _table(figures, room, width) if figures else [],
            _verdict(answer, room, width),
            _caveats(answer, room, width),
            _findings(answer, room, width),
            _ending(answer, report_path, room, width),
        ]
        text = "\n\n".join("\n".join(lines) for lines in paragraphs if lines)
        if len(text.splitlines()) <= MAX_LINES:
            break
    return inert(text)


def _table(figures: KeyFigures, room: Room, width: int) -> list[str]:
    table = _narrowed(_with_rows(figures, room.rows), figures, width)
    if not table.rows:
        return []
    lines = _wrapped(figures.title, 1, width) + next(terminal.table_parts(table, width))
    remarks = [f"{mark} {meaning}" for mark, meaning in Table([], table.rows).terms_used(MARKS).items()]
    if left_out := len(figures.table.rows) - len(table.rows):
        remarks.append(f"{left_out} more in the report")
    return lines + _wrapped("; ".join([*remarks, *figures.remarks]), 2, width)


def _narrowed(table: Table, figures: KeyFigures, width: int) -> Table:
    """A long label gets a line of its own before a needed column goes."""
    for header in figures.spare_columns:
        if terminal.width_of(table) > width:
            table = table.without(header)
    if terminal.width_of(table) <= width:
        return table
    rows = [[clipped(row[0], width), *(clipped(cell, width // 3) for cell in row[1:])] for row in table.rows]
    table = Table([clipped(each, width // 3) for each in table.headers], rows)
    while len(table.headers) > 2 and len(list(terminal.table_parts(table, width))) > 1:
        table = table.without(table.headers[-2])
    return table


def _with_rows(figures: KeyFigures, count: int) -> Table:
    """The main rows and then the first, in their own order."""
    rows = figures.table.rows
    main = [number for number, is_main in enumerate(figures.is_main) if is_main]
    kept = list(dict.fromkeys([*main, *range(len(rows))]))[:count]
    return Table(figures.table.headers, [rows[number] for number in sorted(kept)])


def _verdict(answer: Answer, room: Room, width: int) -> list[str]:
    reasons = list(answer.main_reasons)
    if len(answer.summary.results) == 1:
        reasons += [f"{each[0].upper()}{each[1:]}." for each in notes.special_figures(answer.summary.results[0])]
    sentences = [f"{answer.headline}.", *reasons[: room.reasons]]
    return [line for each in sentences for line in _wrapped(each, room.lines, width)]


def _caveats(answer: Answer, room: Room, width: int) -> list[str]:
    caveats = [*answer.warnings, *notes.caveats(answer.summary, answer.manifest, said=_said(answer))]
    lines = [line for each in caveats[: room.caveats] for line in _wrapped(f"Note: {each}", room.caveat_lines, width)]
    if left_out := len(caveats[room.caveats :]):
        lines.append(f"Note: read the other {left_out} notes before you rely on this, with --verbose")
    return lines


def _findings(answer: Answer, room: Room, width: int) -> list[str]:
    new = [each for each in notes.top_findings(answer.summary) if notes.observation(each) not in _said(answer)]
    shown = new[: room.findings]
    return [line for each in shown for line in _wrapped(_finding_text(each, answer), room.lines, width)]


def _said(answer: Answer) -> str:
    return " ".join([*answer.main_reasons, answer.next_step])


def _finding_text(finding: Finding, answer: Answer) -> str:
    """Advice that is the next step is not given twice."""
    text = notes.observation(finding) if finding.advice in answer.next_step else finding.message
    subject = notes.subject_of(finding.target, finding.profile, answer.summary)
    return f"Finding for {subject}: {text}" if subject else f"Finding: {text}"


def _ending(answer: Answer, report_path: Path, room: Room, width: int) -> list[str]:
    """The full names of the targets that the verdict mentions come first."""
    lines = _wrapped(f"Next: {answer.next_step}", room.lines, width)
    names = sorted(answer.full_names, key=lambda name: name not in answer.headline)
    for name in names[: room.names]:
        lines += _wrapped(notes.full_name(name, answer.full_names[name]), room.lines, width)
    report = f"Report: {printable(str(report_path))}"
    hint = " (--verbose prints it all)"
    return [*lines, report + hint if len(report + hint) <= width else report]


def _wrapped(text: str, most_lines: int, width: int) -> list[str]:
    wrapper = textwrap.TextWrapper(width, max_lines=most_lines, placeholder=" …")
    wrapper.subsequent_indent = "  "
    wrapper.break_on_hyphens = False
    return wrapper.wrap(inert(printable(text)))
