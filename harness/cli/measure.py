"""The way from the flags of `compare` and `run` to an exit code."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.cli.flags import options_from
from harness.cli.report import show
from harness.errors import TargetError

OutFlag = Annotated[Path | None, Option(help="A new or empty folder. Default: reports/<time>-<command>.")]


def measure(
    command: str, targets: list[str], default_rounds: int, out: Path | None, as_json: bool, **flags: Any
) -> int:
    from harness.experiment.experiment import Experiment
    from harness.report.progress import TerminalProgress
    from harness.results.folder import ResultsFolder

    progress = TerminalProgress()
    experiment = Experiment(command, targets, options_from(default_rounds, **flags), progress)
    results = ResultsFolder.create(out, command)
    try:
        experiment.run(results)
    except TargetError:
        progress.close()
        if any(folder.read_info().kind == "round" for folder in results.finished_trials()):
            show(results.path, as_json)
        raise
    except BaseException:
        if results.finished_trials():
            progress.say(f"Stopped early. Finished trials are kept: bench report {results.path}")
        raise
    finally:
        progress.close()
    return show(results.path, as_json)
