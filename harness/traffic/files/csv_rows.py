"""The header and the rows of a CSV or TSV file, as spreadsheets and people save them."""

import csv
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Final, NamedTuple, TextIO

from harness.errors import InputError
from harness.traffic.files.columns import Columns, plain
from harness.traffic.files.limits import MAX_COLUMNS, MAX_ROW_BYTES, Limits
from harness.traffic.files.text import format_suffix, numbered_lines

HEADER_WITHIN_LINES = 20
MAX_HEADER_BYTES = 2**20

Records = Iterator[tuple[int, list[str]]]
"""The cells of each row, with its first line."""

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # The default is less than a long prompt.


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    follows_text: bool
    """Whether the lines above it hold anything."""


def find_header(limits: Limits, file: TextIO, columns: Columns) -> Header:
    """Return the first line that has the required columns. An error describes the line that came nearest."""
    nearest = Header(1, ",", [], follows_text=False)
    nearest_found: dict[str, int] = {}
    follows_text = False
    for number, line in islice(numbered_lines(limits, file), HEADER_WITHIN_LINES):
        # A line with no delimiter is a header of one column, and has the first that is listed.
        delimiters = "\t,;|" if format_suffix(limits.path) == ".tsv" else ",;\t|"
        readings = [Header(number, each, _names_in(line, each), follows_text) for each in delimiters]
        for header in sorted(readings, key=lambda each: len(each.names), reverse=True):
            found = columns.positions(header.names)
            if not columns.lacking(found):
                _refuse_repeats(limits, header, found)
                return header
            if (len(found), len(header.names)) > (len(nearest_found), len(nearest.names)):
                nearest = header
                nearest_found = found
        if line.strip(",;|\t\n ") and not line.startswith("```"):
            follows_text = True
    role = columns.lacking(nearest_found)
    assert role
    raise columns.missing(f"{limits.path}, line {nearest.line}", role, nearest.names)


def _names_in(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:MAX_HEADER_BYTES]], delimiter=delimiter), [])
    return [name.strip() for name in cells[:MAX_COLUMNS]]


def _refuse_repeats(limits: Limits, header: Header, found: dict[str, int]) -> None:
    names = list(map(plain, header.names))
    for position in found.values():
        if names.count(names[position]) > 1:
            name = header.names[position]
            raise InputError(f"{limits.path}, line {header.line}: two columns are named {name!r}: remove one")


def csv_rows(limits: Limits, file: TextIO, header: Header) -> Records:
    """Yield each row below the header that is not blank. Each has a cell for every column."""
    width = len(header.names)
    is_quoted = header.delimiter != "\t" or _follows_csv_quoting(limits, file, header)
    for number, cells in _records(limits, file, header, is_quoted, is_strict=False):
        if len(cells) != width:
            # A row may end in a delimiter. A value past the last column means that the cells have shifted.
            for extra in filter(str.strip, cells[width:]):
                raise InputError(f"{limits.path}, line {number}: {extra[:60]!r} is not under any column of the header")
            cells = cells[:width] + [""] * (width - len(cells))
        if "".join(cells).strip():
            yield number, cells


def _follows_csv_quoting(limits: Limits, file: TextIO, header: Header) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV. Other programs write quotation marks as ordinary text."""
    try:
        deque(_records(limits, file, header, is_quoted=True, is_strict=True), maxlen=0)
    except (csv.Error, InputError):
        return False
    return True


def _records(limits: Limits, file: TextIO, header: Header, is_quoted: bool, is_strict: bool) -> Records:
    first_line = header.line + 1
    row_bytes = 0

    def lines() -> Iterator[str]:
        nonlocal row_bytes
        for _, line in islice(numbered_lines(limits, file), header.line, None):
            row_bytes += len(line)
            if row_bytes > limits.max_row_bytes:
                raise limits.oversized_row(f"{limits.path}, line {first_line}")
            yield line
        if row_bytes:
            where = f"{limits.path}, line {first_line}"
            raise InputError(f"{where} is not well-formed CSV: a quotation mark is never closed")

    quoting: Final = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=header.delimiter, quoting=quoting, strict=is_strict)
    for cells in reader:
        yield first_line, cells
        first_line = header.line + reader.line_num + 1
        row_bytes = 0
