"""Batching policies. A policy gets the time and the queue, and returns a decision. It uses no clock, socket or
tensor."""

from targets.policies.base import Decision, Finished, Gang, Policy, QueueState, Request, Step, Wait

__all__ = ["Decision", "Finished", "Gang", "Policy", "QueueState", "Request", "Step", "Wait"]
