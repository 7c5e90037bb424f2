from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli.flags import JsonFlag, OutFlag
from harness.cli.measure import show
from harness.errors import InputError

PERFETTO = "Only export this trial, by its number under trials/, as a Chrome trace."


def report(
    folders: Annotated[list[Path], Argument(help="Results folders.")],
    perfetto: Annotated[str | None, Option(help=PERFETTO, metavar="TRIAL")] = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> int:
    """Rebuild a results folder's reports, or set several side by side."""
    from harness.experiment.side_by_side import set_side_by_side
    from harness.report.outputs import write_outputs
    from harness.report.perfetto import export
    from harness.results.folder import ResultsFolder

    if perfetto:
        if len(folders) > 1 or out or as_json:
            raise InputError("--perfetto takes one folder, and no other flag")
        print(export(ResultsFolder(folders[0]), perfetto))
        return 0
    if out and len(folders) == 1:
        raise InputError("one folder's reports are rebuilt in place: leave out --out")
    outcome = write_outputs(set_side_by_side(folders, out) if len(folders) > 1 else ResultsFolder(folders[0]))
    show(outcome, as_json)
    return outcome.exit_code
