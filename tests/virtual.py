"""Drives the real scheduler on a virtual clock."""

from dataclasses import dataclass, field

from targets.policies import Wait
from targets.scheduling.scheduler import Scheduler
from targets.scheduling.work import Job, ModelTraits, Output
from targets.settings import parse_setup


def deployment_of(mode):
    [deployment] = parse_setup(mode).models.values()
    return deployment


def new_scheduler(mode, kind="decoder", traits=None, policy=None):
    deployment = deployment_of(mode)
    common = deployment.common
    traits = traits or ModelTraits(
        kind=kind,
        max_context_tokens=4096,
        vocabulary_size=10,
        device="none",
        kv_blocks=common.kv_blocks or 10_000,
    )
    policy = policy or deployment.new_policy()
    return Scheduler(policy, traits, common.block_size, common.max_queue_size, common.queue_timeout_ms)


def jobs_of(*requests):
    """Each request is (arrival in seconds, prompt tokens, output tokens)."""
    return [Job(key, str(key), at_s, [1] * prompt, output) for key, (at_s, prompt, output) in enumerate(requests)]


@dataclass
class History:
    batches: list = field(default_factory=list)
    ended: list = field(default_factory=list)
    """(key, time, finish reason or cause of failure)"""

    @property
    def end_times_s(self):
        return [at_s for _, at_s, _ in sorted(self.ended)]

    @property
    def outcomes(self):
        return [outcome for _, _, outcome in sorted(self.ended)]


def play(scheduler, jobs, step_s=lambda rows: 0.01, model=None):
    history, future, now_s = History(), sorted(jobs, key=lambda job: job.arrived_s)[::-1], 0.0

    def fake_model(rows):
        decoder = scheduler.traits.kind == "decoder"
        return [Output(row.job.key, [1] * (1 if decoder else row.job.max_tokens)) for row in rows if row.yields]

    for _ in range(2_000_000):
        failures = []
        while future and future[-1].arrived_s <= now_s:
            failures += filter(None, [scheduler.submit(future.pop())])
        history.ended += [(failure.key, now_s, failure.cause) for failure in failures + scheduler.expire(now_s)]
        plan = scheduler.plan(now_s)
        if plan is None or isinstance(plan, Wait):
            times_s = [plan and plan.until_s, future[-1].arrived_s if future else None, scheduler.next_expiry_s()]
            if not any(times_s):
                return history
            now_s = min(filter(None, times_s))
            continue
        outputs = (model or fake_model)(plan.rows)
        start_s, now_s = now_s, now_s + step_s(plan.rows)
        history.batches.append(scheduler.complete(plan, outputs, start_s, now_s))
        history.ended += [(output.key, now_s, output.finish_reason) for output in outputs if output.finish_reason]
    raise AssertionError("the scheduler never finished")
