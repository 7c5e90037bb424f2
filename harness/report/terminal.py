"""The whole answer, as `--verbose` prints it. Plain text: nothing in a label or a message can become markup."""

import textwrap
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from harness.report import checks, exhibits, notes, tuning
from harness.report.answer import Answer
from harness.report.text import Exhibit, Table, clipped, inert, printable
from harness.store.summary import Summary


def render(answer: Answer, report_path: Path, width: int) -> str:
    summary = answer.summary
    terms = [f"  {name:<14} {meaning}" for name, meaning in exhibits.terms(summary).items()]
    paragraphs = [[textwrap.fill(each, width, subsequent_indent=" " * 17) for each in terms]]
    paragraphs += _exhibits(exhibits.of_results(summary), width)
    paragraphs += _exhibits(exhibits.of_classes(summary) + exhibits.of_replies(summary), width)
    paragraphs.append(list(_findings(summary, width)))
    paragraphs += _exhibits(exhibits.of_curves(summary) + exhibits.of_capacities(summary), width)
    paragraphs += _exhibits(tuning.exhibits(summary), width)
    for each in tuning.configs_of_best(summary, answer.manifest):
        lines = [f"    {printable(line)}" for line in each.lines]
        paragraphs.append(_wrap([f"For {each.server}. {each.difference}"], width) + lines)
    paragraphs += _exhibits(checks.exhibits(checks.worth_listing(summary.checks), summary.not_gated), width)
    paragraphs.append(_wrap(notes.design_notes(summary), width))
    paragraphs.append(_wrap(notes.full_names(answer.full_names), width))
    paragraphs.append(_wrap([*answer.warnings, f"{answer.headline}.", *answer.reasons], width))
    paragraphs.append([*_wrap([f"Next: {answer.next_step}"], width), f"Report: {printable(str(report_path))}"])
    return inert("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _findings(summary: Summary, width: int) -> Iterator[str]:
    """Those that would help come first."""
    if summary.findings:
        yield "Findings"
    helpful = notes.helpful_findings(summary)
    others = [] if summary.sweep else [each for each in summary.findings if each not in helpful]
    names_profile = len({result.profile for result in summary.results}) > 1
    for each in helpful + others:
        subject = f"{each.target} on {each.profile}" if names_profile else each.target
        yield from _wrap([f"- {subject}: {each.message}"], width)
        if each.prediction:  # A command stays on one line, so that it can be copied.
            yield f"  To confirm: {printable(each.prediction.command)}"


def _exhibits(shown: list[Exhibit], width: int) -> Iterator[list[str]]:
    for exhibit in shown:
        yield _wrap([exhibit.title], width)
        for table in exhibit.tables:
            if table.rows:
                yield from table_parts(table, width)
        yield _wrap(exhibit.notes, width)


def _wrap(texts: list[str], width: int) -> list[str]:
    return [textwrap.fill(printable(text), width, subsequent_indent="  ", break_on_hyphens=False) for text in texts]


def width_of(table: Table) -> int:
    """The width that it needs to be laid out in one piece."""
    widths = [max(map(len, column)) for column in _columns(table)]
    return sum(widths) + len(widths)


def _columns(table: Table) -> list[list[str]]:
    """The two lines of each header, and then its cells."""
    columns = []
    for number, header in enumerate(table.headers):
        upper, _, lower = header.rpartition("\n")
        columns.append([printable(each) for each in (upper, lower, *(row[number] for row in table.rows))])
    return columns


def table_parts(table: Table, width: int) -> Iterator[list[str]]:
    """Lay out a table. Columns that do not fit continue in a table below, and an overlong label gets its own line."""
    labels, *others = _columns(table)
    longest_cell = width - width // 3 - 2
    others = [[clipped(cell, longest_cell) for cell in column] for column in others]
    widths = [max(map(len, column)) + 1 for column in others]  # Each has a space before it.
    room_for_labels = max(width // 3, width - sum(widths) - 1)
    label_width = min(max(map(len, labels)), room_for_labels)
    while True:
        fitting = [end for end in accumulate(widths) if label_width + end < width]
        count = max(1, len(fitting))
        is_last = count >= len(others)
        yield list(_lines(labels, label_width, others[:count], bool(others) and is_last and table.ends_in_words, width))
        if is_last:
            return
        others, widths = others[count:], widths[count:]


def _lines(
    labels: list[str], label_width: int, columns: list[list[str]], ends_in_words: bool, width: int
) -> Iterator[str]:
    widths = [max(map(len, column)) for column in columns]
    for number, (label, *cells) in enumerate(zip(labels, *columns, strict=True)):
        if number == 0:  # A heading that spans several columns is written once.
            cells = ["" if top == left else top for top, left in zip(cells, ["", *cells], strict=False)]
        if len(label) > label_width:
            yield from _wrap([label], width)
            label = ""
        aligned = [*map(str.rjust, cells, widths)]
        if ends_in_words:
            aligned[-1] = f" {cells[-1]}"
        if line := " ".join([label.ljust(label_width), *aligned]).rstrip():
            yield line
        if number == 1:
            yield "─" * min(width, label_width + sum(widths) + len(widths) + ends_in_words)
