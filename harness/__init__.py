"""Load testing for batching inference servers."""

from harness.api import capacity, compare, gate, probe, run, sweep, tune
from harness.errors import InputError, StorageError, TargetError
from harness.keywords import Settings
from harness.store.outcome import Outcome
from harness.store.summary import Summary

__all__ = [
    "InputError",
    "Outcome",
    "Settings",
    "StorageError",
    "Summary",
    "TargetError",
    "capacity",
    "compare",
    "gate",
    "probe",
    "run",
    "sweep",
    "tune",
]
