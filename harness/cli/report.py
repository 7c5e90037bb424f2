from pathlib import Path
from typing import Annotated

from typer import Argument

from harness.cli.flags import JsonFlag
from harness.cli.measure import show


def report(folder: Annotated[Path, Argument(help="A results folder.")], as_json: JsonFlag = False) -> int:
    """Rebuild the reports of a results folder."""
    from harness.report.outputs import write_outputs
    from harness.results.folder import ResultsFolder

    show(outcome := write_outputs(ResultsFolder(folder)), as_json)
    return outcome.exit_code
