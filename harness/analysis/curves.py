"""A target's cost curve, from all of its bursts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from harness.analysis.bursts import BurstTimes, mixes_replicas, replicas_in
from harness.analysis.digest import Digest
from harness.stats.pairs import typical_value
from harness.store.manifest import CurveDesign
from harness.store.summary import CostPoint, Curve
from harness.traffic.timing import Burst


class Piece(NamedTuple):
    """The work that one point of the curve times."""

    phase: Literal["prefill", "decode", "call"]
    burst: Burst
    replica: str | None = None
    """If set, the burst is the part of a larger one that this replica served."""

    def __str__(self) -> str:
        if self.phase == "prefill":
            return f"prefill of {self.burst.prompt_tokens:,} tokens"
        return f"{'decode' if self.phase == 'decode' else 'burst'} of {self.burst.requests:,}"

    def times_ms(self, trials: Sequence[Digest]) -> dict[tuple[int, int], float]:
        """The time of each burst that showed it, by its round and its number within that."""
        found = {}
        for trial in trials:
            own = [each for each in _served_by(self.replica, trial.bursts) if each.burst == self.burst]
            for number, times in enumerate(own):
                time_ms = {"prefill": times.first_ms, "decode": times.decode_ms, "call": times.whole_ms}[self.phase]
                if time_ms > 0:
                    found[trial.info.round, number] = time_ms
        return found


def pieces_of(design: CurveDesign) -> Iterator[Piece]:
    """Of the single requests, only the one with the longest prompt times a step or a call.

    The largest burst of streams is also timed whole, which covers how its requests are admitted and prefilled together.
    """
    longest = max(each for each in design.bursts if each.requests == 1)
    for burst in dict.fromkeys(design.bursts):
        if burst.requests == 1 and design.streams:
            yield Piece("prefill", burst)
        if burst.requests > 1 or burst == longest:
            yield Piece("decode" if design.streams else "call", burst)
    if design.streams and max(design.bursts).requests > 1:
        yield Piece("call", max(design.bursts))


def point_of(piece: Piece, trials: Sequence[Digest]) -> CostPoint | None:
    times_ms = list(piece.times_ms(trials).values())
    if not times_ms:
        return None
    return CostPoint(
        name=str(piece),
        phase=piece.phase,
        requests=piece.burst.requests,
        prompt_tokens=piece.burst.prompt_tokens,
        bursts=len(times_ms),
        time_ms=math.exp(typical_value(np.log(times_ms)).value),
    )


def curve_of(trials: Sequence[Digest], streams: bool, points: list[CostPoint], replica: str | None = None) -> Curve:
    """`trials` are all of one target's bursts on one profile. Those that sized the run help to show its limit."""
    answered = _served_by(replica, answered_in(trials))
    max_batch = batch_limit(answered, streams)
    is_mixed = replica is None and mixes_replicas(answered)
    step_ms = None
    if not is_mixed:
        step_ms = _step_ms(answered, points, max_batch) if streams else _call_ms(answered, points)
    return Curve(
        target=trials[0].info.target,
        profile=trials[0].info.profile,
        replica=replica,
        is_mixed=is_mixed,
        streams=streams,
        prefill_ms_per_token=None if is_mixed else _prefill_ms_per_token(points),
        step_ms=step_ms or None,
        max_batch=max_batch,
        largest_burst=max((each.burst.requests for each in answered), default=0),
        failed_requests=sum(_failures(trial, replica) for trial in trials),
        points=points,
    )


def replica_curves(trials: Sequence[Digest], design: CurveDesign) -> Iterator[Curve]:
    """The curve of each replica that the replies named. Its batch sizes are whatever the router gave it."""
    timed = [each for each in trials if each.info.round and each.is_valid]
    prefills = [each for each in pieces_of(design) if each.phase == "prefill"]
    for replica in replicas_in(answered_in(timed)):
        # Of the shapes of one size, the commonest stands for it.
        shapes = Counter(each.burst for each in _served_by(replica, answered_in(timed)))
        by_size = {burst.requests: burst for burst, _ in reversed(shapes.most_common())}
        pieces = [each._replace(replica=replica) for each in prefills]
        pieces += [Piece("decode" if design.streams else "call", each, replica) for each in sorted(by_size.values())]
        points = [point_of(each, timed) for each in pieces]
        yield curve_of(trials, design.streams, list(filter(None, points)), replica)


def answered_in(trials: Sequence[Digest]) -> list[BurstTimes]:
    return [each for trial in trials for each in trial.bursts if each.whole_ms > 0]


def _served_by(replica: str | None, bursts: Iterable[BurstTimes]) -> list[BurstTimes]:
    """None stands for the whole target."""
    return list(bursts) if replica is None else [each.parts[replica] for each in bursts if replica in each.parts]


def _failures(trial: Digest, replica: str | None) -> int:
    has_failed = ~trial.requests.ok
    if replica is not None:
        has_failed &= trial.placement.names.eq(replica) if trial.placement else False
    return int(has_failed.sum())


def batch_limit(bursts: Sequence[BurstTimes], streams: bool) -> int | None:
    """The most that the target runs at once. A fleet has a limit only if each of its replicas showed one."""
    limits = [_own_limit(_served_by(each, bursts), streams) for each in replicas_in(bursts)]
    if len(limits) < 2:
        return _own_limit(bursts, streams)
    return sum(filter(None, limits)) if all(limits) else None


def _own_limit(bursts: Sequence[BurstTimes], streams: bool) -> int | None:
    """The limit that most of the bursts beyond it show. A burst may also be split by the chance of its timing."""
    limits = Counter(each.slots if streams else each.largest_call for each in bursts)
    for limit, count in limits.most_common():
        beyond = sum(each.burst.requests > (limit or 0) * (1 if streams else 2) for each in bursts)
        if limit and 2 * count > beyond:
            return limit
    return None


def _prefill_ms_per_token(points: Sequence[CostPoint]) -> float | None:
    """The slope between two lengths leaves out the network, and what else every request pays."""
    prefills = [each for each in points if each.phase == "prefill"]
    if len(prefills) < 2 or prefills[-1].time_ms <= prefills[0].time_ms:
        return None
    short = prefills[0]
    long = prefills[-1]
    return (long.time_ms - short.time_ms) / (long.prompt_tokens - short.prompt_tokens)


def _step_ms(bursts: Sequence[BurstTimes], points: Sequence[CostPoint], limit: int | None) -> dict[int, float]:
    """A size that has a point takes that point's time, so that a report has one figure for it."""
    at_limit_ms = [each.step_ms for each in bursts if limit and each.slots == limit]
    found = {limit: median(at_limit_ms)} if limit else {}
    for point in points:
        if point.phase == "decode" and _ran_at_once(point, bursts):
            found[point.requests] = point.time_ms
    return dict(sorted(found.items()))


def _call_ms(bursts: Sequence[BurstTimes], points: Sequence[CostPoint]) -> dict[int, float]:
    """The times of the bursts that were usually answered in one call. They hold any wait for the batch to fill."""
    found = {}
    for point in points:
        own = [each for each in bursts if each.burst.requests == point.requests]
        if 2 * sum(len(each.calls) == 1 for each in own) > len(own):
            found[point.requests] = point.time_ms
    return found


def _ran_at_once(point: CostPoint, bursts: Sequence[BurstTimes]) -> bool:
    return median(each.streams for each in bursts if each.burst.requests == point.requests) == point.requests
