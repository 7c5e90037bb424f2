"""An example of a custom policy: it serves the shortest outputs first, with a deadline so that long ones cannot starve.

bench compare dynamic examples/shortest_first.py:ShortestFirst:patience_ms=300
"""

from targets.policies import Decision, Gang, Policy, QueueState


class ShortestFirst(Policy):
    def __init__(self, max_batch_size: int = 16, patience_ms: float = 500) -> None:
        self.max_batch_size = max_batch_size
        self.patience_s = patience_ms / 1000

    def decide(self, state: QueueState) -> Decision:
        oldest = state.waiting[0]
        overdue = state.now_s - oldest.arrived_s >= self.patience_s
        leader = oldest if overdue else min(state.waiting, key=lambda request: request.max_tokens)
        # A gang runs until its longest output ends, so batch only requests within a factor of 4 of the leader's length.
        similar = [request for request in state.waiting if 0.25 <= request.max_tokens / max(1, leader.max_tokens) <= 4]
        return Gang((similar or [leader])[: self.max_batch_size], "overdue" if overdue else "shortest")
