"""Figures and tables as text, and the text of users and servers made safe to show."""

from collections.abc import Mapping
from dataclasses import dataclass

from harness.store.summary import Distribution

MISSING = "–"
FEW, FEW_BEYOND = "*", 10
"""Marks a percentile with fewer samples than that beyond it."""


@dataclass(frozen=True)
class Table:
    headers: list[str]
    """A header may have two lines."""
    rows: list[list[str]]
    """A label, and then figures."""

    @property
    def ends_in_words(self) -> bool:
        return any(row[-1][:1].isalpha() for row in self.rows)

    def without_empty_columns(self) -> "Table":
        kept = [n for n in range(len(self.headers)) if not n or any(row[n] != MISSING for row in self.rows)]
        return Table([self.headers[n] for n in kept], [[row[n] for n in kept] for row in self.rows])


def printable(text: str) -> str:
    """One line, without the control characters that could steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 0.995 or not value else f"{value:.2f}"


def percent(fraction: float | None) -> str:
    """Never rounds to 0% or 100% what is not."""
    if fraction is None:
        return MISSING
    return "<1%" if 0 < fraction <= 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def ratio(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 10 else f"{value:.2g}" if value < 0.1 else number(value)


def percentile(distribution: Distribution | None, name: str) -> str:
    """`name` is a field of it."""
    if not distribution or (value := getattr(distribution, name)) is None:
        return MISSING
    beyond = distribution.samples * {"p50": 500, "p90": 100, "p95": 50, "p99": 10, "p999": 1}.get(name, 0) // 1000
    return number(value) + FEW * (name[0] == "p" and beyond < FEW_BEYOND)


def listing(settings: Mapping[str, object]) -> str:
    """Those that are set."""
    return ", ".join(f"{key}={_setting(value)}" for key, value in settings.items() if value not in (None, [], {}))


def _setting(value: object) -> str:
    if isinstance(value, list):
        return "+".join(map(_setting, value))
    return (
        f"({listing(value)})" if isinstance(value, dict) else f"{value:g}" if isinstance(value, float) else str(value)
    )
