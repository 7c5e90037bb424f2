"""Batching policies: the time and the queue in, a decision out. No clocks, sockets or tensors."""

from targets.policies.base import Decision, Gang, Policy, QueueState, Request, Step, Wait

__all__ = ["Decision", "Gang", "Policy", "QueueState", "Request", "Step", "Wait"]
