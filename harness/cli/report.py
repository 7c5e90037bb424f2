"""`bench report`: rebuilds the outputs of stored results."""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.commands import BY_NAME
from harness.errors import InputError
from harness.runner.loop import report_on
from harness.store.folder import ResultsFolder
from harness.store.outcome import Outcome
from harness.studies.side_by_side import SideBySide, combine_folders

NAME = "report"


def rebuild(folders: Sequence[Path], out: Path | None = None) -> Outcome:
    """Judge stored trials with the study of the command that made them."""
    if len(folders) > 1:
        study = combine_folders(folders)
        study.manifest.command, study.manifest.arguments = NAME, [NAME, *map(str, folders)]
        results = ResultsFolder.create(out, NAME)
        results.write_run(study.manifest, study.stored)
    else:
        results = ResultsFolder(folders[0]).copied_to(out) if out else ResultsFolder(folders[0])
    if (name := results.read_manifest().command) == NAME:
        return report_on(results, SideBySide)
    if name not in BY_NAME:
        raise InputError(f"{folders[0]} was made by `bench {name}`, which this batchlens does not have: upgrade it")
    return report_on(results, BY_NAME[name].study_class)
