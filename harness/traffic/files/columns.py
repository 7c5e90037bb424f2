"""Finds a file's columns by name, and keeps the names of what a reader leaves out."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import InputError

MAX_NAMED = 100
MAX_NAME_LENGTH = 80


class MissingColumn(InputError):
    def __init__(self, message: str, role: str) -> None:
        super().__init__(message)
        self.role = role


def plain(name: str) -> str:
    return re.sub(r"[\s_\"()\[\]-]", "", name).lower()


@dataclass(frozen=True)
class Columns:
    usual: Mapping[str, Sequence[str]]
    """For each role, the names that its column may have. The first listed wins."""
    required: Sequence[str]
    """The roles that every row has."""
    mapped: Mapping[str, str] = field(default_factory=dict)
    """The names from `--columns`, which replace the usual ones. It may have the roles of other kinds of file."""

    def names(self, role: str) -> Sequence[str]:
        return [self.mapped[role]] if role in self.mapped else self.usual[role]

    def positions(self, header: Sequence[str]) -> dict[str, int]:
        """Return where each role is among these column names."""
        plain_header = list(map(plain, header))
        return {
            role: plain_header.index(name)
            for role in self.usual
            for name in map(plain, reversed(self.names(role)))
            if name in plain_header
        }

    def lacking(self, found: Container[str]) -> str | None:
        """Return the first required role that was not found."""
        return next((role for role in self.required if role not in found), None)

    def missing(self, where: str, role: str, header: Sequence[str]) -> MissingColumn:
        listed = ", ".join(repr(name.strip()[:40]) for name in header[:20]) or "none"
        cause = f"no {role} column, which in a UTF-8 file is named {' or '.join(self.names(role))}"
        fix = f"Name it with --columns {role}=NAME"
        return MissingColumn(f"{where}: {cause}. The columns found are {listed}. {fix}", role)


class LeftOut:
    """The names of the parts of a file that have no effect on what is sent, each once, in the order found."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}

    def add(self, name: str) -> None:
        self._names[name[:MAX_NAME_LENGTH] if len(self._names) < MAX_NAMED else "others"] = None

    def update(self, names: Iterable[str]) -> None:
        for name in names:
            self.add(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


def left_out_warnings(path: Path | str, names: Iterable[str], advice: str = "") -> list[str]:
    listed = ", ".join(names)
    return [f"These parts of {path} are left out, and not sent: {listed}. {advice}".strip()] if listed else []
