"""Detects a target that has stopped responding, without sending extra requests to a healthy one."""

import os
import re
from pathlib import Path
from time import monotonic, sleep

from harness.endpoints.client import ControlClient
from harness.errors import NoResponse

DEAD_S = 10
"""A server counts as dead after this long without a response, which leaves time for a restart."""
GATEWAY_STATUSES = (502, 504)
SILENT_CAUSES = (
    "refused",
    "reset",
    "unreachable",
    "tls",
    "timeout",
    "cut_stream",
    "http_502",
    "http_504",
    "grpc_deadline_exceeded",
)
TAIL_BYTES = 2**16


class Liveness:
    """If the latest request got no response, this polls the target. An overloaded server still answers the poll."""

    def __init__(self, client: ControlClient, path: str, records_path: Path) -> None:
        self._client = client
        self._path = path
        self._records_path = records_path
        self._bytes_seen = 0
        self._silent_since_s: float | None = None

    def is_dead(self) -> bool:
        self._follow_records()
        if self._silent_since_s and self._answers():
            self._silent_since_s = None
        self._follow_records()  # the poll may have taken a long time
        return self._silent_since_s is not None and monotonic() - self._silent_since_s >= DEAD_S

    def stays_dead(self) -> bool:
        """After the load has ended, wait until the target either answers or counts as dead."""
        while not self.is_dead():
            if not self._silent_since_s:
                return False
            sleep(0.25)
        return True

    def _answers(self) -> bool:
        try:
            return self._client.request(self._path, timeout_s=DEAD_S).status not in GATEWAY_STATUSES
        except NoResponse:
            return False

    def _follow_records(self) -> None:
        """Read only the last few new records, so that the cost does not grow with the request rate."""
        with self._records_path.open("rb") as records:
            size = records.seek(0, os.SEEK_END)
            records.seek(max(self._bytes_seen, size - TAIL_BYTES))
            causes = re.findall(rb',"error":"?(\w+)', records.read())
            self._bytes_seen = records.tell()
        for cause in causes:
            self._silent_since_s = (self._silent_since_s or monotonic()) if cause.decode() in SILENT_CAUSES else None
