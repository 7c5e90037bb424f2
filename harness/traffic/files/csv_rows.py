"""The header and the rows of a CSV or TSV file, as spreadsheets and people save them."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from harness.errors import InputError
from harness.traffic.files.columns import Columns, plain
from harness.traffic.files.limits import MAX_COLUMNS, MAX_ROW_BYTES, oversized_row
from harness.traffic.files.text import numbered_lines

HEADER_WITHIN_LINES = 20
MAX_HEADER_BYTES = 2**20

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # The default is less than a long prompt.


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    follows_text: bool
    """Whether the lines above it hold anything."""


def find_header(path: Path, file: TextIO, columns: Columns) -> Header:
    """Return the first line that has the required columns. An error describes the line that came nearest."""
    nearest = Header(1, ",", [], follows_text=False)
    nearest_found: dict[str, int] = {}
    follows_text = False
    for number, line in islice(numbered_lines(path, file), HEADER_WITHIN_LINES):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:MAX_HEADER_BYTES]], delimiter=delimiter), [])
            header = Header(number, delimiter, [name.strip() for name in cells[:MAX_COLUMNS]], follows_text)
            found = columns.positions(header.names)
            if not columns.lacking(found):
                _refuse_repeats(path, header, found)
                return header
            if (len(found), len(header.names)) > (len(nearest_found), len(nearest.names)):
                nearest = header
                nearest_found = found
        if line.strip(",;|\t\n ") and not line.startswith("```"):
            follows_text = True
    role = columns.lacking(nearest_found)
    assert role
    raise columns.missing(f"{path}, line {nearest.line}", role, nearest.names)


def _refuse_repeats(path: Path, header: Header, found: dict[str, int]) -> None:
    names = list(map(plain, header.names))
    for position in found.values():
        if names.count(names[position]) > 1:
            name = header.names[position]
            raise InputError(f"{path}, line {header.line}: two columns are named {name!r}: remove one")


def csv_rows(path: Path, file: TextIO, header: Header, has_quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield each row below the header that is not blank, with its first line. Each has a cell for every column."""
    width = len(header.names)
    first_line = header.line + 1
    row_bytes = 0

    def lines() -> Iterator[str]:
        nonlocal row_bytes
        for _, line in islice(numbered_lines(path, file), header.line, None):
            row_bytes += len(line)
            if row_bytes > MAX_ROW_BYTES:
                raise oversized_row(f"{path}, line {first_line}", MAX_ROW_BYTES)
            yield line
        if row_bytes:
            raise InputError(f"{path}, line {first_line} is not well-formed CSV: a quotation mark is never closed")

    file.seek(0)
    reader = csv.reader(
        lines(), delimiter=header.delimiter, quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    )
    for cells in reader:
        if len(cells) != width:
            # A row may end in a delimiter. A value past the last column means that the cells have shifted.
            for extra in filter(str.strip, cells[width:]):
                cause = f"{extra[:60]!r} is not under any column of the header"
                raise InputError(f"{path}, line {first_line}: {cause}")
            cells = cells[:width] + [""] * (width - len(cells))
        if "".join(cells).strip():
            yield first_line, cells
        first_line = header.line + reader.line_num + 1
        row_bytes = 0
