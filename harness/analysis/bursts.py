"""Reads the times of single bursts from their records.

    stream 1   |--prefill--|x--x--x------x--x--x--x--x
    stream 2   |--------------------------x--x--x--x--x--x--x
                                          |<- steps ->|

A step is timed only while the most streams are running at once, so that no prefill and no smaller batch is in it.
Behind a router, the part of a burst that each replica served is read as a burst of its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.fleet.placement import Placement
from harness.stats.intervals import Sample
from harness.store.trial import Trial
from harness.traffic.timing import Burst

MIN_STREAM_OUTPUTS = 5
CALL_GAP = 0.3
"""Replies belong to different calls if they end further apart than this fraction of the first reply's time."""
MOST_STREAMS_IN_STEP = 16
"""A server takes a while to write one step's tokens to more streams than this."""
MOST_TOKENS_PER_GAP = 1.2
"""Chunks of several tokens hide a server's steps."""
APART_MS, APART_STEPS = 4, 0.25
"""Streams are out of step if their tokens usually come further apart than both of these."""
TOKENS_MEANWHILE = 3
FEW_REQUESTS = 16


class BurstTimes(NamedTuple):
    """A time that the burst did not show is NaN, as all are if one of its requests failed."""

    burst: Burst
    first_ms: float = math.nan
    """The time to the first token."""
    whole_ms: float = math.nan
    """The time to the last reply."""
    output_tokens: float = math.nan
    """The mean length of its replies."""
    step_ms: float = math.nan
    """The time from one token to the next, while `streams` were running."""
    streams: int = 0
    slots: int | None = None
    """The most streams that ran at once, if others clearly had to wait for one of them to end."""
    calls: tuple[int, ...] = ()
    """The size of each group of replies that ended together."""
    prefilled_ms: float = math.nan
    """The time until every request had its first token."""
    is_out_of_step: bool | None = None
    """Whether its streams got their tokens at different moments, as those of one batch never do."""
    parts: Mapping[str, "BurstTimes"] = {}
    """What each replica served of it, if that is known."""

    @property
    def decode_ms(self) -> float:
        """The time to give every request one more token. It takes several steps if some have to wait."""
        return self.step_ms * self.burst.requests / max(1, self.streams)

    @property
    def largest_call(self) -> int | None:
        """The size of the largest call, if it shows a limit by being repeated."""
        sizes = Counter(self.calls)
        return max(sizes) if sizes and sizes[max(sizes)] > 1 else None


def burst_times(trial: Trial, placement: Placement | None = None) -> list[BurstTimes]:
    requests = trial.requests
    numbers = np.searchsorted([each.start_s for each in trial.info.slices], requests.due_s, "right") - 1
    is_ok = requests.ok.to_numpy(bool)
    columns = requests[["sent_s", "first_output_s", "last_output_s", "tpot_ms"]]
    sent_s, first_s, last_s, tpot_ms = columns.to_numpy(float).T
    tokens = requests.tokens.to_numpy(float, na_value=np.nan)
    gaps_ms = dict(trial.gaps_of(requests.index))
    names = _names(trial, placement)

    def read(burst: Burst, rows: np.ndarray) -> BurstTimes:
        start_s = sent_s[rows].min()
        ends_ms = np.sort(last_s[rows] - start_s) * 1000
        first_ms = float(first_s[rows].min() - start_s) * 1000
        times = BurstTimes(burst, first_ms, float(ends_ms[-1]), float(tokens[rows].mean()), calls=_calls(ends_ms))
        times = times._replace(prefilled_ms=float(first_s[rows].max() - start_s) * 1000)
        streams = [
            _Stream(first_s[row] * 1000 + np.append(0, gaps_ms[row].cumsum()), tpot_ms[row])
            for row in rows.tolist()
            if len(gaps_ms[row]) + 1 >= MIN_STREAM_OUTPUTS and tpot_ms[row] > 0
        ]
        return _with_steps(times, streams) if 2 * len(streams) > len(rows) else times

    found = []
    for number, window in enumerate(trial.info.slices):
        assert window.burst
        rows = np.flatnonzero(numbers == number)
        if len(rows) < window.burst.requests or not is_ok[rows].all():
            found.append(BurstTimes(window.burst))
            continue
        times = read(window.burst, rows)
        if names is not None and pd.notna(names[rows]).all():
            served = {name: rows[names[rows] == name] for name in sorted(set(names[rows]))}
            parts = {name: read(_part(window.burst, len(own)), own) for name, own in served.items()}
            times = _from_parts(times, parts)
        found.append(times)
    return found


def _names(trial: Trial, placement: Placement | None) -> np.ndarray | None:
    """Timing cannot tell that a replica of one burst is that of the next, so a placement from it is not used.

    The first bursts are too small for a placement, so their records are taken at their word.
    """
    if placement and placement.source != "timing":
        return placement.names.to_numpy(object)
    told = trial.records.reindex(columns=["replica", "address"])
    names = told.replica if told.replica.notna().any() else told.address
    return names.to_numpy(object) if len(names) <= FEW_REQUESTS else None


def replicas_in(bursts: Sequence[BurstTimes]) -> list[str]:
    """A name that comes only once may be that of the request."""
    requests: Counter[str] = Counter()
    for times in bursts:
        requests.update({name: part.burst.requests for name, part in times.parts.items()})
    return sorted(name for name, count in requests.items() if count > 1)


def mixes_replicas(bursts: Sequence[BurstTimes]) -> bool:
    """Where no reply names its replica, streams that are out of step show that no one batch held them."""
    judged = Counter(each.burst for each in bursts if each.is_out_of_step is not None)
    apart = Counter(each.burst for each in bursts if each.is_out_of_step)
    is_usual = any(2 * count > judged[burst] for burst, count in apart.items())
    return len(replicas_in(bursts)) > 1 or (is_usual and apart.total() > 1)


def on_the_slowest(bursts: Sequence[BurstTimes]) -> list[BurstTimes]:
    """Every replica's part of each burst, with the times that the slowest replica would have needed for it."""
    if len(replicas_in(bursts)) < 2:
        return list(bursts)
    ratios = defaultdict(list)
    for times in bursts:
        steps_ms = {name: part.step_ms for name, part in times.parts.items() if part.step_ms > 0}
        if len(steps_ms) < 2:
            continue
        for name in steps_ms:
            ratios[name].append(steps_ms[name] / median(steps_ms.values()))
    slowness = {name: median(own) for name, own in ratios.items()}
    slowest = max(slowness.values(), default=1)
    found = [each for each in bursts if not each.parts]
    for times in bursts:
        found += [_slowed(part, slowest / slowness.get(name, 1)) for name, part in times.parts.items()]
    return found


def _slowed(times: BurstTimes, factor: float) -> BurstTimes:
    return times._replace(
        first_ms=factor * times.first_ms, whole_ms=factor * times.whole_ms, step_ms=factor * times.step_ms
    )


def _part(burst: Burst, requests: int) -> Burst:
    return Burst(requests, burst.prompt_tokens, burst.output_tokens)


def _from_parts(whole: BurstTimes, parts: Mapping[str, BurstTimes]) -> BurstTimes:
    """Replicas need not all be at their fullest at one moment, so the steps of the whole are those of its parts."""
    whole = whole._replace(parts=parts)
    if len(parts) == 1:
        return whole
    stepped = [each for each in parts.values() if each.step_ms > 0]
    if len(stepped) == len(parts):
        streams = [each.streams for each in stepped]
        whole = whole._replace(step_ms=fmean([each.step_ms for each in stepped], streams), streams=sum(streams))
    return whole._replace(slots=None, calls=())


class _Stream(NamedTuple):
    outputs_ms: Sample
    tpot_ms: float

    @property
    def tokens_per_gap(self) -> float:
        return float(self.outputs_ms[-1] - self.outputs_ms[0]) / (len(self.outputs_ms) - 1) / self.tpot_ms


def _with_steps(times: BurstTimes, streams: list[_Stream]) -> BurstTimes:
    # A stream's first and last gap are left out here, since the tokens of one step are not read at quite one time.
    begins_ms = np.sort([each.outputs_ms[1] for each in streams])
    ends_ms = np.sort([each.outputs_ms[-2] for each in streams])
    running = np.arange(1, len(streams) + 1) - np.searchsorted(ends_ms, begins_ms, "left")
    fullest = int(running.argmax())
    firsts_ms = np.sort([each.outputs_ms[0] for each in streams])
    lasts_ms = np.sort([each.outputs_ms[-1] for each in streams])
    from_ms = firsts_ms[fullest]
    until_ms = lasts_ms[fullest + 1 - running[fullest]]
    span_ms = tokens = 0.0
    for stream in streams:
        inside_ms = stream.outputs_ms[(stream.outputs_ms >= from_ms) & (stream.outputs_ms <= until_ms)]
        if len(inside_ms) > 1:
            span_ms += inside_ms[-1] - inside_ms[0]
            tokens += (len(inside_ms) - 1) * stream.tokens_per_gap
    if not span_ms:
        return times
    most = int(running[fullest])
    # A server that is only slow to admit streams never pauses in doing so.
    life_ms = float(np.median([each.outputs_ms[-1] - each.outputs_ms[0] for each in streams]))
    has_paused = most < len(streams) and firsts_ms[most] - firsts_ms[most - 1] > life_ms / 4
    slots = most if has_paused and len(streams) == times.burst.requests else None
    times = times._replace(step_ms=float(span_ms / tokens), streams=most, slots=slots)
    if 1 < most == len(streams) <= MOST_STREAMS_IN_STEP:
        return times._replace(is_out_of_step=_is_out_of_step(streams, from_ms, until_ms, times.step_ms))
    return times


def _is_out_of_step(streams: list[_Stream], from_ms: float, until_ms: float, step_ms: float) -> bool | None:
    """One server writes to its streams in quick succession, so their distances from any one of them leave no gap."""
    marks_ms = streams[0].outputs_ms
    marks_ms = marks_ms[(marks_ms >= from_ms) & (marks_ms <= until_ms)]
    if len(marks_ms) < MIN_STREAM_OUTPUTS or any(each.tokens_per_gap > MOST_TOKENS_PER_GAP for each in streams):
        return None
    distances_ms = [np.median(np.abs(each.outputs_ms[:, None] - marks_ms).min(axis=0)) for each in streams]
    apart_ms = max(APART_MS, APART_STEPS * step_ms)
    return bool(np.diff(np.sort(distances_ms)).max() > apart_ms) or _last_prefill_spared_some(streams, apart_ms)


def _last_prefill_spared_some(streams: list[_Stream], apart_ms: float) -> bool:
    """Equal replicas may step together by chance. But a prefill holds up only the streams of its own."""
    first_ms = max(each.outputs_ms[0] for each in streams)
    earlier_ms = [each.outputs_ms[each.outputs_ms < first_ms - apart_ms] for each in streams]
    running_ms = [each for each in earlier_ms if len(each)]
    held_from_ms = min((each[-1] for each in running_ms), default=math.inf)
    return any((each > held_from_ms + apart_ms).sum() >= TOKENS_MEANWHILE for each in running_ms)


def _calls(ends_ms: Sample) -> tuple[int, ...]:
    """It is empty if the replies do not fall into clear groups."""
    groups = np.split(ends_ms, np.flatnonzero(np.diff(ends_ms) > CALL_GAP * ends_ms[0]) + 1)
    times_ms = np.diff([each[0] for each in groups], prepend=0)
    if any(each[-1] - each[0] > time_ms / 2 for each, time_ms in zip(groups, times_ms, strict=True)):
        return ()
    return tuple(map(len, groups))
