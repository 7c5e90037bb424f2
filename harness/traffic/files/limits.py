"""How much a file may hold.

Two rules bound the memory and time that a file can cost. No row is over a fixed size, and the whole unpacks to an
amount in proportion to its size on disk. Real data is far inside that proportion, and a plain file always is.
"""

from pathlib import Path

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
