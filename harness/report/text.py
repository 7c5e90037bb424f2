"""Figures and tables as text, and the text of users and servers made safe to show."""

from dataclasses import dataclass

MISSING = "–"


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
