"""Opens plain or gzip text, and reads its lines within the limits."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from harness.errors import InputError
from harness.traffic.files.limits import MAX_ROW_BYTES, Limits, oversized_row


def format_suffix(path: Path) -> str:
    """The suffix that gives the file's format, which comes before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open a text file, or a gzip file of text, once its size is known to be within the limits."""
    limits = Limits.of(path)
    opener: Any = gzip.open if is_gzip(path) else open
    try:
        with opener(path, "rb") as file:
            size_bytes = 0
            lines = 0
            while block := file.read(2**20):
                size_bytes += len(block)
                lines += max(block.count(b"\n"), block.count(b"\r"))
                limits.check_bytes(size_bytes)
                limits.check_rows(lines, "lines")
        with opener(path, "rt", encoding="utf-8-sig", errors=errors) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole gzip file: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def numbered_lines(path: Path, file: TextIO, max_row_bytes: int = MAX_ROW_BYTES) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(partial(file.readline, max_row_bytes + 1), ""), 1):
        if len(line) > max_row_bytes:
            raise oversized_row(f"{path}, line {number}", max_row_bytes)
        yield number, line
