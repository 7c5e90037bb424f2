"""The errors that `bench` reports without a traceback.

InputError      exit 2: the user must change something
TargetError     exit 4: nothing could be measured
Interrupted     exit 130 or 143
"""

from targets.settings import InputError, unknown

__all__ = ["InputError", "Interrupted", "TargetError", "unknown"]


class TargetError(Exception):
    pass


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number
