"""Copies a server's batch log into the trial's folder while the trial runs."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from harness.endpoints.client import ControlClient
from harness.store.folder import TrialFolder
from harness.store.records import Gap
from targets.batch_log import Batch, GpuSample, Page, Record, Visit
from targets.batch_logger import read_page

Pages = Callable[[int | None], Page[Record] | None]
"""Reads the page at a cursor, or for None, an empty page that tells where the log ends. It gives None if it cannot."""


def pages_at(client: ControlClient, place: str) -> Pages:
    """`place` is a URL, or a path on the target's origin."""
    joint = "&" if "?" in place else "?"
    return lambda cursor: client.read(
        place + joint + ("limit=0" if cursor is None else f"cursor={cursor}"), Page[Record]
    )


def pages_in(path: Path) -> Pages:
    def read(cursor: int | None) -> Page[Record] | None:
        try:
            return msgspec.convert(read_page(path, 0, 0) if cursor is None else read_page(path, cursor), Page[Record])
        except (OSError, ValueError):
            return None

    return read


class BatchLogClient:
    """Does nothing if the server offers no batch log."""

    def __init__(self, pages: Pages, folder: TrialFolder) -> None:
        self._pages = pages
        self._folder = folder
        self._last_end_s: float | None = None
        self.gaps: list[Gap] = []
        first = pages(None)
        self.device = first.device if first else None
        self._cursor = first.end_cursor if first else None

    def catch_up(self) -> bool:
        """Read the records that the log holds now. Return False if the server did not answer."""
        goal = None
        while self._cursor is not None and (goal is None or self._cursor < goal):
            page = self._pages(self._cursor)
            if page is None:
                return False
            if page.missed or page.next_cursor < self._cursor:  # the server dropped records, or restarted
                self._open_gap()
            self._store(page.records)
            goal = page.end_cursor if goal is None else goal
            self._cursor = page.next_cursor
            if not page.records:
                break
        return True

    def finish(self) -> None:
        if not self.catch_up():
            self._open_gap()

    def _open_gap(self) -> None:
        if not self.gaps or self.gaps[-1].before_s is not None:
            self.gaps.append(Gap(self._last_end_s, None))

    def _store(self, records: list[Record]) -> None:
        batches = [record for record in records if isinstance(record, Batch)]
        if batches:
            if self.gaps and self.gaps[-1].before_s is None:
                self.gaps[-1] = Gap(self.gaps[-1].after_s, batches[0].start_s)
            self._last_end_s = batches[-1].end_s
        for table, kind in (("batches", Batch), ("visits", Visit), ("gpu", GpuSample)):
            rows = [record for record in records if isinstance(record, kind)]
            if rows or kind is not GpuSample:  # an empty file shows that the server has a batch log
                with self._folder.lines_path(table).open("ab") as file:
                    file.write(msgspec.json.Encoder().encode_lines(rows))
