"""Reads the times of single bursts from their records.

    stream 1   |--prefill--|x--x--x------x--x--x--x--x
    stream 2   |--------------------------x--x--x--x--x--x--x
                                          |<- steps ->|

A step is timed only while the most streams are running at once, so that no prefill and no smaller batch is in it.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from harness.stats.intervals import Sample
from harness.store.trial import Trial
from harness.traffic.timing import Burst

MIN_STREAM_OUTPUTS = 5
CALL_GAP = 0.3
"""Replies belong to different calls if they end further apart than this fraction of the first reply's time."""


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

    @property
    def decode_ms(self) -> float:
        """The time to give every request one more token. It takes several steps if some have to wait."""
        return self.step_ms * self.burst.requests / max(1, self.streams)

    @property
    def largest_call(self) -> int | None:
        """The size of the largest call, if it shows a limit by being repeated."""
        sizes = Counter(self.calls)
        return max(sizes) if sizes and sizes[max(sizes)] > 1 else None


def burst_times(trial: Trial) -> list[BurstTimes]:
    requests = trial.requests
    numbers = np.searchsorted([each.start_s for each in trial.info.slices], requests.due_s, "right") - 1
    is_ok = requests.ok.to_numpy(bool)
    columns = requests[["sent_s", "first_output_s", "last_output_s", "tpot_ms"]]
    sent_s, first_s, last_s, tpot_ms = columns.to_numpy(float).T
    tokens = requests.tokens.to_numpy(float, na_value=np.nan)
    gaps_ms = dict(trial.gaps_of(requests.index))
    found = []
    for number, window in enumerate(trial.info.slices):
        assert window.burst
        rows = np.flatnonzero(numbers == number)
        if len(rows) < window.burst.requests or not is_ok[rows].all():
            found.append(BurstTimes(window.burst))
            continue
        start_s = sent_s[rows].min()
        ends_ms = np.sort(last_s[rows] - start_s) * 1000
        first_ms = float(first_s[rows].min() - start_s) * 1000
        mean_tokens = float(tokens[rows].mean())
        times = BurstTimes(window.burst, first_ms, float(ends_ms[-1]), mean_tokens, calls=_calls(ends_ms))
        streams = [
            _Stream(first_s[row] * 1000 + np.append(0, gaps_ms[row].cumsum()), tpot_ms[row])
            for row in rows.tolist()
            if len(gaps_ms[row]) + 1 >= MIN_STREAM_OUTPUTS and tpot_ms[row] > 0
        ]
        found.append(_with_steps(times, streams) if 2 * len(streams) > len(rows) else times)
    return found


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
    return times._replace(step_ms=float(span_ms / tokens), streams=most, slots=slots)


def _calls(ends_ms: Sample) -> tuple[int, ...]:
    """It is empty if the replies do not fall into clear groups."""
    groups = np.split(ends_ms, np.flatnonzero(np.diff(ends_ms) > CALL_GAP * ends_ms[0]) + 1)
    times_ms = np.diff([each[0] for each in groups], prepend=0)
    if any(each[-1] - each[0] > time_ms / 2 for each, time_ms in zip(groups, times_ms, strict=True)):
        return ()
    return tuple(map(len, groups))
