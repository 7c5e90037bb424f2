"""The scheduler for one model: it keeps the waiting and running queues, and carries out a policy's decisions.

The caller alternates between `plan` and one of `complete`, `fail` or `shed`. It may call `submit`, `cancel` and
`expire` at any time, even while a plan is running on the device. Every job ends exactly once, and its KV blocks are
freed as soon as no running step reads them.

Both queues are sorted by priority, so their last job is the least important, and the newest of those.
"""

from bisect import insort_left, insort_right
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import cast

from targets.batch_log import Batch
from targets.policies.base import BY_PRIORITY, Finished, Gang, Policy, QueueState, Step, Wait
from targets.scheduling.blocks import BlockPool, PrefixCachingPool
from targets.scheduling.decisions import PolicyFault, checked_decision
from targets.scheduling.work import Failure, FinishReason, Job, ModelTraits, Output, Row, Shape


@dataclass(frozen=True, slots=True)
class Plan:
    """A batch that has been scheduled and is about to run."""

    rows: list[Row]
    shape: Shape
    trigger: str
    queue_depth: int
    kv_used_fraction: float | None
    preemptions: int

    @property
    def jobs(self) -> list[Job]:
        return [row.job for row in self.rows if row.job]


class Scheduler:
    def __init__(
        self,
        policy: Policy,
        traits: ModelTraits,
        block_size: int,
        max_queue_size: int,
        queue_timeout_ms: float | None,
        honours_priority: bool = True,
    ) -> None:
        self.policy = policy
        self.traits = traits
        pool_class = PrefixCachingPool if policy.prefix_caching else BlockPool
        self.pool = pool_class(traits.kv_blocks, block_size) if traits.kind == "decoder" else None
        self._max_queue_size = max_queue_size
        self._queue_timeout_ms = queue_timeout_ms
        self._honours_priority = honours_priority
        self._jobs: dict[int, Job] = {}
        self._unstarted: OrderedDict[Job, None] = OrderedDict()
        """The waiting jobs that have never run, in order of arrival."""
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._gang: list[Job] = []
        """The job in each slot of the running gang. A job that has ended leaves its slot idle."""
        self._finished: Finished | None = None
        self._on_device: list[Job] = []
        """The jobs in the running step. The model still reads the block table of a job that is cancelled meanwhile."""

    @property
    def gang_is_running(self) -> bool:
        return bool(self._gang and self._running)

    @property
    def oldest_arrival_s(self) -> float | None:
        return next((job.arrived_s for job in self._jobs.values()), None)

    @property
    def top_priority(self) -> int:
        return min((job.priority for job in self._waiting[:1] + self._running[:1]), default=0)

    def submit(self, job: Job) -> Failure | None:
        """Add the job to the waiting queue. Return the reason for rejecting it, or the job whose place it took."""
        if not self._honours_priority:
            job.priority = 0
        max_length = self.traits.max_context_tokens
        if self.pool:
            max_length = min(max_length, self.pool.blocks * self.pool.block_size)
        if job.prompt_tokens + job.max_tokens > max_length:
            lengths = f"{job.prompt_tokens} prompt and {job.max_tokens} output tokens"
            return Failure(job.key, "too_long", f"{lengths} can never fit: the context and KV cache allow {max_length}")
        refusal = self._refusal_for(job) if len(self._waiting) >= self._max_queue_size else None
        if not refusal or refusal.key != job.key:
            self._jobs[job.key] = job
            self._unstarted[job] = None
            insort_right(self._waiting, job, key=BY_PRIORITY)
        return refusal

    def cancel(self, key: int) -> None:
        if job := self._jobs.get(key):
            self._end(job)

    def next_expiry_s(self) -> float | None:
        oldest = self._oldest_unstarted()
        return self._expiry_s(oldest) if oldest else None

    def expire(self, now_s: float) -> list[Failure]:
        """Fail the jobs that have waited for longer than the queue timeout without starting."""
        failures = []
        while job := self._oldest_unstarted():
            if now_s < self._expiry_s(job):
                break
            self._end(job)
            message = f"waited for longer than queue_timeout_ms={self._queue_timeout_ms:g}"
            failures.append(Failure(job.key, "queue_timeout", message))
        return failures

    def plan(self, now_s: float) -> Plan | Wait | None:
        """Return the next batch, a `Wait` that says when to call again, or None if there is no work.

        Raises `PolicyFault` if the policy fails.
        """
        if self.gang_is_running:
            rows = [Row(None, 0, 0, 1) if job.ended else Row(job, job.cached_tokens, 1, 1) for job in self._gang]
            return self._as_plan(rows, "continue")
        self._gang = []
        if not self._jobs:
            return None
        # The policy gets copies, so that it cannot modify the queues.
        state = QueueState(now_s, tuple(self._waiting), tuple(self._running), self.pool is not None, self._finished)
        self._finished = None
        try:
            decision = checked_decision(self.policy, state)
            if isinstance(decision, Wait):
                return decision
            return self._plan_gang(decision) if isinstance(decision, Gang) else self._plan_step(decision)
        except PolicyFault as fault:
            fault.failures = [Failure(self._end(job), "policy_fault", str(fault)) for job in list(self._jobs.values())]
            raise

    def complete(self, plan: Plan, outputs: Sequence[Output], start_s: float, end_s: float) -> Batch:
        """Apply the model's outputs to the plan's jobs, and return the record for the batch log.

        This also sets `finish_reason` on the output of each job that finishes.
        """
        self._release_after_step()
        recomputed_tokens = 0
        for job, start, tokens, _ in plan.rows:
            if job:
                recomputed_tokens += min(tokens, job.peak_cached_tokens - start)
                job.cached_tokens = start + tokens
                job.peak_cached_tokens = max(job.peak_cached_tokens, job.cached_tokens)
                if self.pool:
                    self.pool.keep(job)
        for output in outputs:
            if job := self._jobs.get(output.key):
                job.tokens += output.tokens
                output.finish_reason = self._finish_reason(job)
                if output.finish_reason:
                    output.reused_tokens = job.reused_tokens
                    self._end(job)
        so_far = self._finished or Finished(0, 0, 0)
        self._finished = Finished(len(plan.rows), so_far.steps + 1, so_far.duration_s + end_s - start_s)
        members = [job.request_id for job in plan.jobs]
        preferred_sizes = self.policy.preferred_batch_sizes
        return Batch(
            start_s=start_s,
            end_s=end_s,
            requests=members,
            trigger=plan.trigger,
            max_size=self.policy.max_batch_size,
            preferred=len(plan.rows) in preferred_sizes if preferred_sizes else None,
            idle_slots=len(plan.rows) - len(members),
            computed_tokens=sum(row.width for row in plan.rows),
            useful_tokens=sum(row.tokens for row in plan.rows),
            prompt_tokens=plan.shape.prompt_tokens,
            context_tokens=plan.shape.context_tokens,
            attention_pairs=plan.shape.attention_pairs,
            generated_tokens=len(outputs) if self.pool else None,
            recomputed_tokens=recomputed_tokens,
            queue_depth=plan.queue_depth,
            kv_used_fraction=plan.kv_used_fraction,
            preemptions=plan.preemptions,
        )

    def fail(self, plan: Plan, message: str) -> list[Failure]:
        """End the jobs of a batch that the model could not run."""
        self._release_after_step()
        return [Failure(self._end(job), "step_failed", message) for job in plan.jobs if not job.ended]

    def shed(self, plan: Plan, message: str) -> list[Failure]:
        """Fail enough jobs of a batch that ran out of memory to make the next batch smaller. The others are retried.

        Prefill takes most of a step's memory, so the jobs in prefill are dropped. In a decode-only step, the newest of
        the least important jobs is dropped.
        """
        self._release_after_step()
        prompts = [row.job for row in plan.rows if row.job and row.is_prefill]
        living = [job for job in plan.jobs if not job.ended]
        victims = prompts or sorted(living, key=lambda job: (job.priority, job.arrived_s))[-1:]
        return [Failure(self._end(job), "out_of_memory", message) for job in victims if not job.ended]

    def _refusal_for(self, job: Job) -> Failure:
        """A full queue drops its last less important job that has not started. Without one, it refuses the new job."""
        less_important = takewhile(lambda other: other.priority > job.priority, reversed(self._waiting))
        displaced = next((other for other in less_important if other in self._unstarted), None)
        message = f"the queue is full at max_queue_size={self._max_queue_size}"
        return Failure(self._end(displaced) if displaced else job.key, "queue_full", message)

    def _release_after_step(self) -> None:
        """Free the KV blocks of the jobs that were cancelled while the step was running."""
        for job in self._on_device:
            if job.ended and self.pool:
                self.pool.release(job)
        self._on_device = []

    def _plan_gang(self, gang: Gang) -> Plan:
        trigger = gang.trigger
        for job in cast(Sequence[Job], gang.requests):
            # A gang is never preempted, so each job reserves KV blocks for its maximum length. The first always fits.
            if not self._admit(job, job.prompt_tokens + job.max_tokens):
                trigger = "kv_full"
                break
            self._gang.append(job)
        rows = [Row(job, 0, job.pending_tokens, job.pending_tokens) for job in self._gang]
        return self._as_plan(rows if self.traits.kind == "one-step" else _padded(rows), trigger)

    def _plan_step(self, step: Step) -> Plan:
        rows: list[Row] = []
        preempted: list[Job] = []
        running = set(self._running)
        admitting = True
        for job, tokens in cast(Sequence[tuple[Job, int]], step.tokens):
            if job in running:
                placed = job not in preempted and self._make_room(job, rows, preempted)
            else:
                # As in vLLM, admission stops once the step has preempted an equal, or found one that does not fit.
                admitting = admitting and all(victim.priority > job.priority for victim in preempted)
                admitting = admitting and self._admit_by_priority(job, rows, preempted)
                placed = admitting
            if placed:
                count = min(tokens, job.pending_tokens)  # The prefix cache may have shortened a new prompt.
                rows.append(Row(job, job.cached_tokens, count, count))
        if not rows:
            raise PolicyFault(self.policy, "made no progress: it chose only new requests, and the KV cache is full")
        return self._as_plan(_padded(rows) if self.traits.kind == "encoder" else rows, step.trigger, len(preempted))

    def _admit_by_priority(self, job: Job, rows: list[Row], preempted: list[Job]) -> bool:
        """Preempt less important jobs until this one fits in the KV cache. Return False if it still does not."""
        while not self._admit_with_prefix(job):
            less_important = takewhile(lambda other: other.priority > job.priority, reversed(self._running))
            victim = next((other for other in less_important if all(row.job is not other for row in rows)), None)
            if not victim:
                return False
            self._preempt(victim)
            preempted.append(victim)
        return True

    def _admit_with_prefix(self, job: Job) -> bool:
        if self.pool:
            self.pool.reuse_prefix(job)
        if not self._admit(job, len(job.tokens)):
            assert self.pool
            self.pool.release(job)
            job.cached_tokens = 0
            return False
        if self.policy.prefix_caching and job.reused_tokens is None:
            job.reused_tokens = job.cached_tokens
        job.peak_cached_tokens = max(job.peak_cached_tokens, job.cached_tokens)
        return True

    def _admit(self, job: Job, tokens: int) -> bool:
        if self.pool and not self.pool.grow(job, tokens):
            return False
        self._waiting.remove(job)
        self._unstarted.pop(job, None)
        insort_right(self._running, job, key=BY_PRIORITY)
        return True

    def _make_room(self, job: Job, rows: list[Row], preempted: list[Job]) -> bool:
        """Preempt the last running jobs until this job fits. Return False if the job itself was preempted."""
        while self.pool and not self.pool.grow(job, len(job.tokens)):
            # The step's first job is protected, so that every step makes progress.
            protected = {row.job for row in rows} or {job}
            victim = next(other for other in reversed(self._running) if other not in protected)
            self._preempt(victim)
            preempted.append(victim)
            if victim is job:
                return False
        return True

    def _preempt(self, job: Job) -> None:
        assert self.pool
        self.pool.release(job)
        job.cached_tokens = 0
        self._running.remove(job)
        insort_left(self._waiting, job, key=BY_PRIORITY)

    def _as_plan(self, rows: list[Row], trigger: str, preemptions: int = 0) -> Plan:
        plan = Plan(
            rows,
            Shape.of(rows),
            trigger,
            len(self._waiting),
            self.pool.used_fraction if self.pool else None,
            preemptions,
        )
        self._on_device = plan.jobs
        return plan

    def _finish_reason(self, job: Job) -> FinishReason | None:
        if not job.ignore_eos and job.tokens[-1] in self.traits.eos_tokens:
            return "stop"
        return "length" if len(job.tokens) >= job.prompt_tokens + job.max_tokens else None

    def _oldest_unstarted(self) -> Job | None:
        """Return the job that will time out first. A preempted job has already started, so it cannot time out."""
        if not self._queue_timeout_ms:
            return None
        return next(iter(self._unstarted), None)

    def _expiry_s(self, job: Job) -> float:
        assert self._queue_timeout_ms is not None
        return job.arrived_s + self._queue_timeout_ms / 1000

    def _end(self, job: Job) -> int:
        job.ended = True
        del self._jobs[job.key]
        self._unstarted.pop(job, None)
        queue = self._running if job in self._running else self._waiting
        queue.remove(job)
        if self.pool and job not in self._on_device:
            self.pool.release(job)
        return job.key


def _padded(rows: list[Row]) -> list[Row]:
    width = max(row.width for row in rows)
    return [row._replace(width=width) for row in rows]
