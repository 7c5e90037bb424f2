"""Opens plain or gzip text, and reads its lines within the limits."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from harness.errors import InputError
from harness.traffic.files.limits import Limits


def format_suffix(path: Path) -> str:
    """The suffix that gives the file's format, which comes before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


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
