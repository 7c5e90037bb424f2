"""The way from a command's targets and settings to its results, for the command line and for Python."""

import dataclasses
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from harness.cli.config import read_config
from harness.errors import InputError, Interrupted, TargetError
from harness.options import options_from
from harness.report.outputs import NothingMeasured, write_outputs
from harness.runner.progress import Progress
from harness.settings import FLAGS, Settings, as_arguments, checked, flag_name, listed, overlaid
from harness.store.folder import ResultsFolder, writing_in
from harness.store.outcome import EXIT_CODES, Outcome
from harness.studies.capacity import CapacitySearch
from harness.studies.gate import prepare_gate
from harness.studies.planner import Experiment
from harness.studies.search_space import varied
from harness.studies.tune import Tune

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
    with writing_in(results):
        try:
            with closing(progress):
                run(results)
        except TargetError as error:
            if (outcome := _report_so_far(results, str(error).partition("\n")[0])) is None:
                raise
            code = outcome.exit_code if outcome.verdict == "fail" else EXIT_CODES["invalid"]
            return dataclasses.replace(outcome, exit_code=code, error=str(error))
        except (Interrupted, KeyboardInterrupt) as interruption:
            progress.say("stopped: reporting what was measured")
            if (outcome := _report_so_far(results, "it was interrupted")) is None:
                progress.say("too little had been measured, so there is no report")
            if isinstance(interruption, Interrupted):
                interruption.outcome = outcome
            raise
        except (InputError, OSError) as error:
            with suppress(OSError, InputError):
                _end(results, getattr(error, "strerror", None) or str(error))
            raise
        _end(results, None)
    try:
        return write_outputs(results)
    except (Interrupted, KeyboardInterrupt):
        progress.say(f"stopped: all was measured, so finish with: bench report {shlex.quote(str(results.path))}")
        raise


def _end(results: ResultsFolder, early_cause: str | None) -> None:
    results.write_manifest(replace(results.read_manifest(), ended_early=early_cause))


def _report_so_far(results: ResultsFolder, cause: str) -> Outcome | None:
    if not results.trial_folders():
        return None
    _end(results, cause)
    try:
        return write_outputs(results)
    except NothingMeasured:
        return None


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
