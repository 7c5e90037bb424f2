"""The errors that `bench` reports without a traceback.

InputError      exit 2: the user must change something
TargetError     exit 4: nothing could be measured
StorageError    exit 4: the disk is full, or failed
"""

from pathlib import Path

from targets.settings import InputError, unknown

__all__ = ["DefaultLengths", "InputError", "NoResponse", "StorageError", "TargetError", "unknown", "unreadable"]


class DefaultLengths(InputError):
    """A verdict was asked for on lengths that the user did not choose. The caller adds the command to run instead."""


class TargetError(Exception):
    pass


class StorageError(Exception):
    pass


class NoResponse(Exception):
    """An untimed request got no response. The caller decides what that means."""


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot read {path}: {error.strerror}; check the path")
