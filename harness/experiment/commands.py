"""The way from a command's targets and settings to its results, for the command line and for Python."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.errors import InputError, TargetError
from harness.experiment.capacity import CapacitySearch
from harness.experiment.config import read_config
from harness.experiment.experiment import Experiment
from harness.experiment.gate import prepare_gate
from harness.experiment.options import options_from
from harness.experiment.progress import Progress
from harness.experiment.settings import FLAGS, Settings, as_arguments, checked, flag_name, listed, overlaid
from harness.experiment.space import varied
from harness.experiment.tune import Tune
from harness.report.outputs import write_outputs
from harness.results.folder import ResultsFolder
from harness.results.outcome import Outcome

DEFAULT_TARGETS = ["none", "static", "dynamic", "continuous"]
MOST_SWEPT = 64


def conduct(
    command: str,
    targets: Sequence[str],
    given: Mapping[str, object],
    config: Path | None,
    out: Path | None,
    progress: Progress,
) -> Outcome:
    """A target that is lost after a round ends the run, and `Outcome.error` says so. Before one, it raises."""
    settings = checked(given)
    for key in settings:
        if command not in FLAGS[key].commands:
            raise InputError(f"{flag_name(key)} is for {' and '.join(FLAGS[key].commands)}, and not for {command}")
    if config:
        named, below = read_config(config, command)
        targets, settings = targets or named, overlaid(below, settings)
    run = _prepare(command, targets or (DEFAULT_TARGETS if command == "compare" else []), settings, progress)
    results = ResultsFolder.create(out, command)
    try:
        run(results)
    except TargetError as error:
        infos = [folder.read_info() for folder in results.finished_trials()]
        if not any(
            (info.kind != "probe" and info.round) or (command == "gate" and info.target_went_silent) for info in infos
        ):
            raise
        results.write_manifest(replace(results.read_manifest(), ended_early=str(error).partition("\n")[0]))
        return dataclasses.replace(write_outputs(results), error=str(error))
    except BaseException:
        if results.finished_trials():
            progress.say(f"Stopped early. Finished trials are kept: bench report {results.path}")
        raise
    finally:
        progress.close()
    return write_outputs(results)


def _prepare(
    command: str, targets: Sequence[str], settings: Settings, progress: Progress
) -> Callable[[ResultsFolder], None]:
    """Checks all that can be checked without sending load."""
    wanted = {"run": (1, "one target"), "gate": (2, "a baseline and a candidate")}.get(command)
    if not targets or (wanted and len(targets) != wanted[0]):
        needs = f"bench {command} takes {wanted[1] if wanted else 'a target or more'}, and was given {len(targets)}"
        raise InputError(f"{needs}: give them as arguments, or as `targets` in --config")
    if command == "gate":
        return prepare_gate(targets, settings, progress).run
    if command == "capacity":
        return CapacitySearch(targets, settings, progress).run
    if command == "tune":
        return Tune(targets, settings, progress).run
    given = [command, *targets, *as_arguments(settings)]
    if vary := listed(settings.get("vary")):
        targets = varied(targets, vary, options_from(settings).request, MOST_SWEPT)
    experiment = Experiment(command, targets, settings, progress)
    experiment.manifest.arguments = given
    experiment.reach_targets()
    return experiment.run_rounds
