"""One trial: one schedule against one target, recorded into its folder."""

import secrets
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np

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
from harness.load.plan import LoadPlan, LoadTotals, Route
from harness.results.folder import ResultsFolder, TrialFolder
from harness.results.records import TrialInfo
from harness.results.trial import Trial
from harness.telemetry.batch_log_client import BatchLogClient
from harness.traffic.profile import Profile
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

POLL_S = 0.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""


class TrialRunner:
    def __init__(
        self,
        targets: Sequence[Target],
        sources: Collection[Profile | Trace],
        options: Options,
        tick: Callable[[], None],
    ) -> None:
        """Checks every URL, model and device now, so that a wrong one is known before any load is sent."""
        self._options = options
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
        schedule_path = folder.path / "schedule.npy"
        np.save(schedule_path, workload.schedule(self._options.seed, round_number))
        folder.lines_path("requests").touch()
        cores = target.cores if isinstance(target, ReferenceTarget) else Cores()
        with ExitStack() as stack:
            stack.callback(schedule_path.unlink)
            stack.enter_context(confined_to(cores.generator))
            # First, so that it imports Locust while the server loads its model.
            command = [sys.executable, "-P", "-m", "harness.load"]
            generator = stack.enter_context(started(command, folder.path / "generator.log"))
            if isinstance(target, ReferenceTarget):
                serving = reference_server(target, cores, folder.path / "server.log", self._tick)
                base_url, server = stack.enter_context(serving)
            else:
                base_url, server = target.base_url, None
            endpoint = endpoint_at(base_url, self._options.request, with_headers=server is None)
            listed = list_models(target.label, endpoint)
            plan = LoadPlan(
                endpoint=endpoint,
                trial_id=secrets.token_hex(4),
                schedule_path=str(schedule_path),
                records_path=str(folder.lines_path("requests")),
                routes=routes_for(target, listed, workload.source.classes, self._options.request),
                timing=workload.timing,
                timeout_s=self._options.timeout_s,
                concurrency=workload.concurrency,
                # A server that outlives the trial is left to drain. One that is about to be stopped need not be.
                wait_for="all" if not server else "none" if workload.is_probe else "measured",
            )
            totals, batch_log = self._apply_load(generator, plan, folder)
            info = TrialInfo(
                target=target.label,
                profile=workload.name,
                kind="probe" if workload.is_probe else "round",
                round=round_number,
                started_at=totals.started_at if totals else None,
                model=_describe(plan.routes, listed),
                device=batch_log.device,
                timing=workload.timing,
                rate_rps=workload.rate_rps,
                concurrency=workload.concurrency,
                spikes=workload.spikes,
                expected_requests=totals.requests if totals else None,
                generator_cpu_fraction=totals.cpu_fraction if totals else None,
                target_exit_code=server.process.poll() if server else None,
                telemetry_gaps=batch_log.gaps,
            )
        folder.finish(info)
        return folder.read()

    def _apply_load(
        self, generator: Child, plan: LoadPlan, folder: TrialFolder
    ) -> tuple[LoadTotals | None, BatchLogClient]:
        with untimed_client(plan.endpoint) as http:
            batch_log = BatchLogClient(http, plan.endpoint.base_url.removesuffix("/v1") + "/telemetry", folder)
            generator.send_line(msgspec.json.encode(plan))
            deadline_s = time.monotonic() + plan.timing.longest_s + plan.timeout_s + GRACE_S
            while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
                batch_log.catch_up()
                self._tick()
            batch_log.finish()
        return msgspec.json.decode(line, type=LoadTotals) if line else None, batch_log


def _describe(routes: Sequence[Route], listed: Sequence[ListedModel]) -> str:
    """The models under load. An alias of the reference server's never hides that its model is synthetic."""
    roots = {model.id: model.root for model in listed if model.kind and model.root != model.id}
    models = dict.fromkeys(route.model for route in routes)
    return " + ".join(f"{model} ({roots[model]})" if model in roots else model for model in models)
