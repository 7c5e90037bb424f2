"""The parts of a latency, each with the name and the meaning that reports give it."""

from msgspec.structs import asdict

from harness.store.summary import Result

CAUSES = {
    "send_lag": ("late sending", "the load generator sent the request late"),
    "transport": ("network, HTTP", "outside the batcher: connecting, sending and parsing"),
    "fill_wait": ("filling batch", "the device sat idle while the batcher waited for more requests"),
    "busy_wait": ("device busy", "queued while the device ran other requests"),
    "compute": ("computing", "running the request's own batches, apart from their padding"),
    "padding": ("padding", "in its own batches, on padding and on the slots of finished requests"),
    "paused": ("paused", "started, then preempted or left out of a step"),
}
REPORTED_CAUSES = {
    "queue": ("server queue", "waiting, as the server reported in each reply"),
    "compute": ("server compute", "being computed, as the server reported in each reply"),
    "other": ("not reported", "outside the times in each reply: the network, and any queue that they leave out"),
}


def main_cause(result: Result) -> tuple[tuple[str, str], float] | None:
    """Return the name and meaning of the largest part of the tail latency, and its fraction of the total."""
    if not (tail := result.tail_ms or result.reported_tail_ms):
        return None
    parts = {part: value for part, value in asdict(tail).items() if value is not None}
    main = max(parts, key=parts.__getitem__)
    return (CAUSES if result.tail_ms else REPORTED_CAUSES)[main], parts[main] / sum(parts.values())
