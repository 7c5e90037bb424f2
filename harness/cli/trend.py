import shlex
import sys
import textwrap
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from harness.cli.commands import COMMANDS
from harness.cli.flags import JsonFlag
from harness.cli.measure import OutFlag, add_to_step_summary
from harness.cli.printing import print_json, print_text
from harness.errors import InputError
from harness.store.history import History, Skipped
from harness.store.outcome import EXIT_CODES

if TYPE_CHECKING:
    from harness.studies.trend import Miss, Reading

NAME = "trend"
FAIL = "Exit with 1 if a metric has become worse and stayed so, 3 if runs are too few, or 4 if the latest is unusable."


def trend(
    folders: Annotated[list[Path], Argument(help="Results folders, or folders that hold them.")],
    fail_on_change: Annotated[bool, Option("--fail-on-change", help=FAIL)] = False,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> int:
    """Plot stored runs over time, and name the run in which a lasting change began."""
    from harness.report import trend as outputs
    from harness.report.text import printable
    from harness.store.folder import ResultsFolder, write_file, writing_in

    history = read_history(folders, fail_on_change)
    command = shlex.join(["bench", NAME, *map(str, folders)])
    if fail_on_change:
        command += " --fail-on-change"
    results = ResultsFolder.create(out, NAME)
    with writing_in(results):
        for name, data in outputs.files(history, command, results.path).items():
            write_file(results.path / name, data)
        (results.path / "trials").rmdir()
    for parent in (each for each in folders if _runs_in(each)):
        try:
            write_file(parent / "index.html", outputs.page(history, command, parent))
        except OSError as error:
            print(printable(f"warning: cannot write {parent / 'index.html'}: {error.strerror}"), file=sys.stderr)
    if as_json:
        print_json((results.path / "summary.json").read_bytes())
    else:
        lines = [
            textwrap.fill(each, 100, break_long_words=False, break_on_hyphens=False)
            for each in outputs.as_text(history)
        ]
        print_text("\n\n".join([*lines, printable(f"Report: {results.path / 'report.html'}")]))
    add_to_step_summary(results.path)
    return EXIT_CODES[history.verdict or "pass"]


def read_history(folders: Sequence[Path], judges: bool = False) -> History:
    """Each run is judged again from its records, so that old runs get today's corrections."""
    from harness.studies.trend import history_of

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


def _misses(path: Path, skipped: Skipped) -> list["Miss"]:
    """What a folder that cannot be judged was to measure. Without a manifest, only the folder's own date is known."""
    from harness.store.folder import ResultsFolder
    from harness.studies.trend import Miss, misses_of

    if not _is_run(path):
        return []
    try:
        manifest = ResultsFolder(path).read_manifest()
    except InputError:
        return [Miss(skipped, datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds"))]
    return misses_of(skipped, manifest) if any(each.name == manifest.command for each in COMMANDS) else []


def _read(path: Path) -> "Reading":
    from harness.analysis.digest import Digest
    from harness.store.folder import ResultsFolder
    from harness.studies.trend import read_run

    manifest = (results := ResultsFolder(path)).read_manifest()
    if not (command := next((each for each in COMMANDS if each.name == manifest.command), None)):
        raise InputError(f"it was made by bench {manifest.command}, and is not a run of its own")
    study = command.study_class(manifest)
    if not study.can_judge(digests := list(map(Digest.of, results.read_trials().values()))):
        raise InputError("it holds no measured trial")
    probed = {each.info.profile for each in digests if each.info.role == "probe"}
    return read_run(str(path), manifest, study.judge(digests), probed)
