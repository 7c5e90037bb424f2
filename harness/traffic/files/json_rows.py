"""The rows of a file as JSON, one at a time.

The file may be JSON Lines, an array, objects that each span several lines, one object that wraps a list of rows, or
Parquet.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec
from msgspec import Raw

from harness.errors import InputError
from harness.traffic.files.columns import LeftOut
from harness.traffic.files.limits import MAX_ROW_BYTES, MAX_ROW_VALUES, Limits, oversized_row
from harness.traffic.files.parquet_rows import parquet_rows
from harness.traffic.files.text import format_suffix, is_gzip, numbered_lines, open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BLOCK_CHARACTERS = 2**18
LONGEST_TOKEN = 16
"""An error this near the end of what has been read may only mean that the rest has not been read yet."""

Fields = dict[str, Raw]
decode_fields = msgspec.json.Decoder(Fields).decode

_SPACE = re.compile(r"\s*")


class JsonRows(NamedTuple):
    rows: Iterator[tuple[int, bytes]]
    counted_in: str
    """What the number beside each row counts."""


@contextmanager
def json_rows(
    path: Path,
    is_row: Callable[[Fields], bool],
    left_out: LeftOut,
    errors: str = "strict",
    max_row_bytes: int = MAX_ROW_BYTES,
) -> Iterator[JsonRows]:
    """`is_row` tells a file of one row from an object that wraps the rows, whose other keys go to `left_out`."""
    if format_suffix(path) == ".parquet":
        yield JsonRows(enumerate(parquet_rows(path, max_row_bytes), 1), "row")
        return
    with open_text(path, errors) as file:
        if _Scanner(path, file, max_row_bytes).next_character() == "[":
            if is_gzip(path):  # Counting first is quick, so a file of too many items is refused before any is used.
                limits = Limits.of(path)
                for number, _ in _Scanner(path, file, max_row_bytes).items():
                    limits.check_rows(number, "items")
            yield JsonRows(_Scanner(path, file, max_row_bytes).items(), "item")
            return
        if _starts_with_a_whole_row(path, file, max_row_bytes):
            rows = _lines(path, file, max_row_bytes)
        else:
            rows = _Scanner(path, file, max_row_bytes).values()
        first = list(islice(rows, 2))
        wrapped = _wrapped_rows(first[0][1], is_row, left_out) if len(first) == 1 else None
        if wrapped is None:
            yield JsonRows(chain(first, rows), "line")
        else:
            yield JsonRows(enumerate(map(bytes, wrapped), 1), "item")


def _starts_with_a_whole_row(path: Path, file: TextIO, max_row_bytes: int) -> bool:
    try:
        for _, line in islice(_lines(path, file, max_row_bytes), 1):
            msgspec.json.decode(line, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _lines(path: Path, file: TextIO, max_row_bytes: int) -> Iterator[tuple[int, bytes]]:
    file.seek(0)
    for number, line in numbered_lines(path, file, max_row_bytes):
        if _is_oversized(line, max_row_bytes):
            raise oversized_row(f"{path}, line {number}", max_row_bytes)
        if not line.isspace():
            yield number, line.encode()


def _is_oversized(text: str, max_row_bytes: int) -> bool:
    """A value takes far more memory than its text, so values are counted by their marks before any is decoded."""
    if len(text) <= MAX_ROW_VALUES:
        return False
    return len(text) > max_row_bytes or sum(map(text.count, ",[{")) > MAX_ROW_VALUES


def _wrapped_rows(text: bytes, is_row: Callable[[Fields], bool], left_out: LeftOut) -> list[Raw] | None:
    try:
        fields = decode_fields(text)
        lists = {key: _items_of(value) for key, value in fields.items() if _opening(value) == b"["}
    except (msgspec.DecodeError, RecursionError):
        return None  # The caller reports it, as for any other row.
    tables = [key for key, items in lists.items() if items and _opening(items[0]) == b"{"]
    # `data` is the usual key of a wrapper, and also a column of some data sets.
    if is_row({key: value for key, value in fields.items() if key != "data" or key not in tables}):
        return None
    if not tables:
        return next(iter(lists.values()), None) if len(fields) == 1 else None
    chosen = max(tables, key=lambda key: (is_row(decode_fields(lists[key][0])), len(lists[key])))
    left_out.update(key for key in fields if key != chosen)
    return lists[chosen]


def _items_of(array: Raw) -> list[Raw]:
    return msgspec.json.decode(array, type=list[Raw])


def _opening(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


class _Scanner:
    """Cuts JSON values out of a file, from its start, and holds little more than one of them at a time."""

    def __init__(self, path: Path, file: TextIO, max_row_bytes: int) -> None:
        file.seek(0)
        self._path = path
        self._file = file
        self._max_row_bytes = max_row_bytes
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0
        self._line = 1

    def values(self) -> Iterator[tuple[int, bytes]]:
        """Yield each value of the file, with its first line."""
        while self.next_character():
            yield self._line, self._value()

    def items(self) -> Iterator[tuple[int, bytes]]:
        """Yield each item of the array that is the whole file, with its number."""
        self._skip("[")
        number = 0
        while self.next_character() != "]":
            if number:
                self._skip(",")
            number += 1
            yield number, self._value()
        self._skip("]")
        if self.next_character():
            raise self._fault(self._at, "more follows the end of its array")

    def next_character(self) -> str:
        """Move past any spaces, and return what follows them, which is empty at the end of the file."""
        while True:
            character = self._text[self._at : self._at + 1]
            if character.isspace():
                spaces = _SPACE.match(self._text, self._at)
                assert spaces
                self._move_to(spaces.end())
            elif character or not self._read_more():
                return character

    def _skip(self, mark: str) -> None:
        found = self.next_character()
        if found != mark:
            raise self._fault(self._at, f"expected {mark!r} or the array's end" if found else "the file is cut short")
        self._at += 1

    def _value(self) -> bytes:
        self.next_character()
        while True:
            try:
                _, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - LONGEST_TOKEN
                if not (is_unfinished and self._read_more()):
                    raise self._fault(error.pos, error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (RecursionError, ValueError) as error:
                raise self._fault(self._at, str(error)) from None
            else:
                value = self._text[self._at : end]
                self._move_to(end)
                return value.encode()

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        unused = self._text[self._at :]
        if _is_oversized(unused, self._max_row_bytes):
            raise oversized_row(f"{self._path}, line {self._line}", self._max_row_bytes)
        more = self._file.read(max(BLOCK_CHARACTERS, len(unused) // 4))
        if more:
            self._text = unused + more
            self._at = 0
        return bool(more)

    def _fault(self, position: int, cause: str) -> InputError:
        line = self._line + self._text.count("\n", self._at, position)
        return InputError(f"{self._path}, line {line} is not JSON with one object for each row: {cause}")
