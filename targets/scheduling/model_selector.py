"""Chooses which model runs the next step when several models share one device."""

from collections import deque
from collections.abc import Mapping

from targets.policies.base import Wait
from targets.scheduling.scheduler import Plan, Scheduler


class ModelSelector:
    """Selects among the schedulers of one engine, which has one scheduler per model.

    With a shared queue, the model with the most important request runs, or among equals the one with the oldest, and
    all other models wait behind it. With a queue per model, the models that have a batch ready run in round-robin
    order, one step each.
    """

    def __init__(self, schedulers: Mapping[str, Scheduler], shared: bool) -> None:
        self._schedulers = schedulers
        self._shared = shared
        self._round_robin = deque(schedulers)

    def plan(self, now_s: float) -> tuple[str, Plan] | Wait | None:
        waits = []
        models = self._head_of_line() if self._shared else list(self._round_robin)
        for model in models:
            plan = self._schedulers[model].plan(now_s)
            if isinstance(plan, Plan):
                self._round_robin.remove(model)
                self._round_robin.append(model)
                return model, plan
            if plan:
                waits.append(plan)
        return min(waits, key=lambda wait: wait.until_s, default=None)

    def _head_of_line(self) -> list[str]:
        # A gang keeps the device until it ends, as it would with a single model.
        candidates = []
        for model, scheduler in self._schedulers.items():
            arrived_s = scheduler.oldest_arrival_s
            if arrived_s is not None:
                candidates.append((not scheduler.gang_is_running, scheduler.top_priority, arrived_s, model))
        return [min(candidates)[-1]] if candidates else []
