"""One trial: one schedule against one target, recorded into its folder."""

import secrets
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import msgspec
import numpy as np

from harness.experiment.options import Options
from harness.experiment.processes import Child, Cores, available_cores, confined_to, divide_cores, started
from harness.experiment.serving import reach, reference_server, untimed_client
from harness.experiment.target import ReferenceTarget, Target, UrlTarget
from harness.load.plan import LoadPlan, LoadTotals
from harness.results.folder import ResultsFolder, TrialFolder
from harness.results.records import TrialInfo
from harness.results.trial import Trial
from harness.telemetry.batch_log_client import BatchLogClient
from harness.traffic.workload import Workload

POLL_S = 0.5
GRACE_S = 60
"""How long past its last possible timeout a generator may go on before it counts as lost."""


class TrialRunner:
    def __init__(self, targets: Sequence[Target], options: Options, tick: Callable[[], None]) -> None:
        """Reaches every URL now, so that a wrong one is known before any load is sent."""
        self._options = options
        self._tick = tick
        self._urls = {each.label: reach(each, options.request) for each in targets if isinstance(each, UrlTarget)}

    def run(self, target: Target, workload: Workload, round_number: int, results: ResultsFolder) -> Trial:
        folder = results.new_trial(
            target.label, workload.name, "probe" if workload.is_probe else f"round{round_number}"
        )
        schedule_path = folder.path / "schedule.npy"
        np.save(schedule_path, workload.schedule(self._options.seed, round_number))
        folder.lines_path("requests").touch()
        cores = divide_cores(available_cores()) if isinstance(target, ReferenceTarget) else Cores()
        with ExitStack() as stack:
            stack.callback(schedule_path.unlink)
            stack.enter_context(confined_to(cores.generator))
            # First, so that it imports Locust while the server loads its model.
            command = [sys.executable, "-P", "-m", "harness.load"]
            generator = stack.enter_context(started(command, folder.path / "generator.log"))
            server = None
            if isinstance(target, ReferenceTarget):
                serving = reference_server(target, self._options.request, cores, folder.path / "server.log", self._tick)
                endpoint, server = stack.enter_context(serving)
            else:
                endpoint = self._urls[target.label]
            plan = LoadPlan(
                endpoint=endpoint,
                trial_id=secrets.token_hex(4),
                schedule_path=str(schedule_path),
                records_path=str(folder.lines_path("requests")),
                class_names=workload.class_names,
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
                model=endpoint.model,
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
        with untimed_client(plan.endpoint.headers) as http:
            batch_log = BatchLogClient(http, plan.endpoint.base_url.removesuffix("/v1") + "/telemetry", folder)
            generator.send_line(msgspec.json.encode(plan))
            deadline_s = time.monotonic() + plan.timing.longest_s + plan.timeout_s + GRACE_S
            while (line := generator.read_line(POLL_S)) is None and time.monotonic() < deadline_s:
                batch_log.catch_up()
                self._tick()
            batch_log.finish()
        return msgspec.json.decode(line, type=LoadTotals) if line else None, batch_log
