"""What a capacity search under --retries says of the recovery from a spike."""

from collections.abc import Iterator

from harness.report.replica_needs import where
from harness.report.text import rate
from harness.store.summary import Capacity, Summary
from harness.values import span


def unit_of(capacity: Capacity) -> str:
    """What the rates count, such as "requests of chat"."""
    unit = "conversations" if capacity.conversations else "requests"
    return f"{unit} of {capacity.tenant}" if capacity.tenant else unit


def is_below_capacity(capacity: Capacity) -> bool:
    return bool(capacity.recovery and capacity.recovery.fails_at_rps)


def caveat(capacity: Capacity) -> str:
    """What a headline that gives the capacity must add."""
    if not is_below_capacity(capacity):
        return ""
    if not capacity.recovers_at_rps:
        return ". At that rate it does not recover from a spike"
    return f". After a spike, it recovers only at {rate(capacity.recovers_at_rps)} or less"


def sentences(capacity: Capacity, subject: str) -> Iterator[str]:
    if not (recovery := capacity.recovery):
        return
    unit, found_rps = f"{unit_of(capacity)} a second", capacity.recovers_at_rps
    best = next((each for each in recovery.trials if (each.rate_rps, each.outcome) == (found_rps, "recovered")), None)
    if not best:
        yield f"The rate from which {subject} recovers after a spike is not known: {recovery.reason}."
        if recovery.at_least_rps:
            yield f"It did recover at {rate(recovery.at_least_rps)} {unit}."
    else:
        spike = f"After a spike of {rate(best.spike_rps)} a second for {span(best.spike_s)}"
        extent = "only at rates up to" if recovery.fails_at_rps else "from its full capacity of"
        back = f"goodput was back in {span(best.recovery_s or 0)}"
        yield f"{spike}, {subject} recovers {extent} {rate(found_rps)} {unit}: {back}."
        if not best.was_retried:
            yield "No attempt failed, so none was retried: to test clients that hang up, give --give-up-after."
    if worst := next((each for each in recovery.trials if each.rate_rps == recovery.fails_at_rps), None):
        state = f"goodput was not back {span(worst.watched_s)} after the spike"
        if best and worst.watched_s < (best.recovery_s or 0) and worst.outcome == "not_recovered":
            state += ", and its queue was hardly shrinking"  # Only that ends a watch so early.
        yield f"At {rate(worst.rate_rps)} a second, {state}."
    yield from _launch_sentences(capacity)


def _launch_sentences(capacity: Capacity) -> Iterator[str]:
    recovery, launch_rps = capacity.recovery, capacity.launch_rate_rps
    if not (recovery and recovery.fails_at_rps and launch_rps):
        return
    launch = f"The launch rate of {rate(launch_rps)} a second is above the recovery rate"
    if recovery.replicas and recovery.replicas > (capacity.fleet_size or 1):
        yield f"{launch}: to come back from a spike, it takes {recovery.replicas} replicas, if load splits evenly."
    elif launch_rps >= recovery.fails_at_rps:
        subject = "one replica" if capacity.fleet_size == 1 else "this fleet"
        yield f"{launch}, so {subject} would not come back from a spike."


def next_step(capacity: Capacity, summary: Summary) -> str:
    """For a target that does not recover from its capacity."""
    own = (each for each in summary.findings if (each.target, each.profile) == (capacity.target, capacity.profile))
    advice = next((each.advice for each in own if each.code == "retry_storm"), None)
    safe_rps = capacity.recovery.at_least_rps if capacity.recovery else None
    plan = f"for at most {rate(safe_rps)} {unit_of(capacity)} a second {where(capacity)}"
    if advice:
        return f"{advice} Then measure again." + (f" Until then, plan {plan}." if safe_rps else "")
    return f"To come back from spikes, plan {plan}." if safe_rps else "Limit its queue, and measure again."
