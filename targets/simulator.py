"""The reference server on a virtual clock: its real scheduler and a policy, with a formula in place of the model.

Whoever plays the clients owns the clock. At each moment at which they or the server have something to do, they call
`advance`, then `submit` and `cancel` for whatever is due, and then `start_step`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from targets.batch_log import Batch, Visit
from targets.keys import InputError
from targets.scheduling.decisions import PolicyFault
from targets.scheduling.scheduler import Plan
from targets.scheduling.work import Job, ModelTraits, Output, Shape
from targets.settings import Deployment

__all__ = ["OUTPUT_TOKEN", "Ending", "Job", "ModelTraits", "Shape", "SimulatedServer"]

OUTPUT_TOKEN = 0


class Ending(NamedTuple):
    job: Job
    outcome: str


class SimulatedServer:
    def __init__(self, deployment: Deployment, traits: ModelTraits, step_s: Callable[[Shape, float], float]) -> None:
        """`step_s` returns the duration of a step, given its shape and how long the device was idle before it."""
        self.batches: list[Batch] = []
        self.visits: list[Visit] = []
        self.scheduler = deployment.new_scheduler(traits)
        self._step_s = step_s
        self._jobs: dict[int, tuple[Job, list[float]]] = {}
        self._step: Plan | None = None
        self._step_start_s = 0.0
        self._wake_s = math.inf
        """When the running step ends, or the policy wants to be asked again."""

    @property
    def next_event_s(self) -> float:
        expiry_s = self.scheduler.next_expiry_s()
        return self._wake_s if expiry_s is None else min(self._wake_s, expiry_s)

    def submit(self, job: Job, outputs_s: list[float]) -> Ending | None:
        """The time of each output is appended to `outputs_s`. Return any refusal, which may be of another job."""
        self._jobs[job.key] = job, outputs_s
        failure = self.scheduler.submit(job)
        return self._end(failure.key, failure.cause) if failure else None

    def cancel(self, key: int) -> None:
        self.scheduler.cancel(key)
        self._end(key, "cancelled")

    def advance(self, now_s: float) -> list[Ending]:
        """Return the jobs that end at this time, which is no later than `next_event_s`."""
        endings = self._complete(self._step, now_s) if self._step and now_s >= self._wake_s else []
        for failure in self.scheduler.expire(now_s):
            endings.append(self._end(failure.key, failure.cause))
        return endings

    def start_step(self, now_s: float) -> None:
        """Start one if the device is free, and the policy has a batch for it."""
        if self._step:
            return
        try:
            plan = self.scheduler.plan(now_s)
        except PolicyFault as fault:
            raise InputError(f"in simulation, {fault}") from None
        if isinstance(plan, Plan):
            idle_s = now_s - self.batches[-1].end_s if self.batches else math.inf
            self._step = plan
            self._step_start_s = now_s
            self._wake_s = now_s + self._step_s(plan.shape, idle_s)
        else:
            self._wake_s = plan.until_s if plan else math.inf

    def _complete(self, step: Plan, now_s: float) -> list[Ending]:
        is_decoder = self.scheduler.traits.kind == "decoder"
        outputs = [
            Output(row.job.key, [OUTPUT_TOKEN] * (1 if is_decoder else row.job.max_tokens))
            for row in step.rows
            if row.job and row.yields
        ]
        self.batches.append(self.scheduler.complete(step, outputs, self._step_start_s, now_s))
        self._step = None
        endings = []
        for output in outputs:
            if output.key in self._jobs:  # Otherwise it was cancelled during the step.
                self._jobs[output.key][1].append(now_s)
            if output.finish_reason:
                endings.append(self._end(output.key, "ok"))
        return endings

    def _end(self, key: int, outcome: str) -> Ending:
        job, outputs_s = self._jobs.pop(key)
        last_output_s = outputs_s[-1] if outputs_s else None
        visit = Visit(id=job.request_id, arrived_s=job.arrived_s, last_output_s=last_output_s, outcome=outcome)
        self.visits.append(visit)
        return Ending(job, outcome)
