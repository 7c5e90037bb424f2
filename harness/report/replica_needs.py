"""What an answer says of the replicas that a rate takes, and of the loss of one."""

from collections.abc import Iterator

from harness.report.text import Detail, percent, rate
from harness.store.summary import Capacity, ReplicaLoss, Summary


def where(capacity: Capacity) -> str:
    """What a rate of this capacity is the rate of."""
    if capacity.fleet_size == 1:
        return "on each replica"
    return f"on these {capacity.fleet_size} replicas together" if capacity.fleet_size else "on this whole fleet"


def of_capacity(capacity: Capacity) -> Iterator[str]:
    if capacity.headroom is not None:
        yield from _launch_sentences(capacity, capacity.headroom)
    if capacity.one_lost:
        yield from of_loss(capacity.one_lost)


def _launch_sentences(capacity: Capacity, headroom: float) -> Iterator[str]:
    launch = f"For {rate(capacity.launch_rate_rps)} a second" + (f" from {capacity.tenant}" if capacity.tenant else "")
    is_floor = bool(capacity.at_least_rps)
    if headroom >= 0:
        yield f"{launch}, that leaves {'at least ' if is_floor else ''}{percent(headroom)} headroom."
    if not capacity.replicas:
        if headroom < 0:
            yield f"{launch}, {'more was not tried' if is_floor else 'that is not enough'}."
        yield "There is no count of replicas, as no steady fleet of like ones was seen: see --replica-header."
        return
    if headroom >= 0 and capacity.fleet_size == 1:
        return
    subject = f"{launch}, it" if headroom < 0 else "It"
    count = f"{'at most ' if is_floor else ''}{capacity.replicas} replica{'s' if capacity.replicas > 1 else ''}"
    yield f"{subject} takes {count}, {_basis(capacity)}. With one to spare, that is {capacity.replicas_with_spare}."


def _basis(capacity: Capacity) -> str:
    if capacity.replicas_basis == "measured":
        return "the fleet that was measured"
    if capacity.tenant and capacity.fleet_size == 1:
        return "if each also carries the other tenants' whole rates"
    if capacity.fleet_size == 1:
        return "if load splits evenly"
    return f"if load splits evenly and each does as well as the {capacity.fleet_size} that were measured"


def on_estimated_sizes(summary: Summary) -> list[str]:
    is_estimated = any(each.fleet and each.fleet.source == "timing" for each in summary.results)
    is_used = summary.capacity or summary.one_lost
    return ["The number of replicas is estimated from the timing of the streams."] if is_estimated and is_used else []


def of_loss(loss: ReplicaLoss, subject: str = "it") -> Iterator[str]:
    lost = f"If {subject} lost one of its {loss.fleet_size} replicas"
    held = f"{rate(loss.max_rps)} a second"
    if loss.estimated_rps and rate(loss.estimated_rps) != rate(loss.max_rps):
        held += f", with its limit near {rate(loss.estimated_rps)}"
    asked = f"{rate(loss.rate_rps)} a second"
    if not loss.rate_rps:
        yield f"{lost}, it would hold {held} (an estimate)."
    elif loss.survives:
        proviso = ", if its batches can grow beyond those that were seen" if loss.knows_batch_limit is False else ""
        yield f"{lost}, it would still hold {asked}, and up to {held} (an estimate{proviso})."
    elif loss.survives is False:
        yield f"{lost}, it would not hold {asked}, but only {held} (an estimate)."
    elif loss.estimated_rps:
        yield f"{lost}, {asked} would be too near its limit to count on: it would hold {held} (an estimate)."
    else:
        needed_rps = loss.rate_rps * loss.held_rps / loss.max_rps
        proof = f"To show that it would hold {asked}, pass at {rate(needed_rps)}."
        yield f"{lost}, it would hold at least {held} (an estimate). {proof}"
    yield Detail(_assumptions(loss))


def _assumptions(loss: ReplicaLoss) -> str:
    if loss.basis == "live":
        source = "That is the rate at which each of the others has the load that it was measured under"
        return f"{source}. It takes the busiest to be lost and its load to split evenly, and leaves out cold caches."
    source = "That is an estimate by the queue model"
    left_out = "cold caches" if loss.knows_batch_limit else "cold caches, and any batch limit that was not reached"
    return f"{source}. It takes the fastest to be lost and the routing to stay as it is, and leaves out {left_out}."
