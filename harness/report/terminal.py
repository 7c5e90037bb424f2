"""The summary for a terminal. Plain text: nothing in a label or a message can become markup."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from harness.report import sweep, tuning, verdicts
from harness.report.content import Section, sections, terms
from harness.report.notes import top_findings
from harness.report.text import Table, inert, printable
from harness.report.tuning import EquivalentConfig
from harness.store.summary import Summary


def render(
    summary: Summary,
    report_path: Path,
    width: int,
    warnings: Sequence[str] = (),
    equivalent_configs: Sequence[EquivalentConfig] = (),
) -> str:
    parts = sections(summary)
    if summary.sweep:
        legend, notes = _legend(sweep.terms(summary.sweep), width), _wrap(sweep.notes(summary), width)
        paragraphs = [legend, _wrap([sweep.setting(summary)], width), *_table(sweep.table(summary.sweep), width), notes]
    else:
        paragraphs = [_legend(terms(parts), width), *(lines for each in parts for lines in _section(each, width))]
    top = top_findings(summary)
    findings = [f"- {each.target}{f' on {each.profile}' * (len(parts) > 1)}: {each.message}" for each in top]
    lines = ["Findings"] * bool(top)
    for finding, text in zip(top, findings, strict=True):
        lines += _wrap([text], width)
        if finding.prediction:  # A command stays on one line, so that it can be copied.
            lines.append(f"  To confirm: {printable(finding.prediction.command)}")
    if top and (more := len(summary.findings) - len(top)):
        lines.append(f"- and {more} more, in the report")
    paragraphs.append(lines)
    for capacity in summary.capacity:
        paragraphs.append(_wrap([f"{capacity.target} on {capacity.profile}, by rate:"], width))
        paragraphs += _table(verdicts.curve_table(capacity), width)
    if summary.tuning:
        for title, table in tuning.tables(summary.tuning).items():
            paragraphs += [[f"{title}:"], *_table(table, width)] if table.rows else []
        paragraphs.append(_wrap(tuning.notes(summary.tuning), width))
    for each in equivalent_configs:
        paragraphs.append(
            [
                *_wrap([f"For {each.server}. {each.difference}"], width),
                *(f"    {printable(line)}" for line in each.lines),
            ]
        )
    if summary.checks:
        paragraphs += [
            *_table(verdicts.checks_table(summary.checks), width),
            _wrap(verdicts.check_reasons(summary), width),
        ]
    paragraphs.append(_wrap(verdicts.design_notes(summary), width))
    paragraphs.append(_wrap([*warnings, *verdicts.answers(summary), verdicts.verdict_line(summary) or ""], width))
    paragraphs.append([f"Report: {printable(str(report_path))}"])
    return inert("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def _legend(meanings: Mapping[str, str], width: int) -> list[str]:
    lines = (
        textwrap.wrap(f"  {name:<14} {meaning}", width, subsequent_indent=" " * 17)
        for name, meaning in meanings.items()
    )
    return [line for wrapped in lines for line in wrapped]


def _section(section: Section, width: int) -> Iterator[list[str]]:
    yield _wrap([f"{section.profile}: {section.setting}"], width)
    yield from _table(section.overview, width)
    if section.turns.rows:
        yield from _table(section.turns, width)
    if section.is_ranked and section.brief_ratios.rows:
        yield from _table(section.brief_ratios, width)
    yield _wrap(section.notes, width)


def _wrap(texts: list[str], width: int) -> list[str]:
    return [
        line
        for text in texts
        for line in textwrap.wrap(printable(text), width, subsequent_indent="  ", break_on_hyphens=False)
    ]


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
            cells = [top * (top != left) for top, left in zip(cells, ["", *cells], strict=False)]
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
