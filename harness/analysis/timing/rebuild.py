"""Turns the steps that the client saw into a batch log on the client's clock, so that the usual join applies.

The client sees when a step ended. When it began, and when a request left the queue, are inferred here.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.timing.steps import Indexes, Steps, Times, usual_size
from harness.store.records import Gap
from harness.store.tables import MEMBERS, schema_of
from targets.batch_log import Batch

MIN_PAUSE_STEPS = 4
"""A stream that skips fewer steps was in them: servers hold back a token that is only part of a character."""
LONG_STEP = 1.25
MIN_CHUNK_TOKENS = 64
MAX_JOINING = 0.05
"""Batches run whole if at most this fraction of the requests join one that is under way."""
MIN_TIMED_FRACTION = 0.1
MIN_MISSES = 10
MAX_ROUND_TRIP = 0.5
"""As a fraction of the shortest batch."""


class Rebuilt(NamedTuple):
    trial: Digest
    phases_ms: pd.DataFrame
    """The `prefill`, `decode` and `prefill_stall` time of each request, indexed by record row."""
    steps: pd.DataFrame
    """The `worker`, `size`, length in `ms` and time `at_s` of each step. For streams, none of them has a prefill."""


def rebuild(trial: Digest, by_replica: Sequence[Steps]) -> Rebuilt:
    """Each replica is a worker of the log."""
    timelines = [_Timeline(trial, steps, _Timeline(trial, steps).round_trip_s()) for steps in by_replica]
    until_s = min(steps.until_s for steps in by_replica)
    info = replace(trial.info, telemetry_gaps=[Gap(until_s, None)] if math.isfinite(until_s) else [])
    batches = pd.concat([each.batches().assign(worker=n) for n, each in enumerate(timelines)], ignore_index=True)
    has_prefill = np.concatenate([each.has_prefill for each in timelines])
    batches = batches.assign(has_prefill=has_prefill).sort_values("start_s", kind="stable", ignore_index=True)
    is_timed = ~batches.pop("has_prefill") | bool(has_prefill.all())
    rebuilt = Digest(info, trial.records, batches, _visits(trial, timelines), trial.metrics, None, trial.stored_gaps)
    vars(rebuilt)["placement"] = trial.placement
    lengths_ms = 1000 * (batches.end_s - batches.start_s)
    steps = pd.DataFrame(
        {"worker": batches.worker, "size": rebuilt.batch_sizes, "ms": lengths_ms, "at_s": batches.start_s}
    )
    return Rebuilt(rebuilt, pd.concat([each.phases_ms() for each in timelines]), steps[is_timed])


def _visits(trial: Digest, timelines: Sequence["_Timeline"]) -> pd.DataFrame:
    """A request that had no output is taken to have arrived as quickly as any."""
    records = trial.records
    served = pd.concat([each.visits().assign(worker=n) for n, each in enumerate(timelines)]).reindex(records.index)
    return served.assign(
        id=records.id,
        arrived_s=served.arrived_s.fillna(records.sent_s + min(each.transit_s for each in timelines)),
        worker=served.worker.fillna(0).astype(int),
        outcome="ok",
    )


class _Timeline:
    """Each array has one entry for each step, or for each request that had output.

    Steps are seen late, and requests arrive late. `transit_s`, both delays, is added to the time a request was sent.
    """

    def __init__(self, trial: Digest, seen: Steps, transit_s: float = 0) -> None:
        self.trial = trial
        self.seen = seen
        self.transit_s = transit_s
        spans = pd.Series(seen.steps).groupby(seen.rows).agg(["first", "last"])
        records = trial.records
        prompt_tokens = records.prompt_tokens.fillna(records.requested_prompt_tokens).fillna(0)
        self.requests = spans.assign(sent_s=records.sent_s + transit_s, prompt_tokens=prompt_tokens)
        """Indexed by record row. `first` and `last` are the steps of a request's first and last output."""
        self.first: Indexes = self.requests["first"].to_numpy()
        self.last: Indexes = self.requests["last"].to_numpy()
        self.decoding = (self._per_step(self.first + 1) - self._per_step(self.last + 1)).cumsum()
        """The streams in each step that had their first token before it."""
        self.runs_whole_batches = bool((self.decoding[self.first] > 0).mean() <= MAX_JOINING)
        self.previous_ends_s = np.append(-np.inf, seen.ends_s[:-1])
        self.starts_s = self._starts_s()
        self.durations_s = seen.ends_s - self.starts_s

    def _starts_s(self) -> Times:
        """A step begins when the previous one ends. An idle device first needs a request, and perhaps a timer."""
        sent_s = self.requests.sent_s.groupby(self.first).agg(["min", "max"]).reindex(range(len(self.decoding)))
        oldest_s, newest_s = sent_s.to_numpy().T
        ready_s = np.fmax(self.previous_ends_s, newest_s if self.runs_whole_batches else oldest_s)
        if self.runs_whole_batches:
            ready_s = self._after_timer_s(ready_s, oldest_s, newest_s)
        return np.minimum(np.where(self.decoding > 0, self.previous_ends_s, ready_s), self.seen.ends_s)

    @cached_property
    def excess_s(self) -> Times:
        """How much longer each step took than its decoding streams usually need."""
        is_plain = (self._per_step(self.first) == 0) & (self.decoding > 0)
        usual_s = pd.Series(self.durations_s[is_plain]).groupby(self.decoding[is_plain]).median()
        if usual_s.empty:
            return self.durations_s
        decodes = self._per_step(self.seen.steps) > self._per_step(self.first)
        return np.asarray((self.durations_s - np.interp(self.decoding, usual_s.index, usual_s) * decodes).clip(0))

    @cached_property
    def admitted(self) -> Indexes:
        """The step in which each request's prefill began. A long prompt may be cut into chunks over several steps.

        Looking back from its first token, a request was still queued in a step that served an earlier prompt, or in a
        step of usual length that freed a slot.
        """
        is_long = self.excess_s > (1 - 1 / LONG_STEP) * self.durations_s
        blocks = (self._per_step(self.first) > 0) | ((self._per_step(self.last) > 0) & ~is_long)
        after_block = np.maximum.accumulate(np.append(0, np.where(blocks, np.arange(len(blocks)) + 1, 0)))[self.first]
        after_send = np.searchsorted(self.starts_s, self.requests.sent_s)
        by_length = self.first - (self.requests.prompt_tokens.to_numpy() // MIN_CHUNK_TOKENS).astype(int)
        earliest = np.maximum.reduce([after_block, after_send, by_length])
        return self.first if self.runs_whole_batches else np.minimum(self.first, earliest)

    @cached_property
    def has_prefill(self) -> np.ndarray:
        return (self._per_step(self.admitted) - self._per_step(self.first + 1)).cumsum() > 0

    def round_trip_s(self) -> float:
        """The time in the network, as shown by requests that were sent before a batch with room, and yet missed it."""
        sizes = self._per_step(self.first)
        next_sent_s = self.requests.sent_s.groupby(self.first - 1).min().reindex(range(len(sizes))).to_numpy()
        lead_s = (self.starts_s - next_sent_s)[sizes < np.quantile(sizes, 0.95)]
        if not self.runs_whole_batches or (lead_s > 0).sum() < MIN_MISSES:
            return 0
        return float(min(np.quantile(lead_s[lead_s > 0], 0.75), MAX_ROUND_TRIP * self.durations_s.min()))

    def batches(self) -> pd.DataFrame:
        rows, steps = self._members()
        sizes = self._per_step(steps)
        inputs = self.trial.info.inputs_per_request
        in_order = np.repeat(rows[np.argsort(steps, kind="stable")], inputs).astype(np.int32)
        names = pa.DictionaryArray.from_arrays(in_order, pa.array(self.trial.records.id.to_numpy(), pa.string()))
        members = pa.ListArray.from_arrays(np.append(0, inputs * sizes.cumsum()).astype(np.int32), names)
        opens = ~(self.runs_whole_batches & (self.decoding > 0))
        waiting = self._waiting()
        known = {
            "start_s": self.starts_s,
            "end_s": self.seen.ends_s,
            "requests": pd.array(members, pd.ArrowDtype(MEMBERS)),
            "trigger": np.where(opens, "step", "continue"),
            "max_size": inputs * _cap(sizes[opens], waiting[opens]),
            "queue_depth": waiting,
        }
        return pd.DataFrame(dict.fromkeys(schema_of(Batch).names, np.nan) | known)

    def visits(self) -> pd.DataFrame:
        last_output_s = pd.Series(self.seen.ends_s[self.last], self.requests.index)
        is_cut = self.trial.records.ended_s[self.requests.index] >= self.seen.until_s
        return pd.DataFrame({"arrived_s": self.requests.sent_s, "last_output_s": last_output_s.mask(is_cut)})

    def phases_ms(self) -> pd.DataFrame:
        ends_s = self.seen.ends_s
        sent_s = self.requests.sent_s.to_numpy()
        stalled_s = (self.excess_s * self.has_prefill).cumsum()
        stall_s = stalled_s[self.last] - stalled_s[self.first]
        phases_s = {
            "prefill": ends_s[self.first] - np.maximum(self.starts_s[self.admitted], sent_s),
            "decode": ends_s[self.last] - ends_s[self.first] - stall_s,
            "prefill_stall": stall_s,
        }
        return 1000 * pd.DataFrame(phases_s, self.requests.index)

    def _per_step(self, steps: Indexes) -> Indexes:
        return np.bincount(steps, minlength=len(self.seen.ends_s) + 1)[:-1]

    def _members(self) -> tuple[Indexes, Indexes]:
        """The record row and step of each place in a batch. Each output also stands for the steps just before it."""
        rows = self.seen.rows
        steps = self.seen.steps
        counts = np.diff(steps, prepend=0)
        counts[counts > MIN_PAUSE_STEPS] = 1
        counts[np.diff(rows, prepend=-1) != 0] = self.first - self.admitted + 1
        return np.repeat(rows, counts), np.repeat(steps - counts.cumsum() + 1, counts) + np.arange(counts.sum())

    def _waiting(self) -> Indexes:
        """The requests that each step left in the queue. One sent just before it may not have arrived in time."""
        in_time_s = np.sort(self.requests.sent_s) + np.median(self.durations_s) / 2
        return np.asarray((np.searchsorted(in_time_s, self.starts_s) - self._per_step(self.admitted).cumsum()).clip(0))

    def _after_timer_s(self, ready_s: Times, oldest_s: Times, newest_s: Times) -> Times:
        """Delay the batches that waited for more requests until a timer, started by their oldest one, ran out.

        The timer is longer than the lag of a request that joined an idle device's batch, and shorter than the lag of
        one that missed a batch with room.
        """
        sizes = self._per_step(self.first)
        has_room = (sizes > 0) & (sizes < sizes.max())
        if has_room.sum() < MIN_TIMED_FRACTION * (sizes > 0).sum():
            return ready_s
        next_sent_s = np.append(np.fmin.accumulate(oldest_s[::-1])[::-1][1:], np.inf)
        missed_s = np.sort((next_sent_s - oldest_s)[has_room & (next_sent_s > newest_s)])
        joined_s = np.sort((newest_s - oldest_s)[(sizes > 1) & (newest_s > self.previous_ends_s)])
        gains = np.arange(1, len(joined_s) + 1) - np.searchsorted(missed_s, joined_s)
        if gains.max(initial=0) < 3:
            return ready_s
        expired_s = oldest_s + joined_s[gains.argmax()]
        left_s = self.seen.ends_s - expired_s
        # A full batch may have gone before its timer, and then ends sooner after it than any batch with room.
        waited = left_s > np.where(has_room, 0, max(0, np.quantile(left_s[has_room], 0.25)))
        return np.where(waited, np.fmax(ready_s, expired_s), ready_s)


def _cap(sizes: Indexes, waiting: Indexes) -> float:
    """The limit on the batch size: the size that steps have when they leave requests waiting, if it is the largest."""
    size = usual_size(sizes[waiting > 0])
    return size if size and size >= np.quantile(sizes, 0.95) else math.nan
