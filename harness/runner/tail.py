"""Follows a file of lines while it is being written."""

from pathlib import Path


class Tail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen_bytes = 0

    def new_lines(self, at_most_bytes: int | None = None) -> bytes:
        if not self._path.exists():
            return b""
        with self._path.open("rb") as file:
            start = max(self._seen_bytes, self._path.stat().st_size - at_most_bytes if at_most_bytes else 0)
            file.seek(start)
            data = file.read()
        is_cut, self._seen_bytes = start > self._seen_bytes, start + data.rfind(b"\n") + 1
        return data[data.find(b"\n") + 1 if is_cut else 0 : data.rfind(b"\n") + 1]
