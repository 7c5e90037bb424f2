"""The results folder. Its layout is in docs/formats.md."""

import itertools
import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from msgspec import Struct

from harness.errors import InputError
from harness.results.records import FORMAT, Manifest, MetricSample, RequestRecord, TrialInfo
from harness.results.tables import read_frame, schema_of, seal
from harness.results.trial import Trial
from targets.batch_log import Batch, GpuSample, Visit

StructT = TypeVar("StructT", bound=Struct)

TABLES: dict[str, type[Struct]] = {
    "requests": RequestRecord,
    "batches": Batch,
    "visits": Visit,
    "gpu": GpuSample,
    "metrics": MetricSample,
}


class _Versioned(Struct):
    format: int


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def schedule_path(self) -> Path:
        """Only while the trial runs."""
        return self.path / "schedule.bin"

    def lines_path(self, table: str) -> Path:
        return self.path / f"{table}.jsonl"

    def finish(self, info: TrialInfo) -> None:
        for table, record_type in TABLES.items():
            if self.lines_path(table).exists():
                seal(self.lines_path(table), record_type)
        write_json(self.path / "trial.json", info)  # last: it marks the trial as whole

    def read_info(self) -> TrialInfo:
        return _read_json(self.path / "trial.json", TrialInfo)

    def read(self) -> Trial:
        joined = (self.path / "batches.parquet").exists()
        return Trial(
            info := self.read_info(),
            self._read_table("requests"),
            self._read_table("batches") if joined else None,
            self._read_table("visits") if joined else None,
            self._read_table("metrics") if info.scrapes else None,
            self._read_table("gpu") if (self.path / "gpu.parquet").exists() else None,
        )

    def _read_table(self, table: str) -> pd.DataFrame:
        path = self.path / f"{table}.parquet"
        try:
            return read_frame(path, TABLES[table])
        except (OSError, KeyError, pa.ArrowException) as error:
            raise InputError(f"cannot read {path}: {error}; restore it, or move that trial's folder away") from None


@dataclass(frozen=True)
class ResultsFolder:
    path: Path

    @classmethod
    def create(cls, out: Path | None, command: str) -> "ResultsFolder":
        stem = f"reports/{datetime.now():%Y%m%d-%H%M%S}-{command}"
        unused = (Path(name) for name in itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2))))
        path = out or next(path for path in unused if not path.exists())
        try:
            if path.is_dir() and any(path.iterdir()):
                raise InputError(f"{path} is not empty: give --out a new folder")
            (path / "trials").mkdir(parents=True)
        except OSError as error:
            raise InputError(f"cannot create {path}: {error.strerror}; give --out another folder") from None
        return cls(path)

    def write_manifest(self, manifest: Manifest) -> None:
        write_json(self.path / "manifest.json", manifest)

    def read_manifest(self) -> Manifest:
        path = self.path / "manifest.json"
        if not path.is_file():
            raise InputError(f"{self.path} has no manifest.json: give a results folder that bench wrote")
        if (version := _read_json(path, _Versioned).format) != FORMAT:
            raise InputError(f"{self.path} has format {version}, and this batchlens reads {FORMAT}: upgrade it")
        return _read_json(path, Manifest)

    def new_trial(self, *name_parts: str) -> TrialFolder:
        trials = self.path / "trials"
        name = "-".join(re.sub(r"[^A-Za-z0-9_-]+", "_", part)[:40] for part in name_parts)
        path = trials / f"{len(list(trials.iterdir())) + 1:04}-{name}"
        path.mkdir()
        return TrialFolder(path)

    def copy_in(self, trial: Trial) -> None:
        """One of another run, so that this folder stands alone."""
        info = trial.info
        folder = self.new_trial(info.target, info.profile, f"{info.kind}{info.round}")
        tables = {
            "requests": trial.records,
            "batches": trial.batches,
            "visits": trial.visits,
            "metrics": trial.metrics,
            "gpu": trial.gpu,
        }
        for name, frame in tables.items():
            if frame is not None:
                table = pa.Table.from_pandas(
                    frame, schema_of(TABLES[name]), preserve_index=False
                ).replace_schema_metadata()
                pyarrow.parquet.write_table(table, folder.path / f"{name}.parquet", compression="zstd")
        folder.finish(info)

    def finished_trials(self) -> list[TrialFolder]:
        paths = [path.parent for path in sorted(self.path.glob("trials/*/trial.json"))]
        if outside := next((path for path in paths if not path.resolve().is_relative_to(self.path.resolve())), None):
            raise InputError(
                f"{outside} is a link out of its results folder, where reports would be written: copy it in"
            )
        return list(map(TrialFolder, paths))


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all, and never through a link that a folder from elsewhere may hold."""
    draft = path.with_name(path.name + ".part")
    draft.unlink(missing_ok=True)
    draft.write_bytes(data)
    draft.replace(path)


def as_json(value: Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: Struct) -> None:
    write_file(path, as_json(value))


def _read_json(path: Path, kind: type[StructT]) -> StructT:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {path}: {error}; restore it from a copy") from None
