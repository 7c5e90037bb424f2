"""`bench trend`: finds the stored runs, judges each again, and writes the trend's own folder."""

import shlex
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from harness.analysis.digest import Digest
from harness.cli.commands import BY_NAME
from harness.errors import InputError
from harness.report import trend as outputs
from harness.report.text import printable
from harness.store.folder import ResultsFolder, write_file, writing_in
from harness.store.history import History, Skipped
from harness.studies.trend import Miss, Reading, history_of, misses_of, read_run


def write_trend(history: History, folders: Sequence[Path], judges: bool, out: Path | None) -> Path:
    """Each of the folders that holds runs also gets the page, as its index."""
    command = shlex.join(["bench", "trend", *map(str, folders)]) + (" --fail-on-change" if judges else "")
    results = ResultsFolder.create(out, "trend")
    with writing_in(results):
        for name, data in outputs.files(history, command, results.path).items():
            write_file(results.path / name, data)
        (results.path / "trials").rmdir()
    for parent in filter(_runs_in, folders):
        try:
            write_file(parent / "index.html", outputs.page(history, command, parent))
        except OSError as error:
            print(printable(f"warning: cannot write {parent / 'index.html'}: {error.strerror}"), file=sys.stderr)
    return results.path


def read_history(folders: Sequence[Path], judges: bool = False) -> History:
    """Each run is judged again from its records, so that old runs get today's corrections."""
    readings: list[Reading] = []
    skipped = []
    unread: list[Miss] = []
    if missing := next((each for each in folders if not each.exists()), None):
        raise InputError(f"{missing} does not exist: give results folders, or a folder that holds them")
    paths = {path.resolve(): path for each in folders if each.is_dir() for path in _runs_in(each) or [each]}
    for path in paths.values():
        try:
            reading = _read(path)
        except InputError as error:
            skipped.append(Skipped(str(path), str(error)))
            unread += _misses(path, skipped[-1])
            continue
        if twin := next((each for each in readings if each.started == reading.started and all(each.started)), None):
            skipped.append(Skipped(str(path), f"it is a copy of {twin.run.folder}"))
        else:
            readings.append(reading)
    if not readings:
        raise InputError(f"no run could be read{f': {skipped[0].reason}' if skipped else ''}")
    return history_of(readings, skipped, unread, judges)


def _runs_in(folder: Path) -> list[Path]:
    if not folder.is_dir() or (folder / "manifest.json").exists():
        return []
    return sorted(filter(_is_run, folder.glob("*/")))


def _is_run(folder: Path) -> bool:
    """A run whose server never came up leaves a junit.xml and no summary.json. A trend's own folder has both."""
    names = {each.name for each in folder.glob("*")}
    return bool(names & {"manifest.json", "trials"}) or ("junit.xml" in names and "summary.json" not in names)


def _misses(path: Path, skipped: Skipped) -> list[Miss]:
    """What a folder that cannot be judged was to measure. Without a manifest, only the folder's own date is known."""
    if not _is_run(path):
        return []
    try:
        manifest = ResultsFolder(path).read_manifest()
    except InputError:
        return [Miss(skipped, datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds"))]
    return misses_of(skipped, manifest) if manifest.command in BY_NAME else []


def _read(path: Path) -> Reading:
    results = ResultsFolder(path)
    manifest = results.read_manifest()
    if manifest.command not in BY_NAME:
        raise InputError(f"it was made by bench {manifest.command}, and is not a run of its own")
    study = BY_NAME[manifest.command].study_class(manifest)
    if not study.can_judge(digests := list(map(Digest.of, results.read_trials().values()))):
        raise InputError("it holds no measured trial")
    probed = {each.info.profile for each in digests if each.info.role == "probe"}
    return read_run(str(path), manifest, study.judge(digests), probed)
