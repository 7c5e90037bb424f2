"""Reads the request traces that Triton writes to numbered files, and gives a trial the batch log that they imply."""

import glob
from pathlib import Path

import msgspec
from msgspec import Struct

from harness.endpoints.batch_log import BatchLogClient, store
from harness.endpoints.client import ControlClient
from harness.errors import InputError
from harness.servers.triton_traces import TraceEntry, batch_log_of
from harness.store.folder import TrialFolder
from harness.store.records import Gap

SETTINGS_PATH = "/v2/trace/setting"
FLAGS = "--trace-config triton,file=FILE --trace-config triton,log-frequency=50 --trace-config rate=1"
MIN_TRACED_FRACTION = 0.9


class _Settings(Struct):
    trace_level: list[str]
    trace_rate: int
    trace_count: int = -1
    log_frequency: int = 0

    @property
    def traces_every_request(self) -> bool:
        is_unsampled = self.trace_rate == 1 and self.trace_count < 0
        return "TIMESTAMPS" in self.trace_level and is_unsampled and bool(self.log_frequency)


def check_tracing(client: ControlClient, path: Path) -> None:
    """A server may restrict its trace settings, and then only its files can show whether it traces every request."""
    if not path.parent.is_dir():
        raise InputError(f"the folder of Triton's traces, {path.parent}, does not exist on this machine")
    settings = client.read(SETTINGS_PATH, _Settings)
    if settings and not settings.traces_every_request:
        flags = f"{FLAGS} --trace-config level=TIMESTAMPS"
        raise InputError(f"Triton does not trace every request into numbered files: start it with {flags}")


class TritonTraces(BatchLogClient):
    """The files are parsed only after the load, so that this takes no CPU from the generator."""

    def __init__(self, client: ControlClient, path: Path, folder: TrialFolder, trial_id: str, inputs: int) -> None:
        super().__init__({}, folder)
        self._is_whole = True
        self._client = client
        self._path = path
        self._trial_id = trial_id
        self._inputs = inputs
        self._before = self._files()

    @property
    def gaps(self) -> list[Gap]:
        return [] if self._is_whole else [Gap(None, None)]

    def finish(self) -> None:
        # Setting a value to itself makes Triton write the traces that it still holds.
        if settings := self._client.read(SETTINGS_PATH, _Settings):
            self._client.read(SETTINGS_PATH, _Settings, "POST", {"log_frequency": str(settings.log_frequency)})
        entries = []
        for path, _ in self._files() - self._before:
            try:
                entries += msgspec.json.decode(path.read_bytes(), type=list[TraceEntry])
            except (OSError, msgspec.DecodeError):
                continue  # Triton is still writing it. Its requests stay unexplained, which the result says.
        batches, visits = batch_log_of(entries, self._inputs)
        numbers = [int(each.id.rpartition("-")[2]) for each in visits if each.id.startswith(f"{self._trial_id}-")]
        # Traces of only a sample of the requests would make every batch look smaller.
        if numbers and len(numbers) > MIN_TRACED_FRACTION * (max(numbers) + 1):
            store([*batches, *visits], None, self._folder)
        else:
            self._is_whole = False

    def _files(self) -> set[tuple[Path, int]]:
        """A restarted Triton numbers its files from 0 again, so a file is known by its time too."""
        paths = self._path.parent.glob(f"{glob.escape(self._path.name)}.[0-9]*")
        return {(path, path.stat().st_mtime_ns) for path in paths}
