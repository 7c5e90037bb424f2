"""A buffer of the most recent batch log records. Its size is limited in bytes, and clients read it by cursor."""

from collections import deque
from itertools import islice

import msgspec

from targets.batch_log import Page, Record

MAX_BYTES = 32 * 2**20
MAX_PAGE_RECORDS = 2000


class LogBuffer:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._free_bytes = max_bytes
        self._records: deque[bytes] = deque()
        self._end_cursor = 0

    def append(self, record: Record) -> None:
        encoded = msgspec.json.encode(record)
        self._records.append(encoded)
        self._end_cursor += 1
        self._free_bytes -= len(encoded)
        while self._free_bytes < 0:
            self._free_bytes += len(self._records.popleft())

    def page(self, cursor: int, limit: int, device: str) -> Page[msgspec.Raw]:
        oldest = self._end_cursor - len(self._records)
        first = min(max(cursor, oldest), self._end_cursor)
        # Iterate from the newest record, because a reader that keeps up needs only the last few.
        unread = list(islice(reversed(self._records), self._end_cursor - first))
        records = [msgspec.Raw(record) for record in islice(reversed(unread), min(limit, MAX_PAGE_RECORDS))]
        return Page(
            format=1,
            records=records,
            next_cursor=first + len(records),
            end_cursor=self._end_cursor,
            missed=max(0, oldest - cursor),
            device=device,
        )
