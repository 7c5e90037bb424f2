import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

JsonFlag = Annotated[bool, Option("--json", help="Print summary.json alone on standard output.")]


def report(folder: Annotated[Path, Argument(help="A results folder.")], as_json: JsonFlag = False) -> int:
    """Rebuild the reports of a results folder."""
    return show(folder, as_json)


def show(folder: Path, as_json: bool) -> int:
    from harness.report import terminal
    from harness.report.outputs import write_outputs
    from harness.results.folder import ResultsFolder

    summary = write_outputs(ResultsFolder(folder))
    if as_json:
        sys.stdout.buffer.write((folder / "summary.json").read_bytes())
    else:
        print(f"\nFull report: {folder / 'report.md'}\n\n{terminal.render(summary)}")
    return 0 if all(result.valid for result in summary.results) else 4
