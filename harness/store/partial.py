"""The first part of a trial, such as the part that can be trusted of one that was stopped under load."""

import dataclasses
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from harness.store.records import CANCELLED
from harness.store.trial import Trial

TrialT = TypeVar("TrialT", bound=Trial)

UNSETTLED_S = 1
"""The batch log and the metrics are copied up to this much later than the records."""


def ending_at(trial: TrialT, end_s: float) -> TrialT:
    """The trial with a window that ends then. Requests due later count as cool-down."""
    info, records = trial.info, trial.records
    is_late = (records.phase == "measured") & (records.due_s >= end_s)
    return dataclasses.replace(
        trial,
        info=replace(info, timing=replace(info.timing, duration_s=end_s)),
        records=records.assign(phase=records.phase.mask(is_late, "cooldown")),
    )


def first_round(trial: TrialT) -> TrialT:
    info = trial.info
    if info.rounds == 1:
        return trial
    shortened = dataclasses.replace(trial, info=replace(info, rounds=1, scheduled_requests=None))
    return ending_at(shortened, info.timing.duration_s / info.rounds)


def truncated(trial: Trial) -> Trial | None:
    """Shorten the trial's window to the part that can be trusted. Return None if nothing is left.

    The requests in flight at the stop are the slow ones, so figures without them would be too low. The window therefore
    ends before the oldest of them, but always keeps its first half.
    """
    records, timing = trial.records, trial.info.timing
    if records.empty:
        return None
    stop_s = float(records.ended_s.max())
    info = replace(trial.info, load_s=trial.info.load_s or timing.warmup_s + stop_s)
    if info.role == "probe" and stop_s > 0:  # only its throughput is used
        timing = replace(timing, duration_s=min(stop_s, timing.duration_s))
        return dataclasses.replace(trial, info=replace(info, timing=timing))
    if info.role != "measured":
        return None
    oldest_s = min((due_s for due_s in _unfinished_s(trial) if due_s > stop_s / 2), default=np.inf)
    end_s = float(min(timing.duration_s, stop_s - UNSETTLED_S, oldest_s, records.due_s.max()))
    if end_s <= 0 or not records.due_s.between(0, end_s, inclusive="left").any():
        return None
    cooldown_s = timing.cooldown_s if end_s == timing.duration_s else UNSETTLED_S
    info = replace(info, timing=replace(timing, cooldown_s=cooldown_s))
    return ending_at(dataclasses.replace(trial, info=info), end_s)


def _unfinished_s(trial: Trial) -> list[float]:
    """Return the due times of the requests that were in flight at the stop.

    A killed generator never records them. They then show as gaps in the ids, which follow due time in an open loop, or
    they come after the last record.
    """
    records = trial.records
    due_s: list[float] = records.due_s[records.error == CANCELLED].tolist()
    if trial.info.rate_rps:
        numbers = np.sort(records.id.str.extract(r"-([0-9]{1,15})$")[0].astype(float))
        due_s += records.due_s.iloc[np.flatnonzero(np.diff(numbers) > 1)].tolist()
    return due_s
