"""Reads a user's table from CSV, JSON or Parquet. Columns are found by name, and errors name the line."""

import csv
import gzip
import re
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from msgspec import Raw
from numpy.typing import NDArray

from harness.errors import InputError
from harness.traffic.rows import MAX_TOKENS

MAX_FILE_BYTES, MAX_LINES = 2 * 2**30, 30_000_000
HEADER_WITHIN_LINES = 20
FOOTERS = ("total", "total:", "totals", "grandtotal", "```")
"""A last row that starts with one of these is a spreadsheet's summary, or closes a block pasted from Markdown.

In a trace it is refused, as it has no time.
"""
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")

Columns = Mapping[str, Sequence[str]]
"""For each role, the names that its column may have. The first listed wins."""

_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode


class MissingColumn(InputError):
    pass


@dataclass(frozen=True)
class Table:
    path: Path
    cells: pd.DataFrame
    """A column for each role found, indexed by line. A cell is text, or the `Raw` of a JSON array or object."""
    spellings: dict[str, str]
    """The name of each role's column in the file."""
    counted_in: str
    unread: list[str]
    """The names of the file's other columns."""

    @property
    def names(self) -> dict[str, str]:
        return {role: plain(name) for role, name in self.spellings.items()}

    def text(self, role: str) -> "pd.Series[str]":
        cells = self.cells[role]
        if cells.dtype == object:
            cells = cells.map(lambda cell: str(cell, "utf-8") if isinstance(cell, Raw) else cell)
        return cells.astype(str).str.strip()

    def tokens(self, role: str, may_be_empty: bool = False) -> NDArray[np.float64]:
        cells = _ungrouped(self.text(role))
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


def format_suffix(path: Path) -> str:
    """The suffix that gives the file's format, which comes before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file, or a gzip file of text, once its size is known to be within the limits."""
    _check_file(path)
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            size = lines = 0
            while block := file.read(2**20):
                _check_size(path, size := size + len(block), lines := lines + block.count(b"\n"))
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None


def _check_file(path: Path) -> None:
    if not path.is_file() and path.exists():
        raise InputError(f"{path} is not a plain file: save its content in one")
    _check_size(path, path.stat().st_size, 0)


def _check_size(path: Path, size_bytes: int, lines: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES // 2**30} GiB: cut out the part to use")
    if lines > MAX_LINES:
        raise InputError(f"{path} is over the limit of {MAX_LINES:,} lines: cut out the part to use")


def read_table(path: Path, columns: Columns, required: Sequence[str], is_prose: bool) -> Table:
    """Read a table. With `is_prose`, the file must be valid UTF-8, and quotes in a TSV file are literal text."""
    errors = "strict" if is_prose else "replace"
    if format_suffix(path) in (*JSON_SUFFIXES, ".parquet"):
        with json_entries(path, errors) as (entries, counted_in):
            return _read_json(path, entries, counted_in, columns, required)
    with open_text(path, errors) as file:
        try:
            return _read_csv(path, file, columns, required, is_prose)
        except (csv.Error, pd.errors.ParserError) as error:
            raise InputError(f"{path} is not well-formed CSV: {error}") from None


@contextmanager
def json_entries(path: Path, errors: str = "strict") -> Iterator[tuple[Iterable[str | Raw], str]]:
    """Open JSON Lines, a JSON array or Parquet. Yield its entries as JSON, and what an entry is called in a message."""
    if format_suffix(path) == ".parquet":
        yield _parquet_rows(path), "row"
        return
    with open_text(path, errors) as file:
        is_array = file.read(1000).lstrip().startswith("[")
        file.seek(0)
        yield (_items(file), "item") if is_array else (file, "line")


def _items(file: TextIO) -> Iterator[Raw]:
    yield from msgspec.json.decode(file.read(), type=list[Raw])


def _parquet_rows(path: Path) -> Iterator[Raw]:
    """Each row as a JSON object, so that its cells get the same checks as those of a text file."""
    _check_file(path)
    try:
        metadata = (file := pyarrow.parquet.ParquetFile(path)).metadata
        size_bytes = sum(metadata.row_group(each).total_byte_size for each in range(metadata.num_row_groups))
        _check_size(path, size_bytes, metadata.num_rows)
        for batch in file.iter_batches():
            yield from (Raw(msgspec.json.encode(row, enc_hook=str)) for row in batch.to_pylist())
    except pa.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from None


def plain(name: str) -> str:
    return re.sub(r"[\s_\"()\[\]-]", "", name).lower()


def _read_csv(path: Path, file: TextIO, columns: Columns, required: Sequence[str], is_prose: bool) -> Table:
    plain_tabs = is_prose and format_suffix(path) == ".tsv"
    line, delimiter, spelled = _find_header(path, list(islice(file, HEADER_WITHIN_LINES)), columns, required)
    header = list(map(plain, spelled))
    file.seek(0)
    width = len(header)
    rows = pd.read_csv(
        file,
        sep="\t" if plain_tabs else delimiter,
        quoting=csv.QUOTE_NONE if plain_tabs else csv.QUOTE_MINIMAL,
        skiprows=line - 1,
        header=None,
        names=range(width + 1),
        dtype=str,
        skip_blank_lines=False,
        na_filter=False,
    )[1:]
    # Count the line breaks inside quoted cells.
    breaks = sum(rows[column].str.count("\n").to_numpy(int) for column in rows)
    rows.index += line + np.cumsum(breaks) - breaks
    positions = _positions(header, columns)
    cells = pd.DataFrame({role: rows[position].str.strip() for role, position in positions.items()})
    spellings = {role: spelled[at].strip() for role, at in positions.items()}
    unread = [name.strip() for at, name in enumerate(spelled) if name.strip() and at not in positions.values()]
    last = rows[(rows != "").any(axis=1)].tail(1)
    if is_prose and len(last) and plain(footer := next(filter(None, last.iloc[0]))) in FOOTERS:
        cells = cells.drop(last.index)
        unread.append(f"{footer!r} on line {last.index[0]}")
    table = Table(path, cells[(cells != "").any(axis=1)], spellings, "line", unread)
    # The spare last column lets a row end in a delimiter. A value there means that the cells have shifted.
    table.require(rows[width], (rows[width].str.strip() == "").to_numpy(), "under any column of the header")
    return table


def _find_header(path: Path, lines: list[str], columns: Columns, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its column names."""
    best: tuple[int, int, dict[str, int], list[str]] = (0, 1, {}, [])
    for number, line in enumerate(lines, 1):
        for delimiter in ",;\t|":
            header = list(map(plain, spelled := next(csv.reader([line], delimiter=delimiter), [])))
            found = _positions(header, columns)
            if not found.keys() >= set(required):
                best = max(best, (len(found), number, found, spelled), key=lambda each: (each[0], len(each[3])))
            elif twice := [spelled[position] for position in found.values() if header.count(header[position]) > 1]:
                raise InputError(f"{path}, line {number}: two columns are named {twice[0]!r}: remove one")
            else:
                return number, delimiter, spelled
    raise _missing(f"{path}, line {best[1]}", best[2], best[3], columns, required)


def _read_json(
    path: Path, entries: Iterable[str | Raw], counted_in: str, columns: Columns, required: Sequence[str]
) -> Table:
    names: dict[str, str] = {}
    unread: dict[str, None] = {}

    @cache
    def keys_in_order(keys: tuple[str, ...]) -> list[str | None]:
        """Return the key for each role, in an object that has these keys."""
        found = {role: keys[at] for role, at in _positions([plain(key) for key in keys], columns).items()}
        if not found.keys() >= set(required):
            raise _missing(f"{path}, {counted_in} {number}", found, keys, columns, required)
        names.update(found)
        unread.update(dict.fromkeys(key for key in keys if key not in found.values()))
        return [found.get(role) for role in columns]

    number = 0
    numbers: list[int] = []
    values: list[Raw | None] = []
    try:
        for number, entry in enumerate(entries, 1):
            if isinstance(entry, str) and entry.isspace():
                continue
            row: dict[Any, Raw] = _decode_object(entry)
            if "body" in row and "url" in row:  # A line of OpenAI's batch format wraps the request.
                row = dict[Any, Raw](_decode_object(row["body"]))
            values += map(row.get, keys_in_order(tuple(row)))
            numbers.append(number)
        found = {
            role: pd.Series(_cells(values[at :: len(columns)]), numbers)
            for at, role in enumerate(columns)
            if role in names or role in required
        }
    except (msgspec.DecodeError, RecursionError) as error:
        where = f"{path}, {counted_in} {number}" if number else path
        raise InputError(f"{where} is not JSON with one object for each row: {error}") from None
    return Table(path, pd.DataFrame(found), names, counted_in, list(unread))


def _cells(values: list[Raw | None]) -> NDArray[np.object_]:
    def cell(value: Raw | None) -> str | Raw:
        if value is None or (text := str(value, "utf-8")) == "null":
            return ""
        return value if text[0] in "[{" else msgspec.json.decode(value, type=str) if text[0] == '"' else text

    return np.fromiter(map(cell, values), object, len(values))


def _positions(header: list[str], columns: Columns) -> dict[str, int]:
    return {
        role: header.index(name)
        for role, names in columns.items()
        for name in map(plain, reversed(names))
        if name in header
    }


def _missing(
    where: str, found: Container[str], names: Sequence[str], columns: Columns, required: Sequence[str]
) -> MissingColumn:
    role = next(role for role in required if role not in found)
    listed = ", ".join(repr(name.strip()[:40]) for name in names[:20]) or "none"
    cause = f"no {role} column, which in a UTF-8 file is named {' or '.join(columns[role])}"
    return MissingColumn(f"{where}: {cause}. The columns found are {listed}")
