"""Validates a policy's decision before the scheduler carries it out."""

import math

from targets.policies.base import Decision, Gang, Policy, QueueState, Step, Wait
from targets.scheduling.work import Failure


class PolicyFault(Exception):
    """A policy raised an exception, or returned a decision that cannot be carried out."""

    failures: list[Failure]
    """The scheduler fails all of its jobs and lists them here, because a faulty policy may never finish them."""

    def __init__(self, policy: Policy, fault: str) -> None:
        super().__init__(f"policy {type(policy).__name__} {fault}")


def checked_decision(policy: Policy, state: QueueState) -> Decision:
    """Call the policy and return its decision. Raises `PolicyFault` if the decision cannot be carried out."""
    try:
        decision = policy.decide(state)
        # Copy to lists, because a policy may return a generator, which validation would exhaust.
        if isinstance(decision, Gang):
            decision = Gang(list(decision.requests), str(decision.trigger))
        elif isinstance(decision, Step):
            decision = Step(list(decision.tokens), str(decision.trigger))
        fault = _fault_in(decision, policy, state)
    except Exception as error:
        raise PolicyFault(policy, f"raised {error!r}") from error
    if fault:
        raise PolicyFault(policy, fault)
    return decision


def _fault_in(decision: object, policy: Policy, state: QueueState) -> str | None:
    """Describe what is wrong with the decision, or return None if it is valid."""
    match decision:
        case Wait(until_s):
            return None if state.now_s < until_s < math.inf else "made no progress: wait for a finite time after now_s"
        case Gang(requests):
            if state.running:
                return "started a gang while requests were running"
            chosen = list(requests)
        case Step(tokens):
            chosen = [request for request, _ in tokens]
            for request, count in tokens:
                min_tokens = 1 if state.can_chunk else request.pending_tokens
                if not (isinstance(count, int) and min_tokens <= count <= request.pending_tokens):
                    return (
                        f"asked for {count} tokens of a request that can take {min_tokens} to {request.pending_tokens}"
                    )
        case _:
            return f"returned {decision!r}, not a Wait, Gang or Step"
    if not chosen:
        return "made no progress: its batch is empty"
    if len(chosen) > policy.max_batch_size:
        return f"chose {len(chosen)} requests, over its max_batch_size of {policy.max_batch_size}"
    if len(set(chosen)) < len(chosen):
        return "chose a request twice"
    if any(request not in state.waiting for request in set(chosen).difference(state.running)):
        return "chose a request that is neither waiting nor running"
    return None
