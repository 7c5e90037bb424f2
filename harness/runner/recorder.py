"""Sends one trial's load through its generator, unbroken or slice by slice, and writes down what happened."""

import math
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.analysis.verdicts.rules import Clause
from harness.apis import api_class
from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.apis.trace_context import TRACEPARENT
from harness.endpoints.liveness import Liveness
from harness.errors import InputError, TargetError
from harness.generator.jobs import (
    HALT,
    TRIAL_COMMAND,
    LoadPlan,
    LoadTotals,
    Refusal,
    Started,
    TrialJob,
    Unstored,
    WindowEnd,
    Workers,
)
from harness.processes import Child, cpu_seconds, runs_elsewhere
from harness.runner.looks import LiveLooks
from harness.runner.progress import Progress
from harness.runner.sessions import WarmTarget
from harness.runner.watch import HoldWatch
from harness.runner.worker_count import workers_for
from harness.settings import Plan
from harness.store.folder import TrialFolder
from harness.store.outcome import Interrupted
from harness.store.records import RECORD_TIMES, RequestRecord, TrialInfo, Window
from harness.store.tenants import tenant_infos
from harness.studies.study import PlannedTrial
from harness.traffic.schedule import SCHEDULE_ROW, with_prompts_in_memory
from harness.traffic.slices import Bursts, Slice, turn_orders
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload

POLL_S = 0.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""
HALT_WITHIN_S = 2

_Message = Started | LoadTotals | Refusal | Unstored


class Recorder:
    def __init__(
        self, trial: PlannedTrial, warm: WarmTarget, folder: TrialFolder, plan: Plan, progress: Progress
    ) -> None:
        self.trial = trial
        self._warm, self._session, self._folder, self._progress = warm, warm.session, folder, progress
        self._plan = plan
        self._routing = self._session.find_routes(trial.classes, self._plan)
        self._think_s = trial.workload.think_s_by_class
        if trial.role == "bursts":
            self._think_s = [None] * len(self._think_s)
        thinking = zip(self._routing.routes, self._think_s, strict=True)
        if not all(think_s is None or api_class(route.api).converses for route, think_s in thinking):
            raise InputError(f"conversations need replies with a text, which {trial.target.label} does not give")
        if trial.workload.media and not all(map(_takes_media, self._routing.routes)):
            raise InputError(f"--images and --audio go in chat requests, which {trial.target.label} does not take")
        if plan.traceparent and _has_own_traceparent(self._session.client.endpoint):
            raise InputError(f"{trial.target.label} is given a traceparent header: leave out that, or --traceparent")
        self._routes = self._routing.routes
        self._workers = Workers()
        self._trial_id = secrets.token_hex(4)
        self._info = self._info_at_start()
        self._records_path = folder.lines_path("requests")
        self._records_path.touch()
        self._cpu_before_s = cpu_seconds()
        self._looks = LiveLooks(trial.looks, folder, self._info, progress) if trial.looks else None

    @property
    def info(self) -> TrialInfo:
        return self._info

    @property
    def records_path(self) -> Path:
        return self._records_path

    @property
    def load_s(self) -> float:
        return self._info.load_s or 0

    @property
    def _record_suffix(self) -> str:
        return f".{len(self._info.slices)}" if self.trial.turns else ""

    def play_unbroken(self, clauses: Sequence[Clause]) -> None:
        """Under `--abort-early`, the trial ends once it can no longer meet one of the clauses."""
        workload, session, folder, info = self.trial.workload, self._session, self._folder, self._info
        schedule = workload.schedule(info.seed, self.trial.round)
        self._write_schedule(schedule)
        scheduled = _scheduled_requests(workload, schedule, workload.timing)
        self._workers = workers_for(self._plan, workload, schedule, self._session.client.endpoint, self._progress.say)
        del schedule
        batch_log = session.follow_batch_log(folder, self._trial_id, self._plan)
        if not (scheduled and self._plan.abort_early and self.trial.role == "measured"):
            clauses = []
        rounds = self._looks.rounds if self._looks else 1
        in_all_rounds = (scheduled or 0) * self._plan.rounds // rounds
        watch = HoldWatch(session, batch_log, folder, info, workload.timing.duration_s / rounds, clauses, in_all_rounds)
        self._progress.follow(folder)
        totals = self._apply_load(workload.timing, self._records_path, watch)
        info.timing = _timing_as_run(workload, totals)
        if self._looks:
            info.rounds = self._looks.rounds
            info.timing = replace(info.timing, duration_s=min(info.timing.duration_s, self._looks.window_s))
            folder.end_window_at(self._looks.window_s)
            scheduled = _scheduled_requests(workload, np.fromfile(folder.schedule_path, SCHEDULE_ROW), info.timing)
        if self.trial.kept_replies:
            folder.thin_replies(self.trial.kept_replies)
        info.scheduled_requests = None if totals and totals.halted_s is not None else scheduled
        info.first_repeat = self._warm.note_repeats(self.trial, info.seed, info.expected_requests or 0)
        self.finish()

    def play_slice(self, piece: Slice) -> bool:
        """Play one slice, and add its records to the trial's. Return False if the trial cannot go on."""
        info = self._info
        path = self._folder.lines_path("slice")
        start_s = self.load_s + piece.timing.warmup_s if piece.start_s is None else piece.start_s
        self._write_schedule(piece.schedule)
        path.write_bytes(b"")
        try:
            totals = self._apply_load(piece.timing, path, None)
            lines = path.read_bytes()
        finally:
            path.unlink()
        records = msgspec.json.Decoder(RequestRecord).decode_lines(lines[: lines.rfind(b"\n") + 1])
        for record in records:
            record.id += self._record_suffix
            for name in RECORD_TIMES:
                time_s = getattr(record, name)
                if time_s is not None:
                    setattr(record, name, time_s + start_s)
        with self._records_path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(records))
        info.slices.append(Window(start_s, start_s + piece.timing.duration_s, piece.burst))
        info.timing = Timing(0, info.slices[-1].end_s, 0)
        can_go_on = bool(totals) and info.target_exit_code is None and not info.target_went_silent
        if can_go_on:
            self._warm.after_slice(records)
        return can_go_on

    def finish(self) -> None:
        stolen_s, wanted_s = (now - then for now, then in zip(cpu_seconds(), self._cpu_before_s, strict=True))
        info = self._info
        info.partial = bool(info.aborted_by)
        info.stolen_cpu_fraction = stolen_s / max(1, wanted_s)
        info.beside_another_run = info.beside_another_run or runs_elsewhere(TRIAL_COMMAND)
        self._folder.write_info(info)

    def _write_schedule(self, schedule: NDArray[np.void]) -> None:
        """Other machines cannot read this one's spool, so their routes carry the prompts that the schedule uses."""
        if self._plan.remote_workers:
            routes = self._routing.routes
            schedule, sources = with_prompts_in_memory(schedule, [route.prompts for route in routes])
            self._routes = [replace(route, prompts=source) for route, source in zip(routes, sources, strict=True)]
        self._folder.schedule_path.write_bytes(schedule.data)

    def _apply_load(self, timing: Timing, records_path: Path, watch: HoldWatch | None) -> LoadTotals | None:
        session, info = self._session, self._info
        liveness = Liveness(session.health_clients, session.health_path, records_path)
        job = TrialJob(
            plan=self._load_plan(timing),
            schedule_path=str(self._folder.schedule_path),
            records_path=str(records_path),
            workers=self._workers,
        )
        if self.trial.role == "bursts":  # A burst is timed from its first send, however late that is.
            job = replace(job, lead_s=0)
        generator = self._warm.start_generator(self._folder.path)

        def must_halt() -> bool:
            """Copy the telemetry, take any look and show the progress, unless the load has to stop."""
            if session.exit_code is not None or liveness.is_dead() or (watch and watch.must_abort()):
                return True
            if watch:
                watch.copy_telemetry(may_end_early=bool(job.plan.requests))
            if self._looks and self._looks.has_just_answered():
                generator.send_line(msgspec.json.encode(WindowEnd(self._looks.window_s)))
            self._progress.tick()
            return False

        if watch:
            watch.scrape()
        totals = self._run_job(generator, job, must_halt)
        if watch:
            watch.finish()
        else:
            self._progress.tick()
        info.expected_requests = (info.expected_requests or 0) + totals.requests if totals else None
        info.load_s = self.load_s + (totals.load_s if totals else timing.warmup_s + timing.duration_s)
        if totals:
            info.workers = totals.workers
            info.generator_cpu_fraction = max(info.generator_cpu_fraction or 0, totals.cpu_fraction)
        info.target_exit_code = session.exit_code
        was_halted = totals is not None and totals.halted_s is not None and not info.aborted_by
        info.target_went_silent = info.target_exit_code is None and (was_halted or liveness.stays_dead())
        return totals

    def _run_job(self, generator: Child, job: TrialJob, must_halt: Callable[[], bool]) -> LoadTotals | None:
        """Return the job's totals, or None if the generator crashed or hung."""
        generator.send_line(msgspec.json.encode(job))
        longest_s = job.workers.join_timeout_s + job.plan.timing.longest_s + job.plan.timeout_s
        deadline_s = time.monotonic() + longest_s + GRACE_S
        message = _next_message(generator, must_halt, deadline_s)
        if isinstance(message, Started):
            try:
                if self._info.started_unix_s is None:
                    self._info.started_unix_s = message.window_at
                    self._folder.write_info(self._info)
                message = _next_message(generator, must_halt, deadline_s)
            except (Interrupted, KeyboardInterrupt):
                generator.send_line(HALT)  # This makes it record the requests in flight, and stop its workers.
                generator.read_line(HALT_WITHIN_S)
                raise
        if isinstance(message, Unstored):
            raise OSError(message.errno, os.strerror(message.errno), job.records_path)
        if isinstance(message, Refusal):
            raise InputError(message.message) if message.is_bad_input else TargetError(message.message)
        assert not isinstance(message, Started)
        return message

    def _info_at_start(self) -> TrialInfo:
        trial, session, routing = self.trial, self._session, self._routing
        workload, models = trial.workload, routing.models_in_use
        return TrialInfo(
            target=trial.target.label,
            profile=workload.name,
            role=trial.role,
            round=trial.round,
            start=self._warm.start,
            partial=True,
            seed=self._plan.seed if trial.seed is None else trial.seed,
            timeout_s=workload.timeout_s,
            model=routing.model_names,
            device=None,
            api=routing.routes[0].api,
            audio_s=routing.audio_s,
            server=session.server_name(routing),
            router=session.router.name if session.router else None,
            uses_telemetry=self._plan.telemetry,
            model_kind=models[0].kind,
            kv_tokens=models[0].kv_tokens or session.kv_tokens,
            burst_streams=trial.burst_streams,
            attention=" and ".join(sorted({each.attention for each in models if each.attention})) or None,
            attention_failure=next(filter(None, (each.attention_failure for each in models)), None),
            timing=workload.timing,
            rate_rps=workload.rate_rps,
            concurrency=workload.concurrency,
            spikes=workload.arrivals.spikes,
            stages=workload.arrivals.stages,
            gap_cv=workload.gap_cv,
            tenants=tenant_infos(workload),
            raised_tenant=workload.raised_tenant,
            patience=workload.patience,
            recorded_sessions=workload.recorded_sessions,
            inputs_per_request=workload.inputs_per_request,
            tokens_per_word=self._warm.vocabulary.tokens_per_word,
            added_tokens=self._warm.vocabulary.added_tokens,
            early_replies=list(session.early_replies),
            sends_traceparent=bool(self._plan.traceparent),
            proxy_bypassed=session.bypasses_proxy,
            beside_another_run=runs_elsewhere(TRIAL_COMMAND),
        )

    def _load_plan(self, timing: Timing) -> LoadPlan:
        workload, target = self.trial.workload, self.trial.target
        endpoint, secret_names = self._session.client.endpoint.without_secrets()
        # The next trial must find the server empty, so it is drained unless it drops the requests, or will be stopped.
        is_emptied = target.cancels_on_disconnect or (target.is_started and self._plan.fresh)
        drains = self.trial.drains and not is_emptied
        unless_drained: Literal["none", "measured"] = "none" if workload.fills_queue else "measured"
        return LoadPlan(
            endpoint=endpoint,
            secret_names=secret_names,
            trial_id=self._trial_id,
            record_suffix=self._record_suffix,
            sends_traceparent=self._info.sends_traceparent,
            routes=self._routes,
            vocabulary=self._warm.vocabulary,
            timing=timing,
            timeout_s=workload.timeout_s,
            concurrency=workload.concurrency,
            requests=workload.requests if workload.concurrency or workload.has_sessions else None,
            think_s=self._think_s,
            patience=workload.patience,
            seed=f"{self._plan.seed} {self.trial.round}",
            session_header=target.spec.session_header or self._plan.session_header,
            keeps_answer_lengths=not workload.overrides.output_tokens,
            media=workload.media,
            kept_replies=self.trial.kept_replies,
            inputs_per_request=workload.inputs_per_request,
            wait_for="all" if drains else unless_drained,
        )


def play_in_turns(recorders: Sequence[Recorder], seed: int) -> None:
    """Each piece goes to every target, in random order, before the next piece goes to any."""
    number, turns = recorders[0].trial.round, recorders[0].trial.turns
    limit_s = turns.limit_s if isinstance(turns, Bursts) else math.inf
    pieces = {
        each: each.trial.turns.pieces(each.trial.workload, seed, number) for each in recorders if each.trial.turns
    }
    for turn, order in zip(zip(*pieces.values(), strict=True), turn_orders(recorders, seed, number), strict=False):
        given = dict(zip(pieces, turn, strict=True))
        outcomes = [each.play_slice(piece) for each in order if (piece := given[each])]
        if not all(outcomes) or sum(each.load_s for each in recorders) > limit_s:
            break
    for recorder in recorders:
        recorder.finish()


def _next_message(generator: Child, must_halt: Callable[[], bool], deadline_s: float) -> _Message | None:
    is_halting = False
    while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
        if not is_halting and must_halt():
            generator.send_line(HALT)
            is_halting = True
    return msgspec.json.decode(line, type=_Message) if line else None


def _has_own_traceparent(endpoint: Endpoint) -> bool:
    names = [*endpoint.headers, *(name for tenant in endpoint.tenants.values() for name in tenant.headers)]
    return TRACEPARENT in map(str.lower, names)


def _takes_media(route: Route) -> bool:
    api = api_class(route.api)
    return api.takes_media or api.takes_recording


def _scheduled_requests(workload: Workload, schedule: NDArray[np.void], timing: Timing) -> int | None:
    """The requests that are due inside the window, or None if that depends on the replies."""
    if workload.has_sessions or not workload.rate_rps:
        return None
    due_s = schedule["due_s"][:: workload.inputs_per_request]
    return int(((due_s >= 0) & (due_s < timing.duration_s)).sum())


def _timing_as_run(workload: Workload, totals: LoadTotals | None) -> Timing:
    """The window ends early if the load was halted, or with the last reply of a closed loop or conversations."""
    ends_s = [workload.timing.duration_s]
    if totals and (workload.concurrency or workload.has_sessions) and workload.requests and totals.last_end_s:
        ends_s.append(totals.last_end_s + 1e-6)
    if totals and totals.halted_s is not None:
        ends_s.append(max(1e-3, totals.halted_s))
    return replace(workload.timing, duration_s=min(ends_s))
