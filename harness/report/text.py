"""Formats figures and tables as text, and makes text from users and servers safe to show."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from harness.store.result import Counts, Distribution

MISSING = "–"
ESTIMATED = "~"
FEW, FEW_BEYOND = "*", 10
"""`FEW` marks a percentile with fewer than `FEW_BEYOND` samples beyond it."""
Row = dict[str, str]
"""The cells of one row of a table, by their headers."""


class Detail(str):
    """A sentence that backs up a verdict, but that one screen can do without."""


@dataclass(frozen=True)
class Table:
    headers: list[str]
    """A header may have two lines."""
    rows: list[list[str]]
    """Each row is a label followed by figures."""

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Table":
        """A table of the columns that have a figure in some row. Every row has the same headers."""
        rows = list(rows)
        headers = list(rows[0]) if rows else []
        kept = headers[:1] + [header for header in headers[1:] if any(row[header] != MISSING for row in rows)]
        return cls(kept, [[row[header] for header in kept] for row in rows])

    def without(self, header: str) -> "Table":
        kept = [number for number, each in enumerate(self.headers) if each != header]
        return Table([self.headers[number] for number in kept], [[row[number] for number in kept] for row in self.rows])

    @property
    def ends_in_words(self) -> bool:
        return any(row[-1][:1].isalpha() for row in self.rows)

    def terms_used(self, meanings: Mapping[str, str]) -> dict[str, str]:
        shown = " ".join(cell for row in (self.headers, *self.rows) for cell in row).replace("\n", " ")
        return {name: meaning for name, meaning in meanings.items() if name in shown}


class Exhibit(NamedTuple):
    """Tables under one title, and the notes that go below them."""

    title: str
    tables: list[Table]
    notes: list[str]


def clipped(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def printable(text: str) -> str:
    """Return the text on one line, without the control characters that a terminal would interpret."""
    return "".join(character if character.isprintable() else " " for character in text)


def inert(text: str) -> str:
    """Break up whatever a CI runner would read as a command, wherever the text's lines happen to begin.

    GitHub's start a line with `::`. Its older ones, and those of Azure and TeamCity, start with `##` anywhere.
    """
    text = re.sub(r"(?m)^(\s*):(?=:)", r"\1: ", text)
    return re.sub(r"##(?=\w*\[)", "## ", text)


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 0.995 or not value else f"{value:.2f}"


def rate(rate_rps: float | None) -> str:
    """A search chooses rates of three significant digits. With fewer, a confirmed one might be rounded up."""
    return f"{rate_rps:.3g}" if rate_rps and rate_rps < 100 else number(rate_rps)


def money(value: float | None) -> str:
    return MISSING if not value else f"{value:,.2f}" if value >= 1 else f"{Decimal(f'{value:.3g}'):f}"


def percent(fraction: float | None) -> str:
    """Format a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction is None:
        return MISSING
    return "<1%" if 0 < fraction <= 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else f"{value:.2g}" if value < 0.1 else number(value)


def percentile(distribution: Distribution | None, name: str) -> str:
    """Format the field `name` of the distribution, with a mark if few samples lie beyond it."""
    if not distribution or (value := getattr(distribution, name)) is None:
        return MISSING
    beyond = distribution.samples * {"p50": 500, "p90": 100, "p95": 50, "p99": 10, "p999": 1}.get(name, 0) // 1000
    has_few = name.startswith("p") and beyond < FEW_BEYOND
    return number(value) + FEW if has_few else number(value)


def percentile_cells(metric: str, distribution: Distribution | None, *names: str) -> Row:
    return {f"{metric}\n{name} ms": percentile(distribution, name) for name in names}


def failure_cells(requests: Counts) -> Row:
    """A refusal that was meant is no failure to a reader."""
    return {"failed": f"{requests.faults:,}", "throttled": f"{requests.throttled:,}" if requests.throttled else MISSING}


def listing(settings: Mapping[str, object]) -> str:
    """Format the settings that have a value as `key=value` pairs."""
    return ", ".join(f"{key}={setting_text(value)}" for key, value in settings.items() if value not in (None, [], {}))


def setting_text(value: object) -> str:
    if isinstance(value, list):
        return "+".join(map(setting_text, value))
    if isinstance(value, dict):
        return f"({listing(value)})"
    return f"{value:g}" if isinstance(value, float) else str(value)
