"""`report.md`, and the short `summary.md` for a pull request."""

import re

import jinja2

from harness.report import causes, checks, content, exhibits, notes, tuning
from harness.report.answer import Answer
from harness.report.text import Table, listing, printable


class _Markdown(str):
    """Text that is already escaped."""


def render(name: str, answer: Answer) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report"),
        finalize=_escape,  # Jinja applies this to every value that the template prints.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"table": _table, "code": _code, "settings": listing}
    environment.globals |= {"causes": causes, "checks": checks, "content": content, "exhibits": exhibits}
    environment.globals |= {"notes": notes, "tuning": tuning}
    template = environment.get_template(f"{name}.j2")
    sections = content.sections(answer.summary)
    return template.render(answer=answer, summary=answer.summary, manifest=answer.manifest, sections=sections)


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
