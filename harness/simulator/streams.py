"""Plays continuous batching on the queue model, which is far quicker than the scheduler when replies are long."""

import numpy as np

from harness.analysis.queue_model import QueueModel, Traffic
from harness.simulator.arrivals import has_priorities, shares_prefixes
from harness.simulator.trial import BEYOND, Played, first_attempts
from harness.store.manifest import CostModel
from harness.traffic.workload import Workload
from targets.settings import CommonKeys, Deployment

FIELDS = {
    "step": "step_s",
    "sequence": "stream_s",
    "prefill": "prefill_s",
    "prompt_token": "prompt_token_s",
    "context_token": "context_token_s",
}
"""The queue model's field for each term of a cost model that it has."""


def can_model(deployment: Deployment, workload: Workload) -> bool:
    """The queue model has patient single requests that are served in order, with no prefix cache and no refusals."""
    common = deployment.common
    reuses_prefixes = deployment.new_policy().prefix_caching and shares_prefixes(workload)
    reorders = common.scheduling_policy == "priority" and has_priorities(workload)
    refuses = common.queue_timeout_ms or common.max_queue_size < CommonKeys().max_queue_size
    return not (workload.has_sessions or workload.patience or reuses_prefixes or reorders or refuses)


class Modelled(Played):
    """An open loop. No request is refused, however long it waits."""

    def __init__(self, deployment: Deployment, cost: CostModel, workload: Workload, schedule: np.ndarray) -> None:
        traffic = _traffic(cost, schedule)
        schedule = schedule.copy()
        schedule["output_tokens"] = traffic.output_tokens
        super().__init__(deployment, cost, workload, schedule)
        steps = _model(deployment, cost, traffic).steps(traffic)
        ends_s = steps.ends_s(np.arange(int(steps.length.sum())))
        self.attempts = first_attempts(schedule)
        for attempt, first in zip(self.attempts, steps.first_step, strict=True):
            outputs_s = ends_s[first : first + attempt.output_tokens]
            attempt.outputs_s = outputs_s  # type: ignore[assignment]  # A list of these would be slow to make.
            attempt.ended_s = outputs_s[-1]
            attempt.error = None
        runs_s = steps.step_s * steps.length
        self._all_s = float(runs_s.sum())
        self._beyond_s = float(runs_s[steps.streams > BEYOND * cost.fitted_up_to["sequences"]].sum())


def modelled_peak(deployment: Deployment, cost: CostModel, schedule: np.ndarray) -> tuple[float, bool]:
    """Return the peak throughput, and whether it is extrapolated."""
    traffic = _traffic(cost, schedule)
    model = _model(deployment, cost, traffic)
    return float(model.peak_rps(traffic)), bool(model.slots > BEYOND * cost.fitted_up_to["sequences"])


def _traffic(cost: CostModel, schedule: np.ndarray) -> Traffic:
    return Traffic(
        due_s=schedule["due_s"],
        think_s=np.full(len(schedule), np.nan),
        prompt_tokens=schedule["prompt_tokens"].clip(1).astype(float),
        output_tokens=np.ceil(cost.generated_fraction * schedule["output_tokens"].clip(1)),
        origin=np.arange(len(schedule)),
    )


def _model(deployment: Deployment, cost: CostModel, traffic: Traffic) -> QueueModel:
    """The KV cache counts as a limit on the streams."""
    keys = deployment.policy_arguments
    common = deployment.common
    slots = keys["max_num_seqs"]
    kv_tokens = common.kv_blocks * common.block_size if common.kv_blocks else cost.kv_tokens
    if kv_tokens and len(traffic.origin):
        slots = min(slots, max(1, kv_tokens // traffic.held_tokens))
    costs_s = {field: cost.cost_ms[term] / 1000 for term, field in FIELDS.items()}
    token_budget = keys["max_num_batched_tokens"] if keys["chunked_prefill"] else None
    return QueueModel(slots=slots, token_budget=token_budget, **costs_s)
