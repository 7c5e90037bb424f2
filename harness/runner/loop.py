"""The one loop that drives every study, and the results folder of a live run."""

import dataclasses
import os
import platform
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec

from harness.analysis.digest import Digest
from harness.errors import InputError, TargetError
from harness.processes import available_cores
from harness.report.outputs import write_failure, write_outputs
from harness.runner.ci import ci_job, commit
from harness.runner.export.exporter import Exporter, UrlExporter
from harness.runner.live import LivePlayer
from harness.runner.progress import Progress
from harness.runner.resume import finished_trials, key_of, was_stopped
from harness.store.folder import ResultsFolder, not_empty, writing_in
from harness.store.manifest import Manifest
from harness.store.outcome import Interrupted, Outcome
from harness.studies.study import PlannedTrial, Study

PACKAGES = ("batchlens", "locust", "gevent", "torch", "numpy")


class NothingMeasured(InputError):
    pass


def run_study(study: Study, play: Callable[[Sequence[PlannedTrial]], list[Digest]]) -> list[Digest]:
    """`play` plays trials, live or on the simulator, and returns their digests in the same order."""
    digests = list(study.stored)
    while trials := study.next(digests):
        digests += play(trials)
    return digests


def run_live(study: Study, arguments: Sequence[str], out: Path | None, progress: Progress) -> Outcome:
    """Run a study against real servers, store its trials, and report on them.

    `arguments` are those of `bench` that would repeat the run, starting with the command. If a target is lost after
    something was measured, the run ends and `Outcome.error` says why. If it is lost before that, this raises.
    """
    url = study.requirements.plan.export_url if study.requirements else None
    exporter = UrlExporter(url, progress.warn) if url else Exporter()
    outcome = None
    try:
        outcome = _run_and_report(study, arguments, out, progress, exporter)
        return outcome
    except Interrupted as interruption:
        outcome = interruption.outcome
        raise
    finally:
        exporter.finish(outcome)


def _run_and_report(
    study: Study, arguments: Sequence[str], out: Path | None, progress: Progress, exporter: Exporter
) -> Outcome:
    manifest = study.manifest
    _describe_run(manifest, arguments)
    resumes = bool(out and study.can_resume and was_stopped(ResultsFolder(out), manifest))
    if out and not resumes and not ResultsFolder(out).is_free:
        raise not_empty(out)
    with ExitStack() as stack:
        try:
            player = stack.enter_context(LivePlayer(study.requirements, manifest.question, progress, exporter))
        except TargetError as error:
            if out and ResultsFolder(out).is_free:
                write_failure(ResultsFolder(out), manifest, str(error))
            raise
        results = ResultsFolder(out) if out and resumes else ResultsFolder.create(out, manifest.command)
        stack.enter_context(results.locked())
        exporter.start(f"{manifest.created.removesuffix('+00:00')}Z {results.path.resolve().name}")
        finished = finished_trials(results) if resumes else {}
        if finished:
            progress.say(f"going on after the {len(finished)} trials that {results.path} already has")

        def play(trials: Sequence[PlannedTrial]) -> list[Digest]:
            results.write_manifest(_unfinished(manifest))
            stored = [finished.get(key_of(each)) for each in trials]
            missing = [trial for trial, digest in zip(trials, stored, strict=True) if not digest]
            played = iter(player.play(missing, results) if missing else ())
            return [digest or next(played) for digest in stored]

        def end(early_cause: str | None) -> None:
            manifest.ended_early = early_cause
            results.write_manifest(manifest)

        def report_so_far(cause: str) -> Outcome | None:
            progress.close()
            end(cause)
            with suppress(NothingMeasured):
                return report_on(results, type(study))
            return None

        with writing_in(results):
            try:
                results.write_run(_unfinished(manifest), study.stored)
                run_study(study, play)
            except TargetError as error:
                outcome = report_so_far(str(error).partition("\n")[0])
                if outcome is None:
                    write_failure(results, manifest, str(error))
                    raise
                return dataclasses.replace(outcome, error=str(error))
            except (Interrupted, KeyboardInterrupt) as interruption:
                progress.close()
                progress.say("stopped: reporting what was measured")
                outcome = report_so_far("it was interrupted")
                if outcome is None:
                    progress.say("too little had been measured, so there is no report")
                if isinstance(interruption, Interrupted):
                    interruption.outcome = outcome
                raise
            except (InputError, OSError) as error:
                with suppress(OSError):
                    end(getattr(error, "strerror", None) or str(error))
                raise
            end(None)
    try:
        return report_on(results, type(study))
    except (Interrupted, KeyboardInterrupt):
        progress.say(f"stopped: all was measured, so finish with: bench report {shlex.quote(str(results.path))}")
        raise


def report_on(results: ResultsFolder, study_class: type[Study]) -> Outcome:
    """Judge a results folder and write its reports. A live run ends here too, so both give the same output."""
    study = study_class(results.read_manifest())
    by_folder = {folder: Digest.of(trial) for folder, trial in results.read_trials().items()}
    digests = list(by_folder.values())
    if not study.can_judge(digests):
        raise NothingMeasured(f"{results.path} holds no measured trial, so there is nothing to report: run it again")
    summary, evidence = study.judge(digests)
    with writing_in(results):
        results.keep_earlier_summary(results)
    earlier_verdict = results.earlier_verdict()
    if earlier_verdict != summary.verdict:
        summary.earlier_verdict = earlier_verdict
    return write_outputs(results, study.manifest, by_folder, summary, evidence)


def _unfinished(manifest: Manifest) -> Manifest:
    """The copy that is stored during a run. The study's own must not say so, or it would judge itself cut short."""
    return msgspec.structs.replace(manifest, ended_early="it was killed, or is still under way")


def _describe_run(manifest: Manifest, arguments: Sequence[str]) -> None:
    cpu_info = Path("/proc/cpuinfo")
    processor = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    manifest.command = arguments[0]
    manifest.arguments = list(arguments)
    manifest.created = datetime.now(UTC).isoformat(timespec="seconds")
    manifest.versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):  # The light install has no torch.
            manifest.versions[name] = version(name)
    manifest.commit = commit(os.environ)
    manifest.ci_job = ci_job(os.environ)
    manifest.machine = {
        "platform": platform.platform(),
        "processor": processor[1] if processor else platform.processor(),
        "cores": len(available_cores()) or os.cpu_count(),
    }
