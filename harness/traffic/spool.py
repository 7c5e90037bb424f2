"""Numbered records in a private temporary file, so that memory holds only those in use. Imports no numpy."""

import atexit
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile, gettempdir

from msgspec import Struct

from harness.errors import StorageError

_OFFSET_BYTES = 8


class Spool(Struct, frozen=True):
    """The file holds the records end to end, and then the 64-bit offset of each and of the end of the last."""

    path: str
    count: int
    offsets_at: int

    def read(self, number: int) -> bytes:
        with Path(self.path).open("rb", buffering=0) as file:
            file.seek(self.offsets_at + number * _OFFSET_BYTES)
            start, end = struct.unpack("=2q", file.read(2 * _OFFSET_BYTES))
            file.seek(start)
            return file.read(end - start)

    def records(self) -> Iterator[bytes]:
        with Path(self.path).open("rb") as file:
            file.seek(self.offsets_at + _OFFSET_BYTES)
            ends = array("q", file.read())
            file.seek(0)
            start = 0
            for end in ends:
                yield file.read(end - start)
                start = end


class SpoolWriter:
    def __init__(self) -> None:
        # Where generators can open it through /proc, the file has no name, so a killed `bench` leaves nothing behind.
        descriptors = Path("/proc/self/fd").resolve()
        has_proc = descriptors.is_dir()
        self._file = (TemporaryFile if has_proc else NamedTemporaryFile)(prefix="batchlens-")
        self._path = f"{descriptors}/{self._file.fileno()}" if has_proc else self._file.name
        atexit.register(self._file.close)  # Generators read it until `bench` exits.
        self._offsets = array("q", [0])

    def add(self, record: bytes) -> None:
        self._write(record, is_last=False)
        self._offsets.append(self._offsets[-1] + len(record))

    def finish(self) -> Spool:
        self._write(self._offsets.tobytes(), is_last=True)
        return Spool(self._path, len(self._offsets) - 1, self._offsets[-1])

    def _write(self, data: bytes, is_last: bool) -> None:
        try:
            self._file.write(data)
            if is_last:
                self._file.flush()
        except OSError as error:
            raise StorageError(f"cannot write to {gettempdir()}: {error.strerror}; set TMPDIR to another") from None
