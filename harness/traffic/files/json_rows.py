"""The rows of a file as JSON, one at a time.

The file may be JSON Lines, an array, objects that each span several lines, one object that wraps a list of rows, or
Parquet.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import TextIO

import msgspec
from msgspec import Raw

from harness.errors import InputError
from harness.traffic.files.columns import LeftOut
from harness.traffic.files.limits import MAX_ROW_VALUES, Limits
from harness.traffic.files.parquet_rows import parquet_rows
from harness.traffic.files.text import format_suffix, is_gzip, numbered_lines, open_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
BLOCK_CHARACTERS = 2**18
LONGEST_TOKEN = 16
"""An error this near the end of what has been read may only mean that the rest has not been read yet."""

Rows = Iterator[tuple[int, bytes]]
Fields = dict[str, Raw]
decode_fields = msgspec.json.Decoder(Fields).decode
_decode_items = msgspec.json.Decoder(list[Raw]).decode

_SPACE = re.compile(r"\s*")


@contextmanager
def json_rows(
    limits: Limits, is_row: Callable[[Fields], bool], left_out: LeftOut, errors: str = "strict"
) -> Iterator[tuple[Rows, str]]:
    """Give the numbered rows, and the word for what their numbers count.

    `is_row` tells a file of one row from an object that wraps the rows, whose other keys go to `left_out`.
    """
    if format_suffix(limits.path) == ".parquet":
        yield enumerate(parquet_rows(limits), 1), "row"
        return
    with open_text(limits, errors) as file:
        if _Scanner(limits, file).next_character() == "[":
            # Counting first is quick, so a file of too many items is refused before any is used.
            if is_gzip(limits.path):
                for number, _ in _Scanner(limits, file).items():
                    limits.check_rows(number, "items")
            yield _Scanner(limits, file).items(), "item"
            return
        rows = _lines(limits, file) if _starts_with_a_whole_row(limits, file) else _Scanner(limits, file).values()
        first = list(islice(rows, 2))
        wrapped = _wrapped_rows(first[0][1], is_row, left_out) if len(first) == 1 else None
        if wrapped is None:
            yield chain(first, rows), "line"
        else:
            yield enumerate(map(bytes, wrapped), 1), "item"


def _starts_with_a_whole_row(limits: Limits, file: TextIO) -> bool:
    try:
        for _, line in islice(_lines(limits, file), 1):
            msgspec.json.decode(line, type=Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _lines(limits: Limits, file: TextIO) -> Rows:
    for number, line in numbered_lines(limits, file):
        _check_size(limits, number, line)
        if not line.isspace():
            yield number, line.encode()


def _check_size(limits: Limits, line: int, text: str) -> None:
    """A value takes far more memory than its text, so values are counted by their marks before any is decoded."""
    has_too_many_values = len(text) > MAX_ROW_VALUES and sum(map(text.count, ",[{")) > MAX_ROW_VALUES
    if has_too_many_values or len(text) > limits.max_row_bytes:
        raise limits.oversized_row(f"{limits.path}, line {line}")


def _wrapped_rows(text: bytes, is_row: Callable[[Fields], bool], left_out: LeftOut) -> list[Raw] | None:
    try:
        fields = decode_fields(text)
        lists = {key: _decode_items(value) for key, value in fields.items() if opening(value) == b"["}
    except (msgspec.DecodeError, RecursionError):
        return None  # The caller reports it, as for any other row.
    tables = [key for key, items in lists.items() if items and opening(items[0]) == b"{"]
    # `data` is the usual key of a wrapper, and also a column of some data sets.
    if is_row({key: value for key, value in fields.items() if key != "data" or key not in tables}):
        return None
    if not tables:
        return next(iter(lists.values()), None) if len(fields) == 1 else None
    chosen = max(tables, key=lambda key: (is_row(decode_fields(lists[key][0])), len(lists[key])))
    left_out.update(key for key in fields if key != chosen)
    return lists[chosen]


def opening(value: Raw) -> bytes:
    return bytes(memoryview(value)[:1])


class _Scanner:
    """Cuts JSON values out of a file, from its start, and holds little more than one of them at a time."""

    def __init__(self, limits: Limits, file: TextIO) -> None:
        file.seek(0)
        self._limits = limits
        self._file = file
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0
        self._line = 1

    def values(self) -> Rows:
        """Yield each value of the file, with its first line."""
        while self.next_character():
            yield self._line, self._value()

    def items(self) -> Rows:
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
        _check_size(self._limits, self._line, unused)
        more = self._file.read(max(BLOCK_CHARACTERS, len(unused) // 4))
        if more:
            self._text = unused + more
            self._at = 0
        return bool(more)

    def _fault(self, position: int, cause: str) -> InputError:
        line = self._line + self._text.count("\n", self._at, position)
        return InputError(f"{self._limits.path}, line {line} is not JSON with one object for each row: {cause}")
