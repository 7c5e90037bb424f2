"""Reads a user's table from CSV, JSON or Parquet. Columns are found by role, and errors name the line."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec import Raw
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.files.columns import Columns, LeftOut, plain
from harness.traffic.files.csv_rows import Records, csv_rows, find_header
from harness.traffic.files.json_rows import JSON_SUFFIXES, Fields, decode_fields, json_rows
from harness.traffic.files.limits import MAX_COLUMNS, Limits
from harness.traffic.files.text import format_suffix, open_text
from harness.traffic.rows import MAX_TOKENS

FOOTERS = ("total", "total:", "totals", "grandtotal", "```")
"""A last row that starts with one of these is a spreadsheet's summary, or closes a block pasted from Markdown.

In a trace it is refused, as it has no time.
"""
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
BATCH_ROWS = 2**15
MAX_CELL_LENGTH = 256

Cell = str | Raw
"""A text, or the `Raw` of a JSON array or object."""
Row = tuple[int, dict[str, Cell], dict[str, str]]
"""A row's number, its cell for each role that it has, and the name of each such role's column."""


class RowReader:
    """Yields a table's rows one at a time. Its attributes are complete once all have been read.

    With `is_prose`, the file must be valid UTF-8, a spreadsheet's last row of totals is left out, and a JSON row may be
    a bare text, which has the first required role.
    """

    def __init__(self, limits: Limits, columns: Columns, is_prose: bool) -> None:
        self.path = limits.path
        self.counted_in = "line"
        self.spellings: dict[str, str] = {}
        self.left_out = LeftOut()
        self._limits = limits
        self._columns = columns
        self._is_prose = is_prose
        self._errors = "strict" if is_prose else "replace"

    def __iter__(self) -> Iterator[Row]:
        yield from self._json_rows() if format_suffix(self.path) in (*JSON_SUFFIXES, ".parquet") else self._csv_rows()
        for role in self._columns.usual:
            if self.spellings and role in self._columns.mapped and role not in self.spellings:
                raise self._columns.missing(str(self.path), role, [*self.spellings.values(), *self.left_out])

    def fault(self, number: int, cause: str) -> InputError:
        return InputError(f"{self.path}, {self.counted_in} {number}: {cause}")

    def _csv_rows(self) -> Iterator[Row]:
        with open_text(self._limits, self._errors) as file:
            header = find_header(self._limits, file, self._columns)
            positions = self._columns.positions(header.names)
            self.spellings = {role: header.names[at] for role, at in positions.items()}
            self.left_out.update(name for at, name in enumerate(header.names) if name and at not in positions.values())
            if header.follows_text:
                self.left_out.add(f"the text above the header on line {header.line}")
            unnamed = [at for at, name in enumerate(header.names) if not name]
            rows = csv_rows(self._limits, file, header)
            for number, cells in self._without_footer(rows) if self._is_prose else rows:
                for at in unnamed:
                    if cells[at].strip():
                        self.left_out.add(f"column {at + 1} (it has no name)")
                found: dict[str, Cell] = {role: cells[at].strip() for role, at in positions.items()}
                if any(found.values()):
                    yield number, found, self.spellings
                else:
                    self.left_out.add("rows that are empty in the columns used")

    def _without_footer(self, rows: Records) -> Records:
        last = next(rows, None)
        if not last:
            return
        for row in rows:
            yield last
            last = row
        number, cells = last
        first_cell = next(filter(str.strip, cells))
        if plain(first_cell) in FOOTERS:
            self.left_out.add(f"{first_cell!r} on line {number}")
        else:
            yield last

    def _json_rows(self) -> Iterator[Row]:
        keys_by_role = lru_cache(64)(self._keys_by_role)
        with json_rows(self._limits, self._is_row, self.left_out, self._errors) as (rows, self.counted_in):
            for number, text in rows:
                try:
                    fields = self._fields(text)
                    if len(fields) > MAX_COLUMNS:
                        raise self.fault(number, f"it is over the limit of {MAX_COLUMNS:,} columns")
                    keys = keys_by_role(tuple(fields))
                    cells = {role: _cell(fields[key]) for role, key in keys.items()}
                except (msgspec.DecodeError, RecursionError) as error:
                    where = f"{self.path}, {self.counted_in} {number}"
                    raise InputError(f"{where} is not JSON with one object for each row: {error}") from None
                role = self._columns.lacking(keys)
                if role:
                    raise self._columns.missing(f"{self.path}, {self.counted_in} {number}", role, list(fields))
                yield number, cells, keys

    def _fields(self, text: bytes) -> Fields:
        if self._is_prose and text.startswith(b'"'):
            return {self._columns.required[0]: Raw(text.strip())}
        fields = decode_fields(text)
        if not _is_batch_line(fields):
            return fields
        self.left_out.update(key for key in fields if key != "body")
        return decode_fields(fields["body"])

    def _is_row(self, fields: Fields) -> bool:
        return _is_batch_line(fields) or not self._columns.lacking(self._columns.positions(list(fields)))

    def _keys_by_role(self, keys: tuple[str, ...]) -> dict[str, str]:
        found = {role: keys[at] for role, at in self._columns.positions(keys).items()}
        self.spellings.update(found)
        self.left_out.update(key for key in keys if key not in found.values())
        return found


def _is_batch_line(fields: Fields) -> bool:
    """A line of OpenAI's batch format wraps the request."""
    return "body" in fields and "url" in fields


def _cell(value: Raw) -> Cell:
    text = str(value, "utf-8")
    if text[0] == '"':
        return msgspec.json.decode(value, type=str)
    if text[0] in "[{":
        return value.copy()  # Otherwise it would keep its whole line in memory.
    return "" if text == "null" else text


def text_of(cell: Cell) -> str:
    return (cell if isinstance(cell, str) else str(cell, "utf-8")).strip()


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame
    """A column of text for each role found, indexed by line."""
    spellings: dict[str, str]
    """The name of each role's column in the file."""
    counted_in: str
    unread: list[str]
    """The names of the file's other parts."""

    @property
    def names(self) -> dict[str, str]:
        return {role: plain(name) for role, name in self.spellings.items()}

    def tokens(self, role: str, may_be_empty: bool = False) -> NDArray[np.float64]:
        cells = _ungrouped(self.cells[role])
        # 1.000 might be one or a thousand, so only one or two decimal zeros are taken to be decimals.
        whole = cells.str.fullmatch(r"\+?[0-9]{1,7}(\.00?)?|[0-9](\.[0-9]+)?[eE]\+?0?[0-6]")
        counts = cells.where(whole).astype("float64[pyarrow]").to_numpy(float, na_value=np.nan).round(6)
        good = ((counts <= MAX_TOKENS) & (counts % 1 == 0)) | (may_be_empty & (cells == "").to_numpy())
        self.require(cells, good, f"a count of tokens in plain digits, up to {MAX_TOKENS}")
        return np.asarray(counts, dtype=np.float64)

    def require(self, cells: "pd.Series[str]", good: NDArray[np.bool_], expected: str) -> None:
        if not good.all():
            row = int(good.argmin())
            raise self.fault(cells.index[row], f"{cells.iloc[row][:60]!r} is not {expected}")

    def fault(self, line: object, cause: str) -> InputError:
        return InputError(f"{self.path}, {self.counted_in} {line}: {cause}")


def _ungrouped(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Remove thousands separators. Counts are integers, so 1,234 is unambiguous unless every value has decimals."""
    grouped = cells.str.fullmatch("[1-9][0-9]{0,2}([,.' \u00a0\u202f\u2019][0-9]{3})+")
    if not grouped.any() or cells[grouped].str.fullmatch("[0-9]+[,.]000").all():
        return cells
    if cells.str.fullmatch(r"[0-9]+\.[0-9]{3}").all():
        return cells
    return cells.mask(grouped, cells.str.replace("[^0-9]", "", regex=True))


def read_table(path: Path, columns: Columns, list_roles: Container[str] = ()) -> Table:
    """Read whole columns. They are packed a batch at a time, since a trace has millions of rows.

    Only the cells of `list_roles` may be long.
    """
    reader = RowReader(Limits(path), columns, is_prose=False)
    batches = []
    numbers: list[int] = []
    rows: list[dict[str, Cell]] = []

    def pack() -> None:
        roles = dict.fromkeys([*columns.required, *reader.spellings])
        texts = {role: [text_of(row.get(role, "")) for row in rows] for role in roles}
        batches.append(pd.DataFrame(texts, np.array(numbers, np.int64), dtype=str))
        numbers.clear()
        rows.clear()

    for number, cells, names in reader:
        for role, cell in cells.items():
            if len(cell) > MAX_CELL_LENGTH and role not in list_roles:
                cause = f"its {names[role]} is over the limit of {MAX_CELL_LENGTH} characters"
                raise reader.fault(number, f"{cause} for a number, a time or a name. For texts, use --prompts")
        numbers.append(number)
        rows.append(cells)
        if len(rows) == BATCH_ROWS:
            pack()
    pack()
    return Table(path, pd.concat(batches).fillna(""), reader.spellings, reader.counted_in, list(reader.left_out))
