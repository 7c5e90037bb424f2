"""How much of the device went to requests whose clients had left, by the batch log or else by the server's gauges.

    sent ──── the client waits ──── hang-up ── time to notice ── overdue ──── the server lets go

Only overdue work shows a fault. The share that is reported counts from the hang-up, since gauges do not say which
requests a server dropped while it still had time to notice. At each moment the device counts as shared equally among
the requests that it is running.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.scrapes import Source, sources_of
from harness.servers.metrics_table import Occupancy, Selector
from harness.store.records import HANG_UPS
from harness.store.trial import Trial

NOTICE_S = 1.5
"""The time that a server may take to notice. Some look at their connections only once a second."""
SLACK_S = 0.25
"""How far the time of a scrape may be from that of its reading, and how long a hang-up may take to arrive."""
WRITES_TO_NOTICE = 2
"""A server that is writing a stream finds out sooner: its second write to a closed connection fails."""
MIN_SCRAPES = 3
PROMPT_MARGIN = 1.1
"""A server may count a prompt as this much longer than was asked for."""
TEMPLATE_TOKENS = 64
"""A server may also add this many tokens to a prompt."""

Floats = NDArray[np.float64]


class Abandoned(NamedTuple):
    """Seconds of the device within one trial's window."""

    device_s: float
    overdue_s: float
    """The part of that which is sure to have come after the time to notice."""
    is_estimate: bool


class Unknown(NamedTuple):
    cause: str


def hang_ups(trial: Trial) -> "pd.Series[float]":
    """When each client left, in any phase, indexed by record row."""
    return trial.records.ended_s[trial.records.error.isin(HANG_UPS)]


def _overdue_from_s(trial: Trial) -> "pd.Series[float]":
    """For each hang-up, the time by which the server should have let go."""
    left_s = hang_ups(trial)
    longest_gaps_s = {row: gaps_ms.max() / 1000 for row, gaps_ms in trial.gaps_of(left_s.index) if len(gaps_ms)}
    notice_s = SLACK_S + WRITES_TO_NOTICE * pd.Series(longest_gaps_s, index=left_s.index, dtype=float)
    return left_s + notice_s.fillna(NOTICE_S).clip(upper=NOTICE_S)


def abandoned_in(trial: Trial, uses_log: bool = True) -> Abandoned | Unknown:
    if not (hang_ups(trial) < trial.info.timing.duration_s).any():
        return Abandoned(0, 0, is_estimate=False)
    has_log = trial.batches is not None and len(trial.batches) > 0 and trial.window_start_s is not None
    if uses_log and has_log and not trial.info.telemetry_gaps:
        return _by_log(trial)
    return _by_gauges(trial)


def _by_log(trial: Trial) -> Abandoned:
    """A step that was already under way is not counted, since it cannot be stopped."""
    assert trial.batches is not None
    assert trial.window_start_s is not None
    starts_s = trial.batches.start_s.to_numpy() - trial.window_start_s
    ends_s = trial.batches.end_s.to_numpy() - trial.window_start_s
    left_s = hang_ups(trial).reindex(trial.records.index, fill_value=np.inf).to_numpy()
    overdue_from_s = _overdue_from_s(trial).reindex(trial.records.index, fill_value=np.inf).to_numpy()
    abandoned = np.zeros(len(starts_s))
    overdue = np.zeros(len(starts_s))
    for numbers, rows in trial.batch_members():
        abandoned += np.bincount(numbers[starts_s[numbers] > left_s[rows]], minlength=len(starts_s))
        overdue += np.bincount(numbers[starts_s[numbers] > overdue_from_s[rows]], minlength=len(starts_s))
    requests = np.maximum(abandoned, trial.batch_sizes / trial.info.inputs_per_request).clip(1)
    duration_s = trial.info.timing.duration_s
    inside_s = ends_s.clip(0, duration_s) - starts_s.clip(0, duration_s)
    each_request_s = inside_s / requests / trial.batches.worker.nunique()
    return Abandoned(float(abandoned @ each_request_s), float(overdue @ each_request_s), is_estimate=False)


def _by_gauges(trial: Trial) -> Abandoned | Unknown:
    """What the server holds beyond the requests that still have a client is abandoned, if it serves nobody else."""
    occupancy = trial.info.scrapes.table.occupancy if trial.info.scrapes else None
    sources = sources_of(trial)
    readings = _readings(occupancy, sources) if occupancy and sources else pd.DataFrame()
    if readings.empty:
        return Unknown("that needs a batch log, or metrics that count its running requests")
    if trial.info.inputs_per_request > 1 or (trial.records.choices > 1).any():
        return Unknown("its metrics count sequences, and these requests have several")
    duration_s = trial.info.timing.duration_s
    is_covered = all(source.is_of_target and source.samples_window for source in sources)
    if not is_covered or readings.at_s.between(0, duration_s).sum() < MIN_SCRAPES:
        return Unknown("its metrics do not cover the window")

    records = trial.records
    at_s = readings.at_s.to_numpy()
    held = readings.held.to_numpy()
    abandoned = held - _count_at(at_s, records.sent_s, records.ended_s)
    allowed_until_s = _overdue_from_s(trial).reindex(records.index).fillna(records.ended_s)
    most_allowed = _most_within(readings.since_s.to_numpy() - SLACK_S, at_s + SLACK_S, records.sent_s, allowed_until_s)
    overdue = np.where(np.isfinite(readings.since_s), held - most_allowed, 0)
    if (overdue > 0).any() and _has_other_clients(trial, readings, overdue):
        return Unknown("it also served other clients, and its metrics do not say whose requests it ran")

    # Requests start in the order of their arrival, so the abandoned ones have every place that no live stream has.
    streams = records[records.first_output_s.notna()]
    places = readings.running.to_numpy() - _count_at(at_s, streams.first_output_s, streams.ended_s)
    edges_s = np.concatenate([[0], (at_s[1:] + at_s[:-1]) / 2, [duration_s]]).clip(0, duration_s)
    each_place_s = np.diff(edges_s) / readings.running.clip(lower=1).to_numpy()
    device_s = np.minimum(abandoned, places).clip(0) @ each_place_s
    overdue_s = np.minimum(overdue, places).clip(0) @ each_place_s
    return Abandoned(float(device_s), float(overdue_s), is_estimate=True)


def _readings(occupancy: Occupancy, sources: Sequence[Source]) -> pd.DataFrame:
    """A row for each scrape that all sources answered. Its gauges are of some time from `since_s` to `at_s`."""
    frames = []
    for source in sources:
        if not source.columns(Selector(occupancy.running)):
            return pd.DataFrame()
        since_s = source.scraped_s
        if occupancy.refreshed_with:
            was_refreshed = source.total(occupancy.refreshed_with).diff().fillna(0) != 0
            since_s = source.scraped_s.shift().where(was_refreshed).ffill().fillna(-np.inf)
        running = source.total(occupancy.running)
        columns = {
            "at_s": source.scraped_s,
            "since_s": since_s,
            "running": running,
            "held": running + source.total(occupancy.waiting),
            "prompt_tokens": source.total(occupancy.prompt_tokens),
        }
        frames.append(pd.DataFrame(columns))
    by_scrape = pd.concat(frames).groupby(level=0)
    merged = by_scrape.agg({"at_s": "max", "since_s": "min", "running": "sum", "held": "sum", "prompt_tokens": "sum"})
    return merged[by_scrape.size() == len(sources)]


def _has_other_clients(trial: Trial, readings: pd.DataFrame, surplus: Floats) -> bool:
    """Whether the server ever held more requests, or read more of prompts, than our clients can account for."""
    left_so_far = np.searchsorted(np.sort(hang_ups(trial)), readings.at_s)
    if trial.info.has_other_clients or (surplus > left_so_far).any():
        return True
    records = trial.records
    added_tokens = (records.prompt_tokens - records.requested_prompt_tokens).max()
    added_tokens = TEMPLATE_TOKENS if pd.isna(added_tokens) else max(0, added_tokens)
    sent_tokens = records.prompt_tokens.fillna(records.requested_prompt_tokens + added_tokens).sum(skipna=False)
    read_tokens = readings.prompt_tokens.iloc[-1] - readings.prompt_tokens.iloc[0]
    return bool(read_tokens > PROMPT_MARGIN * sent_tokens)


def _count_at(at_s: Floats, from_s: "pd.Series[float]", until_s: "pd.Series[float]") -> NDArray[np.intp]:
    """How many of the spans cover each of these times."""
    return np.searchsorted(np.sort(from_s), at_s, "right") - np.searchsorted(np.sort(until_s), at_s, "right")


def _most_within(since_s: Floats, at_s: Floats, from_s: "pd.Series[float]", until_s: "pd.Series[float]") -> Floats:
    """The most spans that overlap at any one time from each `since_s` to its `at_s`."""
    rises_s = np.sort(from_s)
    peaks = _count_at(rises_s, from_s, until_s)
    firsts = np.searchsorted(rises_s, since_s)
    ends = np.searchsorted(rises_s, at_s, "right")
    at_first = _count_at(since_s, from_s, until_s)
    most = [peaks[first:end].max(initial=count) for first, end, count in zip(firsts, ends, at_first, strict=True)]
    return np.array(most, float)
