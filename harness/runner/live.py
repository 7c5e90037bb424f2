"""Plays trials against real servers, and records each one in its folder."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

from harness.analysis.digest import Digest
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.readiness import Waiting
from harness.errors import TargetError
from harness.processes import confined_to
from harness.runner.export.exporter import Exporter
from harness.runner.progress import Progress
from harness.runner.recorder import Recorder, play_in_turns
from harness.runner.sessions import Sessions
from harness.runner.worker import dismiss_workers, require_token
from harness.runner.worker_count import given_workers
from harness.settings import Plan
from harness.store.folder import ResultsFolder
from harness.store.manifest import Question
from harness.store.outcome import Interrupted
from harness.store.records import CHECKING
from harness.studies.study import PlannedTrial, Requirements
from harness.traffic.rows import Vocabulary


class LivePlayer:
    def __init__(
        self,
        requirements: Requirements | None,
        question: Question,
        progress: Progress,
        exporter: Exporter | None = None,
    ) -> None:
        """A study that only judges stored trials has no requirements."""
        self._requirements = requirements or Requirements(Plan(), [], [], Vocabulary())
        self._question, self._progress = question, progress
        self._exporter = exporter or Exporter()
        self._workers = given_workers(self._requirements.plan)
        self._workers_to_dismiss = 0
        self._serving_checks: set[str] = set()
        self._sampled: set[tuple[str, str]] = set()
        self._sessions = Sessions(self._requirements, Waiting(progress.tick, progress.say))

    def __enter__(self) -> Self:
        count, master = self._workers.remote, self._workers.master
        if count:
            require_token(master)
        with ExitStack() as on_failure:
            on_failure.push(self)
            self._sessions.check_targets()
            on_failure.pop_all()
        if count:
            self._progress.say(f"waiting for {count} to run: bench worker --master {master}")
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.close()
        self._sessions.close()
        if self._workers_to_dismiss:
            dismiss_workers(self._workers.master, self._workers_to_dismiss)

    def play(self, trials: Sequence[PlannedTrial], results: ResultsFolder) -> list[Digest]:
        trials = [self._with_sample(self._fresh_after_checks(each)) for each in trials]
        together = [trials] if trials[0].turns else [[trial] for trial in trials]
        return [digest for group in together for digest in self._play_together(group, results)]

    def _fresh_after_checks(self, trial: PlannedTrial) -> PlannedTrial:
        """Under --fresh, the trials of checked requests share one process, which must serve no others."""
        label = trial.target.label
        if trial.role in CHECKING:
            self._serving_checks.add(label)
        elif label in self._serving_checks and self._requirements.plan.fresh:
            self._serving_checks.remove(label)
            return trial.renewed()
        return trial

    def _with_sample(self, trial: PlannedTrial) -> PlannedTrial:
        """The replies that are kept come from each target's first hold on each profile."""
        key = trial.target.label, trial.workload.name
        if trial.role not in ("measured", "search") or key in self._sampled:
            return trial
        self._sampled.add(key)
        return replace(trial, kept_replies=self._requirements.plan.keep_replies)

    def _play_together(self, trials: Sequence[PlannedTrial], results: ResultsFolder) -> list[Digest]:
        first = trials[0]
        plan = self._requirements.plan
        who = "in turns" if len(trials) > 1 else first.target.label
        self._sessions.await_idle()
        self._progress.begin(f"{first.title}  {who}", first.workload, len(trials))
        folders = [
            results.new_trial(each.target.label, each.workload.name, f"{each.role}{each.round or ''}")
            for each in trials
        ]
        warm = [
            self._sessions.acquire(trial.target, folder.path, trial.restart)
            for trial, folder in zip(trials, folders, strict=True)
        ]
        for trial, each in zip(trials, warm, strict=True):
            self._sessions.try_extremes(each, trial)
        try:
            with confined_to(first.target.cores.generator):
                recorders = [Recorder(*each, plan, self._progress) for each in zip(trials, warm, folders, strict=True)]
                with self._exporter.following((each.info, each.records_path) for each in recorders):
                    if first.turns:
                        play_in_turns(recorders, plan.seed)
                    else:
                        recorders[0].play_unbroken(clauses_of(self._question, first.workload.name))
        except (Interrupted, KeyboardInterrupt):
            with suppress(OSError):  # the JSON Lines files can be read as they are
                for folder in folders:
                    folder.seal()
            raise
        finally:
            for folder in folders:
                folder.schedule_path.unlink(missing_ok=True)
        digests = []
        for each, folder in zip(warm, folders, strict=True):
            folder.seal()
            digests.append(Digest.of(folder.read()))
            self._sessions.release(each, digests[-1], folder)
        self._progress.end(_in_brief(digests))
        for trial, digest in zip(trials, digests, strict=True):
            self._workers_to_dismiss = sum(
                each.exits_when_done for each in digest.info.workers if each.requests is not None
            )
            clause = digest.info.aborted_by
            if clause:
                raise TargetError(f"{trial.target.label} could no longer meet {clause}, so --abort-early ended the run")
            if digest.crashed and not trial.target.is_started:
                cause = f"{trial.target.label} stopped answering and did not come back"
                raise TargetError(f"{cause}, which ended the run early")
        return digests


def _in_brief(digests: Sequence[Digest]) -> str:
    first = digests[0]
    pieces = "bursts" if first.info.role == "bursts" else "slices"
    slices = f"{len(first.info.slices)} {pieces} each: " if len(first.info.slices) > 1 else ""
    if first.info.fills_queue and not first.info.slices:
        return f"{first.peak_rps:.1f} requests/s with {first.info.concurrency} in flight"
    if first.info.fills_queue:
        rates = " and ".join(f"{each.throughput_rps:.1f}" for each in digests)
        return f"{slices}{rates} requests/s"
    ok = sum(len(each.succeeded) for each in digests)
    measured = sum(len(each.measured) for each in digests)
    return f"{slices}{ok} ok, {measured - ok} failed"
