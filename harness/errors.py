"""The errors that `bench` reports without a traceback.

InputError      exit 2: the user must change something
TargetError     exit 4: nothing could be measured
StorageError    exit 4: the disk is full, or failed
Interrupted     exit 130 or 143
"""

from typing import TYPE_CHECKING

from targets.settings import InputError, unknown

if TYPE_CHECKING:
    from harness.store.outcome import Outcome

__all__ = ["InputError", "Interrupted", "StorageError", "TargetError", "unknown"]


class TargetError(Exception):
    pass


class StorageError(Exception):
    pass


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
        self.outcome: Outcome | None = None
        """What was measured before it, if anything."""
