"""`report.md`, and the short `summary.md` for a pull request."""

import re

import jinja2

from harness.report import content, notes, sweep, tuning, verdicts
from harness.report.causes import CAUSES
from harness.report.text import Table, listing, printable
from harness.store.records import Manifest
from harness.store.summary import Summary


class _Markdown(str):
    """Text that is already escaped."""


def render(name: str, summary: Summary, manifest: Manifest) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report"),
        finalize=_escape,  # Jinja applies this to every value that the template prints.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"table": _table, "code": _code, "settings": listing}
    template = environment.get_template(f"{name}.j2")
    return template.render(
        summary=summary,
        verdicts=verdicts,
        notes=notes,
        sweep=sweep,
        tuning=tuning,
        content=content,
        causes=CAUSES,
        sections=content.sections(summary),
        manifest=manifest,
    )


def paragraphs(heading: str, texts: list[str]) -> str:
    return "\n\n".join([f"## {_escape(heading)}", *map(_escape, texts)]) + "\n"


def _escape(value: object) -> str:
    if isinstance(value, _Markdown):
        return value
    # An underscore between letters is not emphasis, and setting names are full of them, so those are not escaped.
    return re.sub(
        r"[\\`*\[\]<>|~&$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=[Ww]{3})\.", r"\\\g<0>", printable(str(value))
    )


def _code(text: str) -> _Markdown:
    """Format one line as an indented code block. Unlike a fenced block, no text on that line can close it."""
    return _Markdown(f"    {printable(text)}")


def _table(table: Table) -> _Markdown:
    headers = [header.replace("\n", " ") for header in table.headers]
    rows = [[_escape(cell) for cell in row] for row in (headers, *table.rows)]
    rows.insert(1, ["---"] + ["--:"] * (len(headers) - 1))
    return _Markdown("\n".join(f"| {' | '.join(row)} |" for row in rows))
