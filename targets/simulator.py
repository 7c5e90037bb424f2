"""Runs the real scheduler and a policy on a virtual clock, and returns the batch log for a list of arrivals."""

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from targets.batch_log import Batch, Visit
from targets.keys import InputError
from targets.scheduling.decisions import PolicyFault
from targets.scheduling.scheduler import Plan, Scheduler
from targets.scheduling.work import Job, ModelTraits, Output, Shape
from targets.settings import Deployment

__all__ = ["Arrival", "Log", "ModelTraits", "Shape", "Turn", "simulate"]

MAX_BACKLOG = 500
"""How many requests may be in flight in an open loop, on top of four full batches, before it counts as overloaded.

An overloaded simulation stops early, once its oldest request has waited for longer than `patience_s`.
"""


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    think_s: Sequence[float] = ()
    """The pause before each later turn of its conversation. A turn adds the answer and a new prompt to all before."""


class Turn(NamedTuple):
    """One request. A single one is the first turn of its conversation."""

    row: int
    """The index of the arrival that began the conversation."""
    number: int
    prompt_tokens: int

    @property
    def id(self) -> str:
        return str(self.row) if self.number == 1 else f"{self.row}_{self.number}"


@dataclass
class Log:
    """The result of a simulation. The last three lists have an entry for each request."""

    batches: list[Batch] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)
    outputs_s: list[list[float]] = field(default_factory=list)


def simulate(
    deployment: Deployment,
    traits: ModelTraits,
    arrivals: Iterable[Arrival],
    step_s: Callable[[Shape, float], float],
    users: int | None = None,
    turn_s: float = 0,
    patience_s: float = 0,
) -> Log:
    """Simulate serving `arrivals` with the deployment's policy.

    `step_s` returns the duration of a step, given its shape and how long the device was idle before it.

    Setting `users` makes the loop closed: that many conversations begin first, and each later one begins `turn_s` after
    one ends. A closed loop stops when the arrivals run out. An open loop stops when every request has ended, or when it
    is overloaded (see `MAX_BACKLOG`).
    """
    common, log, upcoming = deployment.common, Log(), iter(arrivals)
    scheduler = Scheduler(
        deployment.new_policy(), traits, common.block_size, common.max_queue_size, common.queue_timeout_ms
    )
    due: list[tuple[float, int, Job]] = []
    begun: list[Arrival] = []
    out_of_arrivals = False

    def schedule(turn: Turn, at_s: float) -> None:
        key, tokens = len(log.turns), [turn.row] * turn.prompt_tokens
        output_tokens = 0 if traits.kind == "encoder" else begun[turn.row].output_tokens
        heapq.heappush(due, (at_s, key, Job(key, turn.id, at_s, tokens, output_tokens, True)))
        log.turns.append(turn)
        log.arrivals_s.append(at_s)
        log.outputs_s.append([])

    def schedule_next_arrival(at_s: float | None = None) -> None:
        nonlocal out_of_arrivals
        if not (arrival := next(upcoming, None)):
            out_of_arrivals = True
            return
        begun.append(arrival)
        schedule(Turn(len(begun) - 1, 1, arrival.prompt_tokens), arrival.at_s if at_s is None else at_s)

    def end_request(key: int, at_s: float, outcome: str) -> None:
        turn, last_output_s = log.turns[key], at_s if outcome == "ok" else None
        log.visits.append(
            Visit(id=turn.id, arrived_s=log.arrivals_s[key], last_output_s=last_output_s, outcome=outcome)
        )
        first = begun[turn.row]
        if outcome == "ok" and turn.number <= len(first.think_s):
            prompt_tokens = turn.prompt_tokens + first.output_tokens + first.prompt_tokens
            schedule(Turn(turn.row, turn.number + 1, prompt_tokens), at_s + turn_s + first.think_s[turn.number - 1])
        elif users:
            schedule_next_arrival(at_s + turn_s)

    for _ in range(users or 1):
        schedule_next_arrival()
    now_s, max_in_flight = -math.inf, (users or MAX_BACKLOG) + 4 * scheduler.policy.max_batch_size
    while not (users and out_of_arrivals):
        if (
            len(log.arrivals_s) - len(log.visits) > max_in_flight
            and now_s - (scheduler.oldest_arrival_s or now_s) > patience_s
        ):
            break
        while due and due[0][0] <= now_s:
            at_s, _, job = heapq.heappop(due)
            for failure in [*scheduler.expire(at_s), *filter(None, [scheduler.submit(job)])]:
                end_request(failure.key, at_s, failure.cause)
            if not users and log.turns[job.key].number == 1:
                schedule_next_arrival()
        for failure in scheduler.expire(now_s):
            end_request(failure.key, now_s, failure.cause)
        try:
            plan = scheduler.plan(now_s)
        except PolicyFault as fault:
            raise InputError(f"in simulation, {fault}") from None
        if isinstance(plan, Plan):
            outputs = _outputs(plan, traits)
            idle_s = now_s - log.batches[-1].end_s if log.batches else math.inf
            start_s, now_s = now_s, now_s + step_s(plan.shape, idle_s)
            log.batches.append(scheduler.complete(plan, outputs, start_s, now_s))
            for output in outputs:
                log.outputs_s[output.key].append(now_s)
                if output.finish_reason:
                    end_request(output.key, now_s, "ok")
            continue
        wake_times_s = [plan.until_s if plan else None, due[0][0] if due else None, scheduler.next_expiry_s()]
        if (now_s := min((at_s for at_s in wake_times_s if at_s is not None), default=math.inf)) == math.inf:
            break
    return log


def _outputs(plan: Plan, traits: ModelTraits) -> list[Output]:
    is_decoder = traits.kind == "decoder"
    return [
        Output(row.job.key, [0] * (1 if is_decoder else row.job.max_tokens))
        for row in plan.rows
        if row.job and row.yields
    ]
