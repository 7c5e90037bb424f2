"""One trial: one schedule against one target, recorded into its folder."""

import secrets
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.endpoints.batch_log import BatchLogClient
from harness.endpoints.client import ControlClient
from harness.endpoints.command import check_program, serving
from harness.endpoints.discovery import (
    ListedModel,
    check_inputs,
    choose_models,
    describe_models,
    find_routes,
    listing_path,
    proxy_is_bypassed,
)
from harness.endpoints.liveness import Liveness
from harness.endpoints.metrics import Metrics, Scraper
from harness.endpoints.preflight import check_server
from harness.endpoints.target import ReferenceTarget, Target, is_running_already
from harness.errors import Interrupted
from harness.generator.jobs import TRIAL_COMMAND, LoadPlan, LoadTotals, Started, TrialJob
from harness.options import Options
from harness.processes import Cores, confined_to, cpu_seconds, runs_elsewhere, started
from harness.runner.generator_process import Watch, apply_load
from harness.runner.progress import Progress
from harness.servers.catalog import read_metrics_table
from harness.store.folder import ResultsFolder, TrialFolder
from harness.store.records import Kind, TrialInfo
from harness.store.trial import Trial
from harness.traffic.profile import Profile
from harness.traffic.rows import Vocabulary
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload


class TrialRunner:
    def __init__(
        self,
        targets: Sequence[Target],
        sources: Collection[Profile | Trace],
        vocabulary: Vocabulary,
        options: Options,
        progress: Progress,
    ) -> None:
        """Checks every URL, key, model and device that it can now, so that a wrong one is known before any load."""
        self._options = options
        self._vocabulary = vocabulary
        self._progress = progress
        self._metrics: dict[str, Metrics | None] = {}
        classes = [each for source in sources for each in source.classes]
        for target in targets:
            check_inputs(target, target.spec.api, options.request.inputs_per_request)
            if isinstance(target, ReferenceTarget):
                choose_models(target, target.spec, [ListedModel(name) for name in target.setup.models], classes)
            elif target.spec.start:
                check_program(target.label, target.spec.start)
            if target.spec.metrics_table:
                read_metrics_table(Path(target.spec.metrics_table))
        for target in targets:
            if is_running_already(target):
                with closing(ControlClient(target.spec.endpoint())) as client:
                    self._metrics[target.label] = check_server(target, target.spec, client, classes, options)
            elif len(targets) > 1 and isinstance(target, ReferenceTarget) and target.setup.may_not_load:
                with TemporaryDirectory() as folder, serving(target, Cores(), Path(folder, "log"), lambda: None):
                    pass

    def run(self, target: Target, workload: Workload, kind: Kind, round_number: int, results: ResultsFolder) -> Trial:
        folder = results.new_trial(target.label, workload.name, f"{kind}{round_number or ''}")
        try:
            folder.write_info(self._record(target, workload, kind, round_number, folder))
        except (Interrupted, KeyboardInterrupt):
            with suppress(OSError):  # the lines can be read as they are
                folder.seal()
            raise
        folder.seal()
        return folder.read()

    def _record(self, target: Target, workload: Workload, kind: Kind, number: int, folder: TrialFolder) -> TrialInfo:
        cores = target.cores
        with ExitStack() as stack:
            # First, so that it imports Locust while the server loads its model.
            with confined_to(cores.generator):
                variables = target.spec.without_ports().endpoint().secrets_as_environment()
                generator = stack.enter_context(started(TRIAL_COMMAND, folder.path / "generator.log", variables))
            stack.callback(folder.schedule_path.unlink, missing_ok=True)
            scheduled = _write_schedule(workload, self._options.seed, number, folder)
            spec, server = stack.enter_context(serving(target, cores, folder.path / "server.log", self._progress.tick))
            stack.enter_context(confined_to(cores.generator))
            client = stack.enter_context(closing(ControlClient(spec.endpoint())))
            if spec.start:
                self._metrics[target.label] = check_server(target, spec, client, workload.classes, self._options)
            routes, listed = find_routes(target, spec, client, workload.classes, workload.inputs_per_request)
            scraper = Scraper(client, self._metrics.get(target.label), folder.lines_path("metrics"))
            batch_log = BatchLogClient(client, f"{spec.location.root.rstrip('/')}/telemetry", folder)
            liveness = Liveness(client, listing_path(spec.location), records_path := folder.lines_path("requests"))
            served = next((model for model in listed if model.id == routes[0].model), ListedModel(""))
            in_use = [model for model in listed if any(model.id == route.model for route in routes)]
            info = TrialInfo(
                target=target.label,
                profile=workload.name,
                kind=kind,
                round=number,
                partial=True,
                seed=self._options.seed,
                timeout_s=self._options.timeout_s,
                model=describe_models(routes, listed),
                device=batch_log.device,
                api=routes[0].api,
                model_kind=served.kind,
                kv_tokens=served.kv_tokens,
                attention=" and ".join(sorted({each.attention for each in in_use if each.attention})) or None,
                attention_failure=next(filter(None, (each.attention_failure for each in in_use)), None),
                timing=workload.timing,
                rate_rps=workload.rate_rps,
                concurrency=workload.concurrency,
                spikes=workload.arrivals.spikes,
                stages=workload.arrivals.stages,
                inputs_per_request=workload.inputs_per_request,
                proxy_bypassed=server is None and proxy_is_bypassed(spec.location),
                beside_another_run=runs_elsewhere(TRIAL_COMMAND),
                scrapes=scraper.scrapes,
            )

            def is_dead() -> bool:
                return (server is not None and server.process.poll() is not None) or liveness.is_dead()

            def on_start(started: Started) -> None:
                info.started_unix_s = started.window_at
                folder.write_info(info)

            job = TrialJob(
                plan=self._plan(workload, client.endpoint, routes, outlives_trial=server is None),
                schedule_path=str(folder.schedule_path),
                records_path=str(records_path),
                workers=self._options.workers,
            )
            records_path.touch()
            self._progress.follow(folder)
            before_s = cpu_seconds()
            totals = apply_load(generator, job, Watch(batch_log, scraper, is_dead, on_start, self._progress.tick))
            stolen_s, wanted_s = (now - then for now, then in zip(cpu_seconds(), before_s, strict=True))
            halted = totals is not None and totals.halted_s is not None
            exit_code = server.process.poll() if server else None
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

    def _plan(self, workload: Workload, endpoint: Endpoint, routes: list[Route], outlives_trial: bool) -> LoadPlan:
        public, secret_names = endpoint.without_secrets()
        return LoadPlan(
            endpoint=public,
            secret_names=secret_names,
            trial_id=secrets.token_hex(4),
            routes=routes,
            vocabulary=self._vocabulary,
            timing=workload.timing,
            timeout_s=self._options.timeout_s,
            concurrency=workload.concurrency,
            requests=workload.requests if workload.concurrency else None,
            inputs_per_request=workload.inputs_per_request,
            # A server that outlives the trial is left to drain. One that is about to be stopped need not be.
            wait_for="all" if outlives_trial else "none" if workload.is_probe else "measured",
        )


def _write_schedule(workload: Workload, seed: int, round_number: int, folder: TrialFolder) -> int | None:
    """Returns the number of requests that are due inside the window, if that is known."""
    schedule = workload.schedule(seed, round_number)
    folder.schedule_path.write_bytes(schedule.data)
    due_s = schedule["due_s"][:: workload.inputs_per_request]
    return int(((due_s >= 0) & (due_s < workload.timing.duration_s)).sum()) if workload.rate_rps else None


def _timing_as_run(plan: LoadPlan, totals: LoadTotals | None) -> Timing:
    """The window ends early with the last reply of a closed loop of a given count, or when the load is halted."""
    ends_s = [plan.timing.duration_s]
    if totals and plan.requests and totals.last_end_s:
        ends_s.append(totals.last_end_s + 1e-6)
    if totals and totals.halted_s is not None:
        ends_s.append(max(1e-3, totals.halted_s))
    return replace(plan.timing, duration_s=min(ends_s))
