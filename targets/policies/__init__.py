"""Batching policies: the time and the queue in, a decision out. No clocks, sockets or tensors."""

from targets.policies.base import Decision, Finished, Gang, Policy, QueueState, Request, Step, Wait

__all__ = ["Decision", "Finished", "Gang", "Policy", "QueueState", "Request", "Step", "Wait"]
