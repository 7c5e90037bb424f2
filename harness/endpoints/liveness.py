"""Detects a target that has stopped responding, without sending extra requests to a healthy one."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, sleep

from harness.endpoints.background import is_true_of_any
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
QUIET_S, QUIET_FACTOR, USUAL_AFTER = 2, 3, 4
"""After this many looks that found replies, a pause that is this much longer than any before it is suspect."""


class Liveness:
    """If the latest request got no response, or replies have stopped, this polls the target.

    An overloaded server still answers the poll, and a frozen one does not.
    """

    def __init__(self, clients: Sequence[ControlClient], path: str, records_path: Path) -> None:
        """With replicas there are several `clients`, since one poll may meet the only replica that is down."""
        self._clients = clients
        self._path = path
        self._records_path = records_path
        self._bytes_seen = self._times_heard = 0
        self._heard_s = monotonic()
        self._longest_pause_s = 0.0
        self._silent_since_s: float | None = None

    def is_dead(self) -> bool:
        self._follow_records()
        pause_s = monotonic() - self._heard_s
        if self._times_heard >= USUAL_AFTER and pause_s > max(QUIET_S, QUIET_FACTOR * self._longest_pause_s):
            self._silent_since_s = self._silent_since_s or monotonic()
        if self._silent_since_s and self._answers():
            self._silent_since_s = None
            self._heard_s = monotonic()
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
        return is_true_of_any(self._answers_through, self._clients)

    def _answers_through(self, client: ControlClient) -> bool:
        try:
            return client.request(self._path, timeout_s=DEAD_S).status not in GATEWAY_STATUSES
        except NoResponse:
            return False

    def _follow_records(self) -> None:
        """Read only the last few new records, so that the cost does not grow with the request rate."""
        with self._records_path.open("rb") as records:
            size = records.seek(0, os.SEEK_END)
            records.seek(max(self._bytes_seen, size - TAIL_BYTES))
            causes = re.findall(rb',"error":"?(\w+)', records.read())
            self._bytes_seen = records.tell()
        if causes:
            self._longest_pause_s = max(self._longest_pause_s, monotonic() - self._heard_s)
            self._heard_s = monotonic()
            self._times_heard += 1
        for cause in causes:
            if cause.decode() in SILENT_CAUSES:
                self._silent_since_s = self._silent_since_s or monotonic()
            else:
                self._silent_since_s = None
