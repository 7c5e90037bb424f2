"""How much a file may hold, and the reading of its text within that.

Two rules bound the memory and time that a file can cost. No row is over a fixed size, and the whole unpacks to an
amount in proportion to its size on disk. Real data is far inside that proportion, and a plain file always is.
"""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from harness.errors import InputError

MAX_FILE_BYTES = 2 * 2**30
MAX_ROWS = 30_000_000
MAX_ROW_BYTES = 16 * 2**20
MAX_ROW_VALUES = 1_000_000
MAX_COLUMNS = 10_000

FREE_BYTES = 128 * 2**20
FREE_ROWS = 1_000_000
"""Any file may unpack to this much, however small it is."""
MAX_EXPANSION = 100
VALUES_PER_ROW = 8


def format_suffix(path: Path) -> str:
    """The suffix that gives the file's format, which comes before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


class Limits:
    def __init__(self, path: Path, max_row_bytes: int = MAX_ROW_BYTES) -> None:
        if not path.is_file() and path.exists():
            raise InputError(f"{path} is not a plain file: save its content in one")
        self.path = path
        self.max_row_bytes = max_row_bytes
        self._stored_bytes = path.stat().st_size
        self._allowed_rows = max(FREE_ROWS, self._stored_bytes)
        self.check_bytes(self._stored_bytes)

    def check_bytes(self, size_bytes: int) -> None:
        if size_bytes > MAX_FILE_BYTES:
            limit = f"{MAX_FILE_BYTES // 2**30} GiB, once unpacked"
            raise InputError(f"{self.path} is over the limit of {limit}: cut out the part to use")
        allowed_bytes = max(FREE_BYTES, MAX_EXPANSION * self._stored_bytes)
        if size_bytes > allowed_bytes:
            raise self._expands_past(f"{allowed_bytes // 2**20:,} MiB")

    def check_rows(self, count: int, noun: str) -> None:
        if count > MAX_ROWS:
            raise InputError(f"{self.path} is over the limit of {MAX_ROWS:,} {noun}: cut out the part to use")
        if count > self._allowed_rows:
            raise self._expands_past(f"{self._allowed_rows:,} {noun}")

    def check_values(self, count: int) -> None:
        if count > VALUES_PER_ROW * self._allowed_rows:
            raise self._expands_past(f"{VALUES_PER_ROW * self._allowed_rows:,} values")

    def oversized_row(self, where: str) -> InputError:
        limit = f"{self.max_row_bytes // 2**20} MiB or {MAX_ROW_VALUES:,} values for one row"
        return InputError(f"{where} is over the limit of {limit}: shorten it, or give each row its own line")

    def _expands_past(self, limit: str) -> InputError:
        cause = f"{self.path} unpacks to over the limit of {limit} for a file of {self._stored_bytes:,} bytes"
        return InputError(f"{cause}: cut out the part to use, or save it as uncompressed CSV or JSON Lines")


@contextmanager
def open_text(limits: Limits, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file, or a gzip file of text, once its size is known to be within the limits."""
    path = limits.path
    opener: Any = gzip.open if is_gzip(path) else open
    try:
        with opener(path, "rb") as file:
            lines = 0
            while block := file.read(2**20):
                lines += max(block.count(b"\n"), block.count(b"\r"))
                limits.check_bytes(file.tell())
                limits.check_rows(lines, "lines")
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def numbered_lines(limits: Limits, file: TextIO) -> Iterator[tuple[int, str]]:
    """Yield the lines from the start of the file."""
    file.seek(0)
    for number, line in enumerate(iter(partial(file.readline, limits.max_row_bytes + 1), ""), 1):
        if len(line) > limits.max_row_bytes:
            raise limits.oversized_row(f"{limits.path}, line {number}")
        yield number, line
