"""Copies the batch log of a server, or of each of its replicas, into the trial's folder while the trial runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from harness.endpoints.background import Readers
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


@dataclass
class _Log:
    """One server's log, and how far it has been copied."""

    replica: str | None
    pages: Pages
    cursor: int | None = None
    last_end_s: float | None = None
    has_answered: bool = True
    gaps: list[Gap] = field(default_factory=list)

    def read_on(self) -> list[Page[Record] | None]:
        """The pages that the log holds now. The last is None if the server did not answer."""
        if self.cursor is None:
            return [self.pages(None)]
        page = self.pages(self.cursor)
        found = [page]
        goal = page.end_cursor if page else 0
        while page and page.records and page.next_cursor < goal:
            page = self.pages(page.next_cursor)
            found.append(page)
        return found

    def open_gap(self) -> None:
        if not self.gaps or self.gaps[-1].before_s is not None:
            self.gaps.append(Gap(self.last_end_s, None, self.replica))

    def note(self, batches: Sequence[Batch]) -> None:
        if self.gaps and self.gaps[-1].before_s is None:
            self.gaps[-1] = replace(self.gaps[-1], before_s=batches[0].start_s)
        self.last_end_s = batches[-1].end_s


class BatchLogClient:
    """Does nothing if the server offers no batch log."""

    def __init__(self, logs: Mapping[str | None, Pages], folder: TrialFolder) -> None:
        """`logs` are by the name of each replica. A single server has no name, and may turn out to have no log."""
        self._folder = folder
        self._logs = [_Log(name, pages) for name, pages in logs.items()]
        self._readers = Readers[list[Page[Record] | None]](len(self._logs))
        self.device: str | None = None
        self.catch_up(waits_for_all=True)
        if None in logs and self._logs[0].cursor is None:
            self._logs = []
            self._readers = Readers(0)

    @property
    def gaps(self) -> list[Gap]:
        return [gap for log in self._logs for gap in log.gaps]

    def catch_up(self, waits_for_all: bool = False) -> None:
        self._readers.read(lambda number: self._logs[number].read_on(), self._take_all, waits_for_all)

    def finish(self) -> None:
        self.catch_up(waits_for_all=True)
        for log in self._logs:
            if not log.has_answered:
                log.open_gap()

    def _take_all(self, number: int, pages: list[Page[Record] | None]) -> None:
        for page in pages:
            self._take(self._logs[number], page)

    def _take(self, log: _Log, page: Page[Record] | None) -> None:
        log.has_answered = page is not None
        if log.cursor is None:
            if page:
                log.cursor = page.end_cursor
                self.device = self.device or page.device
            else:
                log.open_gap()
        elif page:
            if page.missed or page.next_cursor < log.cursor:  # the server dropped records, or restarted
                log.open_gap()
            if batches := [record for record in page.records if isinstance(record, Batch)]:
                log.note(batches)
            store(page.records, log.replica, self._folder)
            log.cursor = page.next_cursor


def store(records: Sequence[Record], replica: str | None, folder: TrialFolder) -> None:
    for record in records:
        record.replica = replica
    for table, kind in (("batches", Batch), ("visits", Visit), ("gpu", GpuSample)):
        rows = [record for record in records if isinstance(record, kind)]
        if rows or kind is not GpuSample:  # an empty file shows that the server has a batch log
            with folder.lines_path(table).open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(rows))
