from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.flags import JsonFlag
from harness.cli.measure import show
from harness.errors import InputError

PERFETTO = "Only export this trial, by its number under trials/, as a Chrome trace."


def report(
    folders: Annotated[list[Path], Argument(help="Results folders.")],
    perfetto: Annotated[str | None, Option(help=PERFETTO, metavar="TRIAL")] = None,
    out: Annotated[
        Path | None, Option(help="A new or empty folder. Without it, one folder is rebuilt in place.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Rebuild a results folder's reports, or set several side by side."""
    from harness.report.outputs import write_outputs
    from harness.report.perfetto import export
    from harness.store.folder import ResultsFolder
    from harness.studies.side_by_side import set_side_by_side

    if perfetto:
        if len(folders) > 1 or out or as_json:
            raise InputError("--perfetto takes one folder, and no other flag")
        print(export(ResultsFolder(folders[0]), perfetto))
        return 0
    if len(folders) > 1:
        results = set_side_by_side(folders, out)
    else:
        results = ResultsFolder(folders[0]).copied_to(out) if out else ResultsFolder(folders[0])
    outcome = write_outputs(results)
    show(outcome, as_json)
    return outcome.exit_code
