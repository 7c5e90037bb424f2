"""The summary for a terminal. Plain text: nothing in a label or a message can become markup."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

from harness.report import checks, exhibits, notes, tuning
from harness.report.answer import Answer
from harness.report.text import Exhibit, Table, inert, printable
from harness.store.summary import Check, Summary


def render(answer: Answer, report_path: Path, width: int) -> str:
    summary = answer.summary
    terms = [f"  {name:<14} {meaning}" for name, meaning in exhibits.terms(summary).items()]
    paragraphs = [[textwrap.fill(each, width, subsequent_indent=" " * 17) for each in terms]]
    paragraphs += _exhibits(exhibits.of_results(summary), width)
    paragraphs.append(list(_findings(summary, width)))
    paragraphs += _exhibits(exhibits.of_curves(summary) + exhibits.of_capacities(summary), width)
    paragraphs += _exhibits(tuning.exhibits(summary), width)
    for each in tuning.configs_of_best(summary, answer.manifest):
        lines = [f"    {printable(line)}" for line in each.lines]
        paragraphs.append(_wrap([f"For {each.server}. {each.difference}"], width) + lines)
    paragraphs += _exhibits(checks.exhibits(_worth_listing(summary.checks), summary.not_gated), width)
    paragraphs.append(_wrap(notes.design_notes(summary), width))
    paragraphs.append(_wrap([*answer.warnings, f"{answer.headline}.", *answer.reasons], width))
    paragraphs.append([*_wrap([f"Next: {answer.next_step}"], width), f"Report: {printable(str(report_path))}"])
    return inert("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _worth_listing(all_checks: list[Check]) -> list[Check]:
    """A failure ends a run, and the checks that it left unmeasured would only bury it."""
    if all(check.verdict != "fail" for check in all_checks):
        return all_checks
    return [check for check in all_checks if check.verdict == "fail" or check.value is not None]


def _findings(summary: Summary, width: int) -> Iterator[str]:
    top = notes.top_findings(summary)
    if not top:
        return
    yield "Findings"
    names_profile = len({result.profile for result in summary.results}) > 1
    for each in top:
        subject = f"{each.target} on {each.profile}" if names_profile else each.target
        yield from _wrap([f"- {subject}: {each.message}"], width)
        if each.prediction:  # A command stays on one line, so that it can be copied.
            yield f"  To confirm: {printable(each.prediction.command)}"
    if len(summary.findings) > len(top):
        yield f"- and {len(summary.findings) - len(top)} more, in the report"


def _exhibits(shown: list[Exhibit], width: int) -> Iterator[list[str]]:
    for exhibit in shown:
        yield _wrap([exhibit.title], width)
        for table in exhibit.tables:
            if table.rows:
                yield from _table(table, width)
        yield _wrap(exhibit.notes, width)


def _wrap(texts: list[str], width: int) -> list[str]:
    return [textwrap.fill(printable(text), width, subsequent_indent="  ", break_on_hyphens=False) for text in texts]


def _table(table: Table, width: int) -> Iterator[list[str]]:
    """Lay out a table. Columns that do not fit continue in a table below, and an overlong label gets its own line."""
    columns = [
        [*header.rpartition("\n")[::2], *(printable(row[number]) for row in table.rows)]
        for number, header in enumerate(table.headers)
    ]
    labels, *others = columns
    widths = [max(map(len, column)) for column in others]
    label_width = min(max(map(len, labels)), max(width // 3, width - sum(widths) - len(widths) - 2))
    while others:
        count = max(1, sum(label_width + sum(widths[: n + 1]) + n + 2 <= width for n in range(len(others))))
        yield list(_lines(labels, label_width, others[:count], count == len(others) and table.ends_in_words, width))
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
