"""One trial: one schedule against one target, recorded into its folder."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from harness.errors import InputError, TargetError
from harness.experiment.options import Options
from harness.experiment.processes import Child, Cores, confined_to, started
from harness.experiment.serving import (
    ListedModel,
    endpoint_at,
    list_models,
    reference_server,
    routes_for,
    untimed_client,
)
from harness.experiment.target import ReferenceTarget, Target, UrlTarget
from harness.load.endpoint import Endpoint
from harness.load.plan import COMMAND, LoadPlan, LoadTotals, Refusal, Route, TrialJob
from harness.results.folder import ResultsFolder, TrialFolder
from harness.results.records import TrialInfo
from harness.results.trial import Trial
from harness.telemetry.batch_log_client import BatchLogClient
from harness.traffic.profile import Profile
from harness.traffic.timing import Timing
from harness.traffic.trace import Trace
from harness.traffic.vocabulary import Vocabulary
from harness.traffic.workload import Workload

POLL_S = 0.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""


class TrialRunner:
    def __init__(
        self,
        targets: Sequence[Target],
        sources: Collection[Profile | Trace],
        vocabulary: Vocabulary,
        options: Options,
        tick: Callable[[], None],
    ) -> None:
        """Checks every URL, model and device now, so that a wrong one is known before any load is sent."""
        self._options = options
        self._vocabulary = vocabulary
        self._tick = tick
        for target in targets:
            if isinstance(target, UrlTarget):
                listed = list_models(target.label, endpoint_at(target.base_url, options.request, with_headers=True))
            else:
                listed = [ListedModel(name) for name in target.setup.models]
            for source in sources:
                routes_for(target, listed, source.classes, options.request)
        for target in targets if len(targets) > 1 else []:
            if isinstance(target, ReferenceTarget) and target.setup.may_not_load:
                with (
                    TemporaryDirectory() as folder,
                    reference_server(target, Cores(), Path(folder, "log"), lambda: None),
                ):
                    pass

    def run(self, target: Target, workload: Workload, round_number: int, results: ResultsFolder) -> Trial:
        folder = results.new_trial(
            target.label, workload.name, "probe" if workload.is_probe else f"round{round_number}"
        )
        cores = target.cores if isinstance(target, ReferenceTarget) else Cores()
        request, is_url = self._options.request, isinstance(target, UrlTarget)
        with ExitStack() as stack:
            stack.enter_context(confined_to(cores.generator))
            # First, so that it imports Locust while the server loads its model.
            variables = endpoint_at("", request, with_headers=is_url).secrets_as_environment()
            generator = stack.enter_context(started(COMMAND, folder.path / "generator.log", variables))
            stack.callback(folder.schedule_path.unlink, missing_ok=True)
            scheduled = _write_schedule(workload, self._options.seed, round_number, folder)
            if isinstance(target, ReferenceTarget):
                serving = reference_server(target, cores, folder.path / "server.log", self._tick)
                base_url, server = stack.enter_context(serving)
            else:
                base_url, server = target.base_url, None
            endpoint = endpoint_at(base_url, request, with_headers=is_url)
            listed = list_models(target.label, endpoint)
            routes = routes_for(target, listed, workload.classes, request)
            plan = self._plan(workload, endpoint, routes, outlives_trial=is_url)
            totals, batch_log = self._apply_load(generator, plan, endpoint, folder)
            info = TrialInfo(
                target=target.label,
                profile=workload.name,
                kind="probe" if workload.is_probe else "round",
                round=round_number,
                started_at=totals.started_at if totals else None,
                model=_describe(routes, listed),
                device=batch_log.device,
                timing=_timing_as_run(plan, totals),
                rate_rps=workload.rate_rps,
                concurrency=workload.concurrency,
                spikes=workload.arrivals.spikes,
                stages=workload.arrivals.stages,
                inputs_per_request=workload.inputs_per_request,
                scheduled_requests=scheduled,
                workers=totals.workers if totals else [],
                expected_requests=totals.requests if totals else None,
                generator_cpu_fraction=totals.cpu_fraction if totals else None,
                target_exit_code=server.process.poll() if server else None,
                telemetry_gaps=batch_log.gaps,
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
        self, generator: Child, plan: LoadPlan, endpoint: Endpoint, folder: TrialFolder
    ) -> tuple[LoadTotals | None, BatchLogClient]:
        workers, records_path = self._options.workers, folder.lines_path("requests")
        records_path.touch()
        job = TrialJob(
            plan=plan, schedule_path=str(folder.schedule_path), records_path=str(records_path), workers=workers
        )
        with untimed_client(endpoint) as http:
            batch_log = BatchLogClient(http, endpoint.base_url.removesuffix("/v1") + "/telemetry", folder)
            generator.send_line(msgspec.json.encode(job))
            deadline_s = time.monotonic() + plan.timing.longest_s + plan.timeout_s + GRACE_S
            deadline_s += workers.join_timeout_s * (workers.count > 1 or workers.remote)
            while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
                batch_log.catch_up()
                self._tick()
            batch_log.finish()
        outcome = msgspec.json.decode(line, type=LoadTotals | Refusal) if line else None
        if isinstance(outcome, Refusal):
            raise InputError(outcome.message) if outcome.is_bad_input else TargetError(outcome.message)
        return outcome, batch_log


def _write_schedule(workload: Workload, seed: int, round_number: int, folder: TrialFolder) -> int | None:
    """Returns the number of requests that are due inside the window, if that is known."""
    schedule = workload.schedule(seed, round_number)
    schedule.tofile(folder.schedule_path)
    due_s = schedule["due_s"][:: workload.inputs_per_request]
    return int(((due_s >= 0) & (due_s < workload.timing.duration_s)).sum()) if workload.rate_rps else None


def _timing_as_run(plan: LoadPlan, totals: LoadTotals | None) -> Timing:
    """A closed loop of a given count has a window that ends with its last reply."""
    if not (plan.requests and totals and totals.last_end_s):
        return plan.timing
    return replace(plan.timing, duration_s=min(plan.timing.duration_s, totals.last_end_s + 1e-6))


def _describe(routes: Sequence[Route], listed: Sequence[ListedModel]) -> str:
    """The models under load. An alias of the reference server's never hides that its model is synthetic."""
    roots = {model.id: model.root for model in listed if model.kind and model.root != model.id}
    models = dict.fromkeys(route.model for route in routes)
    return " + ".join(f"{model} ({roots[model]})" if model in roots else model for model in models)
