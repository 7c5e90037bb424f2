"""One trial: one schedule against one target, recorded into its folder."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from harness.contact import Contact
from harness.errors import InputError, TargetError
from harness.experiment.discovery import (
    ListedModel,
    check_inputs,
    choose_models,
    describe_models,
    find_routes,
    listing_path,
    proxy_is_bypassed,
)
from harness.experiment.liveness import Liveness
from harness.experiment.options import Options
from harness.experiment.processes import Child, Cores, confined_to, started
from harness.experiment.progress import Progress
from harness.experiment.readiness import check_server
from harness.experiment.starting import check_program, serving
from harness.experiment.target import ReferenceTarget, Target, is_running_already
from harness.load.endpoint import Endpoint
from harness.load.plan import COMMAND, HALT, LoadPlan, LoadTotals, Refusal, TrialJob
from harness.load.route import Route
from harness.results.folder import ResultsFolder, TrialFolder
from harness.results.records import Kind, TrialInfo
from harness.results.trial import Trial
from harness.telemetry.batch_log_client import BatchLogClient
from harness.telemetry.finding import Metrics
from harness.telemetry.scraper import Scraper
from harness.telemetry.tables import read_metrics_table
from harness.traffic.profile import Profile
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace
from harness.traffic.vocabulary import Vocabulary
from harness.traffic.workload import Workload

POLL_S = 0.5
SCRAPES_IN_A_WINDOW, LONGEST_SCRAPE_GAP_S = 40, 1.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""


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
                with closing(Contact(target.spec.endpoint())) as contact:
                    self._metrics[target.label] = check_server(target, target.spec, contact, classes, options)
            elif len(targets) > 1 and isinstance(target, ReferenceTarget) and target.setup.may_not_load:
                with TemporaryDirectory() as folder, serving(target, Cores(), Path(folder, "log"), lambda: None):
                    pass

    def run(self, target: Target, workload: Workload, kind: Kind, round_number: int, results: ResultsFolder) -> Trial:
        step = f"{kind}{round_number or ''}"
        folder, cores = results.new_trial(target.label, workload.name, step), target.cores
        with ExitStack() as stack:
            # First, so that it imports Locust while the server loads its model.
            with confined_to(cores.generator):
                variables = target.spec.without_ports().endpoint().secrets_as_environment()
                generator = stack.enter_context(started(COMMAND, folder.path / "generator.log", variables))
            stack.callback(folder.schedule_path.unlink, missing_ok=True)
            scheduled = _write_schedule(workload, self._options.seed, round_number, folder)
            spec, server = stack.enter_context(serving(target, cores, folder.path / "server.log", self._progress.tick))
            stack.enter_context(confined_to(cores.generator))
            contact = stack.enter_context(closing(Contact(spec.endpoint())))
            if spec.start:
                self._metrics[target.label] = check_server(target, spec, contact, workload.classes, self._options)
            routes, listed = find_routes(target, spec, contact, workload.classes, workload.inputs_per_request)
            scraper = Scraper(contact, self._metrics.get(target.label), folder.lines_path("metrics"))
            batch_log = BatchLogClient(contact, f"{spec.location.root.rstrip('/')}/telemetry", folder)
            liveness = Liveness(contact, listing_path(spec.location), folder.lines_path("requests"))
            plan = self._plan(workload, contact.endpoint, routes, outlives_trial=server is None)

            def is_dead() -> bool:
                return (server is not None and server.process.poll() is not None) or liveness.is_dead()

            totals = self._apply_load(generator, plan, folder, batch_log, scraper, is_dead)
            halted = totals is not None and totals.halted_s is not None
            exit_code = server.process.poll() if server else None
            served = next((model for model in listed if model.id == routes[0].model), ListedModel(""))
            info = TrialInfo(
                target=target.label,
                profile=workload.name,
                kind=kind,
                round=round_number,
                seed=self._options.seed,
                timeout_s=self._options.timeout_s,
                started_at=totals.started_at if totals else None,
                model=describe_models(routes, listed),
                device=batch_log.device,
                api=routes[0].api,
                model_kind=served.kind,
                kv_blocks=served.kv_blocks,
                timing=_timing_as_run(plan, totals),
                rate_rps=workload.rate_rps,
                concurrency=workload.concurrency,
                spikes=workload.arrivals.spikes,
                stages=workload.arrivals.stages,
                inputs_per_request=workload.inputs_per_request,
                scheduled_requests=None if halted else scheduled,
                workers=totals.workers if totals else [],
                expected_requests=totals.requests if totals else None,
                generator_cpu_fraction=totals.cpu_fraction if totals else None,
                target_exit_code=exit_code,
                target_went_silent=exit_code is None and (halted or liveness.stays_dead()),
                proxy_bypassed=server is None and proxy_is_bypassed(spec.location),
                telemetry_gaps=batch_log.gaps,
                scrapes=scraper.scrapes,
            )
        folder.finish(info)
        return folder.read()

    def _plan(self, workload: Workload, endpoint: Endpoint, routes: list[Route], outlives_trial: bool) -> LoadPlan:
        public, withheld = endpoint.withhold()
        return LoadPlan(
            endpoint=public,
            withheld=withheld,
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

    def _apply_load(
        self,
        generator: Child,
        plan: LoadPlan,
        folder: TrialFolder,
        batch_log: BatchLogClient,
        scraper: Scraper,
        is_dead: Callable[[], bool],
    ) -> LoadTotals | None:
        workers, records_path = self._options.workers, folder.lines_path("requests")
        records_path.touch()
        self._progress.follow(folder)
        scraper.scrape()
        job = TrialJob(
            plan=plan, schedule_path=str(folder.schedule_path), records_path=str(records_path), workers=workers
        )
        generator.send_line(msgspec.json.encode(job))
        scraped_s, halting = time.monotonic(), False
        deadline_s = scraped_s + plan.timing.longest_s + plan.timeout_s + GRACE_S + workers.join_timeout_s
        scrape_gap_s = min(plan.timing.duration_s / SCRAPES_IN_A_WINDOW, LONGEST_SCRAPE_GAP_S) * (not plan.requests)
        while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
            if halting:
                continue
            if halting := is_dead():
                generator.send_line(HALT)
                continue
            batch_log.catch_up()
            if time.monotonic() >= scraped_s + scrape_gap_s:
                scraper.scrape()
                scraped_s = time.monotonic()
            self._progress.tick()
        batch_log.finish()
        scraper.scrape()
        outcome = msgspec.json.decode(line, type=LoadTotals | Refusal) if line else None
        if isinstance(outcome, Refusal):
            raise InputError(outcome.message) if outcome.is_bad_input else TargetError(outcome.message)
        return outcome


def _write_schedule(workload: Workload, seed: int, round_number: int, folder: TrialFolder) -> int | None:
    """Returns the number of requests that are due inside the window, if that is known."""
    schedule = workload.schedule(seed, round_number)
    schedule.tofile(folder.schedule_path)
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
