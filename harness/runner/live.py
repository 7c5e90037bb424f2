"""Plays trials against real servers, and records each one in its folder."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.endpoints.batch_log import BatchLogClient
from harness.endpoints.liveness import Liveness
from harness.endpoints.metrics import Scraper
from harness.endpoints.session import Routing, Session
from harness.errors import TargetError
from harness.generator.jobs import TRIAL_COMMAND, Address, LoadPlan, LoadTotals, Started, TrialJob, Workers
from harness.processes import confined_to, cpu_seconds, runs_elsewhere, started
from harness.runner.generator_process import Watch, apply_load
from harness.runner.progress import Progress
from harness.settings import Plan
from harness.store.folder import ResultsFolder, TrialFolder
from harness.store.outcome import Interrupted
from harness.store.records import KIND_OF_ROLE, TrialInfo
from harness.studies.study import PlannedTrial, Requirements
from harness.traffic.rows import Vocabulary
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload


class LivePlayer:
    def __init__(self, requirements: Requirements | None, progress: Progress) -> None:
        """A study that only judges stored trials has no requirements."""
        requirements = requirements or Requirements(Plan(), [], [], Vocabulary())
        self._plan, self._targets, self._classes, self._vocabulary = requirements
        self._progress = progress
        self._lasting_sessions: dict[str, Session] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        """Check every URL, key, model and device now, so that a mistake is known before any load is sent."""
        for target in self._targets:
            target.check(self._classes, self._plan)
        with ExitStack() as stack:
            stack.callback(self._progress.close)
            for target in self._targets:
                if target.outlives_trials:
                    opening = target.open(self._classes, self._plan, Path(os.devnull), self._progress.tick)
                    self._lasting_sessions[target.label] = stack.enter_context(opening)
                elif len(self._targets) > 1:
                    target.check_that_it_starts()
            self._stack = stack.pop_all()
        if remote := self._plan.remote_workers:
            self._progress.say(f"waiting for {remote} to run: bench worker --master {self._workers.master}")
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def play(self, trial: PlannedTrial, results: ResultsFolder) -> Digest:
        target, workload = trial.target, trial.workload
        self._progress.begin(f"{trial.title}  {target.label}", workload)
        folder = results.new_trial(target.label, workload.name, f"{KIND_OF_ROLE[trial.role]}{trial.round or ''}")
        try:
            folder.write_info(self._record(trial, folder))
        except (Interrupted, KeyboardInterrupt):
            with suppress(OSError):  # the JSON Lines files can be read as they are
                folder.seal()
            raise
        folder.seal()
        digest = Digest.of(folder.read())
        if workload.fills_queue:
            self._progress.end(f"{digest.peak_rps:.1f} requests/s with {workload.concurrency} in flight")
        else:
            self._progress.end(f"{len(digest.succeeded)} ok, {len(digest.measured) - len(digest.succeeded)} failed")
        if digest.crashed and target.outlives_trials:
            raise TargetError(f"{target.label} stopped answering and did not come back, which ended the run early")
        return digest

    def _record(self, trial: PlannedTrial, folder: TrialFolder) -> TrialInfo:
        target, workload = trial.target, trial.workload
        with ExitStack() as stack:
            # The generator starts first, so that it imports Locust while the server loads its model.
            with confined_to(target.cores.generator):
                variables = target.spec.without_ports().endpoint().secrets_as_environment()
                generator = stack.enter_context(started(TRIAL_COMMAND, folder.path / "generator.log", variables))
            stack.callback(folder.schedule_path.unlink, missing_ok=True)
            scheduled = _write_schedule(workload, self._plan.seed, trial.round, folder)
            session = stack.enter_context(self._session(trial, folder))
            stack.enter_context(confined_to(target.cores.generator))
            routing = session.find_routes(workload.classes, workload.inputs_per_request)
            scraper = Scraper(session.client, session.metrics, folder.lines_path("metrics"))
            batch_log = BatchLogClient(session.client, session.batch_log_path, folder)
            liveness = Liveness(session.client, session.health_path, records_path := folder.lines_path("requests"))
            info = self._info_at_start(trial, session, routing)
            info.device, info.scrapes = batch_log.device, scraper.scrapes

            def is_dead() -> bool:
                return session.exit_code is not None or liveness.is_dead()

            def on_start(started: Started) -> None:
                info.started_unix_s = started.window_at
                folder.write_info(info)

            job = TrialJob(
                plan=self._load_plan(trial, session, routing),
                schedule_path=str(folder.schedule_path),
                records_path=str(records_path),
                workers=self._workers,
            )
            records_path.touch()
            self._progress.follow(folder)
            before_s = cpu_seconds()
            totals = apply_load(generator, job, Watch(batch_log, scraper, is_dead, on_start, self._progress.tick))
            stolen_s, wanted_s = (now - then for now, then in zip(cpu_seconds(), before_s, strict=True))
            halted = totals is not None and totals.halted_s is not None
            exit_code = session.exit_code
            return replace(
                info,
                partial=False,
                timing=_timing_as_run(job.plan, totals),
                scheduled_requests=None if halted else scheduled,
                workers=totals.workers if totals else [],
                expected_requests=totals.requests if totals else None,
                generator_cpu_fraction=totals.cpu_fraction if totals else None,
                stolen_cpu_fraction=stolen_s / max(1, wanted_s),
                target_exit_code=exit_code,
                target_went_silent=exit_code is None and (halted or liveness.stays_dead()),
                beside_another_run=info.beside_another_run or runs_elsewhere(TRIAL_COMMAND),
                telemetry_gaps=batch_log.gaps,
                scrapes=scraper.scrapes,
            )

    @contextmanager
    def _session(self, trial: PlannedTrial, folder: TrialFolder) -> Iterator[Session]:
        if session := self._lasting_sessions.get(trial.target.label):
            yield session
            return
        log_path = folder.path / "server.log"
        with trial.target.open(trial.workload.classes, self._plan, log_path, self._progress.tick) as session:
            yield session

    def _info_at_start(self, trial: PlannedTrial, session: Session, routing: Routing) -> TrialInfo:
        workload, models = trial.workload, routing.models_in_use
        return TrialInfo(
            target=trial.target.label,
            profile=workload.name,
            role=trial.role,
            round=trial.round,
            partial=True,
            seed=self._plan.seed,
            timeout_s=self._plan.timeout_s,
            model=routing.model_names,
            device=None,
            api=routing.routes[0].api,
            model_kind=models[0].kind,
            kv_tokens=models[0].kv_tokens,
            attention=" and ".join(sorted({each.attention for each in models if each.attention})) or None,
            attention_failure=next(filter(None, (each.attention_failure for each in models)), None),
            timing=workload.timing,
            rate_rps=workload.rate_rps,
            concurrency=workload.concurrency,
            spikes=workload.arrivals.spikes,
            stages=workload.arrivals.stages,
            inputs_per_request=workload.inputs_per_request,
            proxy_bypassed=session.bypasses_proxy,
            beside_another_run=runs_elsewhere(TRIAL_COMMAND),
        )

    def _load_plan(self, trial: PlannedTrial, session: Session, routing: Routing) -> LoadPlan:
        workload, (endpoint, secret_names) = trial.workload, session.client.endpoint.without_secrets()
        return LoadPlan(
            endpoint=endpoint,
            secret_names=secret_names,
            trial_id=secrets.token_hex(4),
            routes=routing.routes,
            vocabulary=self._vocabulary,
            timing=workload.timing,
            timeout_s=self._plan.timeout_s,
            concurrency=workload.concurrency,
            requests=workload.requests if workload.concurrency else None,
            inputs_per_request=workload.inputs_per_request,
            # A server that outlives the trial must be left with an empty queue. One that is about to stop need not be.
            wait_for="all" if trial.target.outlives_trials else "none" if workload.fills_queue else "measured",
        )

    @property
    def _workers(self) -> Workers:
        plan = self._plan
        master = Address(*plan.master) if plan.remote_workers else Workers().master
        return Workers(
            local=plan.local_workers, remote=plan.remote_workers, master=master, join_timeout_s=plan.join_timeout_s
        )


def _write_schedule(workload: Workload, seed: int, round_number: int, folder: TrialFolder) -> int | None:
    """Return the number of requests that are due inside the window, if that is known."""
    schedule = workload.schedule(seed, round_number)
    folder.schedule_path.write_bytes(schedule.data)
    due_s = schedule["due_s"][:: workload.inputs_per_request]
    return int(((due_s >= 0) & (due_s < workload.timing.duration_s)).sum()) if workload.rate_rps else None


def _timing_as_run(plan: LoadPlan, totals: LoadTotals | None) -> Timing:
    """The window ends early if the load was halted, or when a closed loop of `--requests` gets its last reply."""
    ends_s = [plan.timing.duration_s]
    if totals and plan.requests and totals.last_end_s:
        ends_s.append(totals.last_end_s + 1e-6)
    if totals and totals.halted_s is not None:
        ends_s.append(max(1e-3, totals.halted_s))
    return replace(plan.timing, duration_s=min(ends_s))
