"""Dynamic batching within buckets of prompt length, so that little is padded."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from targets.policies.base import Count, Decision, QueueState, Request, Wait
from targets.policies.dynamic import Dynamic


@dataclass
class Bucketed(Dynamic):
    buckets: tuple[Count, ...] = (64, 256, 1024)
    """The longest prompt of each bucket. Longer ones share a last bucket."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.buckets = tuple(sorted(self.buckets))

    def decide(self, state: QueueState) -> Decision:
        queues: dict[int, list[Request]] = {}
        for request in state.waiting:
            queues.setdefault(bisect_left(self.buckets, request.prompt_tokens), []).append(request)
        # The buckets are in the order of their oldest requests. So a full one goes first only until an older
        # one's wait runs out, and none starves.
        waits = []
        for queue in queues.values():
            decision = super().decide(replace(state, waiting=queue))
            if not isinstance(decision, Wait):
                return decision
            waits.append(decision)
        return waits[0]
