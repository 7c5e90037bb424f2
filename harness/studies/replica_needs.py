"""What follows from a rate that a fleet held: how many replicas another rate takes, and what losing one leaves."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.analysis.bursts import mixes_replicas
from harness.analysis.curves import answered_in
from harness.analysis.digest import Digest, finished, trials_of
from harness.analysis.fleet.placement import told_by
from harness.analysis.steady import is_modelled
from harness.analysis.verdicts.rules import Clause, clauses_of
from harness.store.manifest import Question
from harness.store.result import Result
from harness.store.summary import Capacity, ReplicaLoss, Summary
from harness.studies.rate_guides import BELOW_MODELLED_LIMIT, rounded_rps
from harness.studies.rate_limit import modelled_line, slots_of_a_replica

KEPT_BY_HEADROOM = ("error_rate", "throughput", "output_tokens_per_s")
"""A clause on one of these goes on holding for as long as the target keeps up."""


class Held(NamedTuple):
    """One target on one profile, at a rate that it was shown to hold."""

    result: Result
    holds: Sequence[Digest]
    """Those at that rate."""
    trials: Sequence[Digest]
    """All of them, with the bursts."""
    clauses: Sequence[Clause]

    @property
    def replicas(self) -> int | None:
        """It is None if there are signs of a router, and no one number of like replicas is known to have served."""
        if any(each.absences or each.pool for each in self.result.replicas):
            return None
        placed = max((each.placement.count for each in self.holds if each.placement), default=0)
        if seen := placed or len(self.result.replicas):
            return seen
        is_one_named = all(told_by("header", each).count == 1 for each in self.holds)
        is_one_log = self.result.batches and self.result.tail_ms
        is_one_by_timing = self.result.timing and self.result.timing.mean_size
        if is_one_named or is_one_log or is_one_by_timing:
            return 1
        has_router = any(each.info.router for each in self.holds) or mixes_replicas(answered_in(self.trials))
        return None if has_router else 1


def add_replica_needs(capacity: Capacity, held: Held) -> None:
    size = held.replicas
    capacity.fleet_size = size
    max_rps = capacity.max_rps
    launch_rps = capacity.launch_rate_rps
    if not (size and max_rps):
        return
    capacity.one_lost = loss_of_one(held, max_rps, launch_rps, None if capacity.at_least_rps else capacity)
    if launch_rps:
        capacity.replicas = replicas_for(launch_rps, max_rps, capacity)
        capacity.replicas_basis = "measured" if capacity.replicas == size else "even_split"
        capacity.replicas_with_spare = capacity.replicas + 1


def replicas_for(wanted_rps: float, held_rps: float, capacity: Capacity) -> int:
    """How many replicas it takes for one rate, if the capacity's fleet holds another."""
    size = capacity.fleet_size
    assert size
    if wanted_rps > held_rps:
        return math.ceil(size * wanted_rps / held_rps)
    # Fewer replicas even out less of the arrivals' chance, and would each carry more of any other tenants.
    if not (capacity.one_lost and capacity.max_rps) or capacity.tenant:
        return size
    kept_rps = held_rps * capacity.one_lost.max_rps / capacity.max_rps
    return min(size, math.ceil((size - 1) * wanted_rps / kept_rps))


def losses_in(summary: Summary, question: Question, digests: Sequence[Digest]) -> Iterator[ReplicaLoss]:
    """For each fleet that passed its SLO at a steady rate."""
    for result in summary.results:
        key = result.target, result.profile
        verdicts = {each.verdict for each in summary.checks if (each.target, each.profile) == key}
        trials = finished(trials_of(digests, *key))
        holds = [each for each in trials if each.info.role == "measured" and each.is_valid]
        rate_rps = holds[0].info.rate_rps if holds else None
        if verdicts == {"pass"} and rate_rps:
            held = Held(result, holds, trials, clauses_of(question, result.profile))
            if loss := loss_of_one(held, rate_rps, rate_rps):
                yield loss


def loss_of_one(
    held: Held, held_rps: float, asked_rps: float | None, limit: Capacity | None = None
) -> ReplicaLoss | None:
    """`limit` is given if `held_rps` is the most that a search could confirm."""
    size = held.replicas
    if not size or size == 1:
        return None
    loss = _by_the_model(held, size, held_rps) or _by_the_load(held, size, held_rps)
    if not loss:
        return None
    if limit:  # No survivor is counted on for more than the search found for it.
        kept = (size - 1) / size if loss.basis == "model" else loss.max_rps / held_rps
        loss.max_rps = min(loss.max_rps, rounded_rps(kept * held_rps))
        loss.estimated_rps = min(loss.estimated_rps or math.inf, kept * (limit.estimated_rps or held_rps))
    loss.rate_rps = asked_rps
    if asked_rps and asked_rps <= loss.max_rps:
        loss.survives = True
    elif asked_rps and asked_rps > (loss.estimated_rps or math.inf):
        loss.survives = False
    return loss


def _by_the_model(held: Held, size: int, held_rps: float) -> ReplicaLoss | None:
    hold = next((each for each in reversed(held.holds) if each.is_valid and each.queue_fit), None)
    fit = hold.queue_fit if hold else None
    if not (hold and fit) or len(fit.model.replicas) != size:
        return None
    timed = [each for each in held.clauses if each.metric.name not in KEPT_BY_HEADROOM]
    if not all(is_modelled(each.metric, [hold]) for each in timed):
        return None
    slots = slots_of_a_replica(held.trials, size)
    whole = fit.model.limited_to(slots)
    fastest = max(range(size), key=fit.speed_of)
    if not (line := modelled_line(timed, hold, whole.without(fastest))):
        return None
    max_rps = min(BELOW_MODELLED_LIMIT * line.limit_rps, line.limit_rps - line.error_rps)
    if max_rps <= 0:  # The limit lies too far below the hold's load for the model to place it.
        return None
    return ReplicaLoss(
        target=hold.info.target,
        profile=hold.info.profile,
        fleet_size=size,
        held_rps=held_rps,
        basis="model",
        max_rps=rounded_rps(max_rps),
        estimated_rps=line.limit_rps,
        knows_batch_limit=math.isfinite(whole.slots),
    )


def _by_the_load(held: Held, size: int, held_rps: float) -> ReplicaLoss | None:
    """The busiest replica is the one lost. Tenants that keep their own rates would add to the survivors' load."""
    info = held.holds[0].info
    if info.raised_tenant:
        return None
    placed = [each.placement.names.value_counts(normalize=True).max() for each in held.holds if each.placement]
    shares = placed or [max((each.share or 0 for each in held.result.replicas), default=0)]
    lost_share = max(1 / size, sum(shares) / len(shares))
    max_rps = rounded_rps(held_rps * (1 - lost_share))
    return ReplicaLoss(
        target=info.target, profile=info.profile, fleet_size=size, held_rps=held_rps, basis="live", max_rps=max_rps
    )
