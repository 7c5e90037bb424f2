"""The results folder. Its layout is in docs/formats.md."""

import errno
import fcntl
import hashlib
import itertools
import os
import random
import re
import shlex
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import pandas as pd
from msgspec import Struct

from harness.errors import InputError, StorageError
from harness.store.manifest import FORMAT, Manifest
from harness.store.migrations import manifest_in_format_2, trial_in_format_2
from harness.store.partial import truncated
from harness.store.records import MetricSample, RequestRecord, TrialInfo
from harness.store.replica_logs import as_one_log
from harness.store.summary import Verdict
from harness.store.tables import StoredLists, read_table, reading, seal, whole_lines, write_table
from harness.store.trial import Trial
from targets.batch_log import Batch, GpuSample, Visit

StructT = TypeVar("StructT", bound=Struct)

TABLES: dict[str, type[Struct]] = {
    "requests": RequestRecord,
    "batches": Batch,
    "visits": Visit,
    "gpu": GpuSample,
    "metrics": MetricSample,
}
CHECKSUMS = "SHA256SUMS"
EARLIER_SUMMARY = "summary.format-1.json"
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _Versioned(Struct):
    format: int
    verdict: Verdict | None = None


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def schedule_path(self) -> Path:
        """The schedule file, which exists only while the trial runs."""
        return self.path / "schedule.bin"

    def lines_path(self, table: str) -> Path:
        return self.path / f"{table}.jsonl"

    def write_info(self, info: TrialInfo) -> None:
        write_file(self.path / "trial.json", as_json(info))

    def end_window_at(self, end_s: float) -> None:
        """Requests due later were recorded as measured, before it was known that they are cool-down."""
        for record in self._rewritten_records():
            if record.phase == "measured" and record.due_s >= end_s:
                record.phase = "cooldown"

    def thin_replies(self, count: int) -> None:
        """Keep a random sample of this many replies. Each later candidate takes the place of an earlier one."""
        sample: list[str] = []
        for record in self._rewritten_records():
            if record.reply is not None:
                if len(sample) == count:
                    sample.pop(random.randrange(count))
                sample.append(record.id)
        kept = set(sample)
        for record in self._rewritten_records():
            if record.id not in kept:
                record.reply = None

    def _rewritten_records(self) -> Iterator[RequestRecord]:
        """Yield every record, and store it again as the caller leaves it."""
        path = self.lines_path("requests")
        draft = path.with_suffix(".part")
        with draft.open("wb") as file:
            for lines in whole_lines(path):
                records = msgspec.json.Decoder(RequestRecord).decode_lines(lines)
                yield from records
                file.write(msgspec.json.Encoder().encode_lines(records))
        draft.replace(path)

    def seal(self) -> None:
        for table, record_type in TABLES.items():
            if self.lines_path(table).exists():
                seal(self.lines_path(table), record_type)
        self.write_checksums()

    def write_checksums(self) -> None:
        """The file has the format of `sha256sum`."""
        paths = [self.path / f"{table}.parquet" for table in TABLES]
        lines = [f"{_sha256(path)}  {path.name}\n" for path in paths if path.exists()]
        write_file(self.path / CHECKSUMS, "".join(lines).encode())

    def verify(self) -> None:
        """A folder of release 1.0, or of a trial that was killed, has no checksums."""
        listing = self.path / CHECKSUMS
        if not listing.is_file():
            return
        expected = {line[66:]: line[:64] for line in listing.read_text(errors="replace").splitlines()}
        for table in TABLES:
            path = self.path / f"{table}.parquet"
            if path.name in expected and not (path.is_file() and _sha256(path) == expected[path.name]):
                cause = f"{path} is missing, cut short or damaged (it does not match {CHECKSUMS})"
                raise InputError(f"{cause}: restore it, or move that trial's folder away")

    def read_info(self) -> TrialInfo:
        return _read_json(self.path / "trial.json", TrialInfo, trial_in_format_2)

    def read(self, is_whole: bool = False) -> Trial:
        """Unless `is_whole`, a long trial's columns that have a value for each token stay on disk."""
        self.verify()
        info = self.read_info()
        joined = self._path_of("visits").exists()
        records, stored_gaps = self._read_table("requests", is_whole)
        batches, stored_members = self._read_table("batches", is_whole) if joined else (None, None)
        trial = Trial(
            info,
            records,
            batches,
            self._read_table("visits")[0] if joined else None,
            self._read_table("metrics")[0] if info.scrapes else None,
            self._read_table("gpu")[0] if self._path_of("gpu").exists() else None,
            stored_gaps,
            stored_members,
        )
        return as_one_log(trial)

    def read_records(self) -> Trial:
        """The trial without its telemetry. Its load may still be running."""
        records, stored_gaps = self._read_table("requests")
        return Trial(self.read_info(), records, stored_gaps=stored_gaps)

    def _path_of(self, table: str) -> Path:
        """Prefer the JSON lines file, which is deleted only once the Parquet file is complete."""
        return self.lines_path(table) if self.lines_path(table).exists() else self.path / f"{table}.parquet"

    def _read_table(self, table: str, is_whole: bool = False) -> tuple[pd.DataFrame, StoredLists | None]:
        path = self._path_of(table)
        with reading(path):
            return read_table(path, TABLES[table], is_whole)


@dataclass(frozen=True)
class ResultsFolder:
    path: Path

    @classmethod
    def create(cls, out: Path | None, command: str) -> "ResultsFolder":
        """Create a new results folder.

        If two runs race for one folder, only one succeeds in creating `trials` in it.
        """
        stem = f"reports/{datetime.now():%Y%m%d-%H%M%S}-{command}"
        numbered = (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        candidates = [out] if out else numbered
        for path in candidates:
            try:
                if cls(path).is_free:
                    (path / "trials").mkdir(parents=True)
                    return cls(path)
            except OSError as error:
                if not (path / "trials").is_dir():
                    raise InputError(f"cannot create {path}: {error.strerror}; give --out another folder") from None
        raise not_empty(path)

    @property
    def is_free(self) -> bool:
        """Whether it holds nothing, or only the notice that a target could not be reached."""
        names = {each.name for each in self.path.iterdir()} if self.path.is_dir() else set()
        return names in (set(), {"junit.xml", "summary.md"})

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep a second run from resuming in this folder. Some network file systems have no locks."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            with suppress(OSError):
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise InputError(f"another run is still writing to {self.path}: wait for it, or stop it") from None
            yield
        finally:
            os.close(descriptor)

    def set_aside(self, trial: TrialFolder) -> None:
        aside = self.path / "interrupted"
        aside.mkdir(exist_ok=True)
        trial.path.replace(tempfile.mkdtemp(prefix=f"{trial.path.name}-", dir=aside))

    def write_manifest(self, manifest: Manifest) -> None:
        write_file(self.path / "manifest.json", as_json(manifest))

    def read_manifest(self) -> Manifest:
        path = self.path / "manifest.json"
        if not path.is_file():
            raise InputError(f"{self.path} has no manifest.json: give a results folder that bench wrote")
        version = _read_json(path, _Versioned).format
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, newer than this batchlens's {FORMAT}: upgrade it")
        return _read_json(path, Manifest, manifest_in_format_2 if version == 1 else dict)

    def keep_earlier_summary(self, source: "ResultsFolder") -> None:
        """Today's rules cannot rebuild the summary that an earlier release wrote, so it is saved from `source`."""
        for path in (source.path / EARLIER_SUMMARY, source.path / "summary.json"):
            if not (self.path / EARLIER_SUMMARY).exists() and _judged_by_earlier_release(path):
                write_file(self.path / EARLIER_SUMMARY, path.read_bytes())

    def earlier_verdict(self) -> Verdict | None:
        earlier = _judged_by_earlier_release(self.path / EARLIER_SUMMARY)
        return earlier.verdict if earlier else None

    def new_trial(self, *name_parts: str) -> TrialFolder:
        trials = self.path / "trials"
        name = "-".join(re.sub(r"[^A-Za-z0-9_-]+", "_", part)[:40] for part in name_parts)
        path = trials / f"{len(list(trials.iterdir())) + 1:04}-{name}"
        path.mkdir()
        return TrialFolder(path)

    def copied_to(self, out: Path) -> "ResultsFolder":
        """Copy the manifest and the trials, but none of the reports that are derived from them."""
        manifest = self.read_manifest()
        trials = self.read_trials()
        copy = self.create(out, manifest.command)
        copy.write_run(manifest, trials.values())
        copy.keep_earlier_summary(self)
        return copy

    def write_run(self, manifest: Manifest, earlier_trials: Iterable[Trial]) -> None:
        """Write the manifest, and copy in the trials that come from other runs, so that this folder is complete."""
        with writing_in(self):
            self.write_manifest(manifest)
            for trial in earlier_trials:
                self._copy_in(trial)

    def _copy_in(self, trial: Trial) -> None:
        info = trial.info
        folder = self.new_trial(info.target, info.profile, f"{info.role}{info.round}")
        tables = {
            "requests": trial.records,
            "batches": trial.batches,
            "visits": trial.visits,
            "metrics": trial.metrics,
            "gpu": trial.gpu,
        }
        lists = {"requests": trial.stored_gaps, "batches": trial.stored_members}
        for name, frame in tables.items():
            if frame is not None:
                write_table(folder.path / f"{name}.parquet", TABLES[name], frame, lists.get(name))
        folder.write_checksums()
        folder.write_info(info)

    def read_trials(self, targets: Container[str] | None = None) -> dict[TrialFolder, Trial]:
        """Read the trials of the given targets, or of all. A partial trial is cut to the part that can be trusted."""
        infos = {folder: folder.read_info() for folder in self.trial_folders()}
        _refuse_copies(infos)
        found = {folder: folder.read() for folder, info in infos.items() if targets is None or info.target in targets}
        kept = {folder: truncated(trial) if trial.info.partial else trial for folder, trial in found.items()}
        return {folder: trial for folder, trial in kept.items() if trial}

    def trial_folders(self) -> list[TrialFolder]:
        """The folders of the trials whose load started."""
        paths = [path.parent for path in sorted(self.path.glob("trials/*/trial.json"))]
        for path in paths:
            if not path.resolve().is_relative_to(self.path.resolve()):
                raise InputError(
                    f"{path} is a link out of its results folder, where reports would be written: copy it in"
                )
        return list(map(TrialFolder, paths))


def write_file(path: Path, data: bytes) -> None:
    """Write a file atomically, and never through a symbolic link, which an untrusted folder might contain."""
    draft = path.with_name(path.name + ".part")
    draft.unlink(missing_ok=True)
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing_in(results: ResultsFolder) -> Iterator[None]:
    """Turn disk errors into messages that say which results were kept."""
    try:
        yield
    except OSError as error:
        is_ours = error.filename and Path(error.filename).is_relative_to(results.path)
        if not is_ours and error.errno not in DISK_FAULTS:
            raise
        message = f"cannot write in {results.path}: {os.strerror(error.errno or errno.EIO)}; fix that"
        if results.trial_folders():
            message += f". What was measured is kept, for: bench report {shlex.quote(str(results.path))}"
        kind = StorageError if error.errno in DISK_FAULTS else InputError
        raise kind(message) from None


def as_json(value: Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _judged_by_earlier_release(summary_path: Path) -> _Versioned | None:
    if summary_path.is_symlink():
        return None
    with suppress(InputError):
        summary = _read_json(summary_path, _Versioned)
        if summary.format < FORMAT:
            return summary
    return None


def _refuse_copies(infos: Mapping[TrialFolder, TrialInfo]) -> None:
    seen: dict[object, TrialFolder] = {}
    for folder, info in infos.items():
        first = seen.setdefault((info.target, info.profile, info.role, info.round, info.started_unix_s), folder)
        if first != folder and info.started_unix_s:
            raise InputError(f"{folder.path} and {first.path} hold the same trial, which would count twice: remove one")


def _read_json(path: Path, kind: type[StructT], migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict) -> StructT:
    try:
        return msgspec.convert(migrate(msgspec.json.decode(path.read_bytes(), type=dict[str, Any])), kind)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is unreadable, cut short or damaged ({error}): restore it from a copy") from None


def not_empty(out: Path) -> InputError:
    return InputError(f"{out} is not empty: give --out a new folder")
