"""Rebuilds a batch log from the times of replies, for a server that offers none. docs/telemetry.md has the method."""

from collections.abc import Sequence

from harness.analysis.digest import Digest
from harness.analysis.timing import streams, whole_replies
from harness.analysis.timing.rebuild import Rebuilt, rebuild
from harness.analysis.timing.steps import NotInSteps

__all__ = ["NotInSteps", "Rebuilt", "rebuild_logs"]


def rebuild_logs(rounds: Sequence[Digest]) -> list[Rebuilt]:
    """Rebuild each round's log, or raise `NotInSteps` with the reason why the timing does not show batches."""
    if not all(len(trial.succeeded) for trial in rounds):
        raise NotInSteps("too few requests succeeded")
    if any((trial.records.choices > 1).any() for trial in rounds):
        raise NotInSteps("its replies have several choices, whose token times are not stored apart")
    if streams.are_streamed(rounds):
        found = streams.find_steps(rounds)
    else:
        try:
            found = whole_replies.find_steps(rounds)
        except NotInSteps:
            if streams.look_buffered(rounds):
                raise NotInSteps("its streams arrive in one piece, as from a proxy that buffers them") from None
            raise
    return [rebuild(trial, steps) for trial, steps in zip(rounds, found, strict=True)]
