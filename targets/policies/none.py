"""No batching: requests run one at a time, in order of arrival."""

from targets.policies.base import Decision, Gang, Policy, QueueState


class Unbatched(Policy):
    max_batch_size = 1

    def decide(self, state: QueueState) -> Decision:
        return Gang(state.waiting[:1], "full")
