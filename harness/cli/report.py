from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.commands import COMMANDS
from harness.cli.flags import JsonFlag
from harness.cli.measure import show
from harness.errors import InputError
from harness.store.outcome import Outcome

NAME = "report"
PERFETTO = "Only export this trial, by its number under trials/, as a Chrome trace."


def report(
    folders: Annotated[list[Path], Argument(help="Results folders.")],
    perfetto: Annotated[str | None, Option(help=PERFETTO, metavar="TRIAL")] = None,
    out: Annotated[
        Path | None, Option(help="A new or empty folder. Without it, one folder is rebuilt in place.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Rebuild a results folder's reports, or compare several folders."""
    from harness.report.perfetto import export
    from harness.store.folder import ResultsFolder

    if perfetto:
        if len(folders) > 1 or out or as_json:
            raise InputError("--perfetto takes one folder, and no other flag")
        print(export(ResultsFolder(folders[0]), perfetto))
        return 0
    outcome = rebuild(folders, out)
    show(outcome, as_json)
    return outcome.exit_code


def rebuild(folders: Sequence[Path], out: Path | None = None) -> Outcome:
    """Judge stored trials with the study of the command that made them."""
    from harness.runner.loop import report_on
    from harness.store.folder import ResultsFolder
    from harness.studies.side_by_side import SideBySide, combine_folders

    if len(folders) > 1:
        study = combine_folders(folders)
        study.manifest.command, study.manifest.arguments = NAME, [NAME, *map(str, folders)]
        (results := ResultsFolder.create(out, NAME)).write_run(study.manifest, study.stored)
    else:
        results = ResultsFolder(folders[0]).copied_to(out) if out else ResultsFolder(folders[0])
    if (name := results.read_manifest().command) == NAME:
        return report_on(results, SideBySide)
    if not (command := next((each for each in COMMANDS if each.name == name), None)):
        raise InputError(f"{folders[0]} was made by `bench {name}`, which this batchlens does not have: upgrade it")
    return report_on(results, command.study_class)
