"""Notices a target that stays dead, without sending a healthy one anything."""

import os
from pathlib import Path
from time import monotonic, sleep

import msgspec
from msgspec import Struct

from harness.contact import Contact, NoAnswer

DEAD_S = 10
"""Time for a server to be restarted."""
GATEWAY_STATUSES = (502, 504)
SILENT_CAUSES = ("refused", "reset", "unreachable", "tls", "timeout", "cut_stream", "http_502", "http_504")
TAIL_BYTES = 4096


class _Outcome(Struct):
    error: str | None


class Liveness:
    """While the latest request has failed without an answer, it asks the target itself: an overloaded one replies."""

    def __init__(self, contact: Contact, path: str, records_path: Path) -> None:
        self._contact = contact
        self._path = path
        self._records_path = records_path
        self._silent_since_s: float | None = None

    def is_dead(self) -> bool:
        asked_s = monotonic()
        if self._latest_error() not in SILENT_CAUSES or self._answers():
            self._silent_since_s = None
            return False
        self._silent_since_s = self._silent_since_s or asked_s
        return monotonic() - self._silent_since_s >= DEAD_S

    def stays_dead(self) -> bool:
        """After the load: waits until it is known."""
        while not self.is_dead():
            if not self._silent_since_s:
                return False
            sleep(0.25)
        return True

    def _answers(self) -> bool:
        try:
            return self._contact.ask(self._path, timeout_s=DEAD_S).status not in GATEWAY_STATUSES
        except NoAnswer:
            return False

    def _latest_error(self) -> str | None:
        """Only the file's end is read, and a record ends with its outcome."""
        with self._records_path.open("rb") as records:
            records.seek(max(0, records.seek(0, os.SEEK_END) - TAIL_BYTES))
            whole = records.read().rpartition(b"\n")[0]
        _, found, outcome = whole.rpartition(b',"error":')
        return msgspec.json.decode(b'{"error":' + outcome, type=_Outcome).error if found else None
