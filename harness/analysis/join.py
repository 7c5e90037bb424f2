"""The join: each request's latency, split by what the batch log says happened to it.

    due ──send_lag── sent ── … ── arrived ──waits── first batch ──own batches, pauses── last output ── … ── read

The two ends are on the generator's clock and the middle is on the server's, so only durations are compared. `transport`
is the part of the client's latency that the request's time in the server does not explain. For a user who tried again,
this is the last attempt, and `retrying` comes before it.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from harness.store.result import Split
from harness.store.trial import Trial

PARTS = list(Split.__struct_fields__)
CLOCK_RESOLUTION_MS = 0.05
REFUSED_WITHIN_S = 0.02


def split_latencies(trial: Trial) -> pd.DataFrame:
    """Return `latency` and its parts in ms for each success that the batch log explains, indexed by record row."""
    if trial.batches is None:
        return pd.DataFrame(columns=["latency", *PARTS], index=pd.RangeIndex(0), dtype=float)
    visits = (
        _complete_visits(trial)
        .drop(columns=["worker", "outcome", "replica"])
        .join(_time_in_batches(trial), how="inner")
    )
    requests = trial.requests[["latency_ms", "send_lag_ms", "retrying_ms"]].loc[visits.index]
    busy_wait_s = time_behind_s(trial.batches, visits.worker, visits.arrived_s, visits.start_s)

    split = pd.DataFrame({"latency": requests.latency_ms, "send_lag": requests.send_lag_ms})
    attempt_ms = split.latency - requests.retrying_ms
    split["transport"] = attempt_ms - split.send_lag - (visits.last_output_s - visits.arrived_s) * 1000
    split["fill_wait"] = (visits.start_s - visits.arrived_s - busy_wait_s) * 1000
    split["busy_wait"] = busy_wait_s * 1000
    split["compute"] = (visits.in_batches_s - visits.padding_s) * 1000
    split["padding"] = visits.padding_s * 1000
    split["paused"] = (visits.last_output_s - visits.start_s - visits.in_batches_s) * 1000
    split["retrying"] = requests.retrying_ms
    # A clearly negative part means that the log contradicts the client, so that request stays unexplained.
    return split[(split >= -CLOCK_RESOLUTION_MS).all(axis=1)].round(6) + 0.0


def time_behind_s(
    batches: pd.DataFrame, workers: "pd.Series[float]", from_s: "pd.Series[float]", to_s: "pd.Series[float]"
) -> "pd.Series[float]":
    """For each time span, return how long its worker spent running the given batches."""
    behind_s = pd.Series(0.0, workers.index)
    for worker, own in batches[["worker", "start_s", "end_s"]].groupby("worker"):
        here = workers == worker
        behind_s[here] = busy_time_s(own, to_s[here]) - busy_time_s(own, from_s[here])
    return behind_s


def busy_time_s(batches: pd.DataFrame, times_s: ArrayLike) -> NDArray[np.float64]:
    """Return one worker's cumulative time in batches up to each of the given times."""
    edges_s = batches[["start_s", "end_s"]].sort_values("start_s").to_numpy()
    after_s = (edges_s[:, 1] - edges_s[:, 0]).cumsum()
    before_s = np.r_[0, after_s[:-1]]
    totals_s = np.column_stack([before_s, after_s])
    return np.asarray(np.interp(np.asarray(times_s, dtype=float), edges_s.ravel(), totals_s.ravel()))


def busy_fractions(trial: Trial) -> list[float]:
    """Each worker's utilisation during the measured window. The list is empty if part of the batch log was lost."""
    start_s = trial.window_start_s
    if trial.batches is None or trial.batches.empty or start_s is None or trial.info.telemetry_gaps:
        return []
    end_s = start_s + trial.info.timing.duration_s
    logged_s = trial.batches.end_s.max()
    if trial.info.fills_queue and logged_s > start_s:
        end_s = min(end_s, logged_s)  # The trial stopped in the middle of a batch, and that batch is never logged.
    busy_s = [
        np.diff(busy_time_s(batches, [start_s, end_s]))[0]
        for _, batches in trial.batches[["worker", "start_s", "end_s"]].groupby("worker")
    ]
    return [min(1.0, float(each / (end_s - start_s))) for each in busy_s]


def queue_depths(trial: Trial, split: pd.DataFrame) -> "pd.Series[float]":
    """How many requests each attempt in the window found waiting, whether it was then served or refused."""
    if trial.batches is None or trial.window_start_s is None or split.empty:
        return pd.Series(dtype=float)
    requests = trial.requests
    visits = trial.request_visits
    arrived_s = visits.arrived_s.fillna(requests.sent_s + trial.window_start_s)
    left_s = arrived_s + (split.fill_wait + split.busy_wait) / 1000
    if (~requests.ok & visits.arrived_s.notna()).any():  # One that failed may have begun to run first.
        left_s = left_s.fillna(_time_in_batches(trial).start_s.reindex(requests.index)[~requests.ok])
    # Any other that failed before any output waited until then, unless it was turned away at once.
    waited_s = requests.ended_s - requests.sent_s
    was_refused = (waited_s < REFUSED_WITHIN_S) | (visits.outcome == "queue_full")
    left_s = left_s.fillna((arrived_s + waited_s)[~requests.ok & requests.first_output_s.isna() & ~was_refused])
    at_s = arrived_s[trial.attempts_due_s.index]
    for gap in trial.info.telemetry_gaps:
        at_s = at_s[(at_s <= (gap.after_s or -np.inf)) | (at_s >= (gap.before_s or np.inf))]
    # Nothing says how long a success that is not joined waited, so the queue is unknown until it had output.
    is_unknown = requests.ok & left_s.isna()
    answered_s = arrived_s + requests.first_output_s.fillna(requests.ended_s) - requests.sent_s
    is_known = _count_between(arrived_s[is_unknown], answered_s[is_unknown], at_s) == 0
    at_s = at_s[is_known] if 2 * is_known.sum() >= len(at_s) else at_s.iloc[:0]
    has_waited = left_s > arrived_s
    return pd.Series(_count_between(arrived_s[has_waited], left_s[has_waited], at_s), at_s.index, float)


def _count_between(came_s: ArrayLike, left_s: ArrayLike, at_s: "pd.Series[float]") -> NDArray[np.intp]:
    """How many had come and not yet left at each of these times."""
    return np.asarray(np.searchsorted(np.sort(came_s), at_s) - np.searchsorted(np.sort(left_s), at_s, "right"))


def _complete_visits(trial: Trial) -> pd.DataFrame:
    visits = trial.request_visits[trial.requests.ok & trial.request_visits.last_output_s.notna()]
    for gap in trial.info.telemetry_gaps:
        ended_before = visits.last_output_s <= (-np.inf if gap.after_s is None else gap.after_s)
        came_after = visits.arrived_s >= (np.inf if gap.before_s is None else gap.before_s)
        is_elsewhere = visits.replica.ne(gap.replica) if gap.replica else False
        visits = visits[ended_before | came_after | is_elsewhere]
    return visits


def _time_in_batches(trial: Trial) -> pd.DataFrame:
    """Return each request's worker, first batch start, time in batches, and the part of that spent on padding."""
    assert trial.batches is not None
    count = len(trial.records)
    batches = trial.batches
    wasted = (1 - batches.useful_tokens / batches.computed_tokens).fillna(0).to_numpy()
    starts_s = batches.start_s.to_numpy()
    ends_s = batches.end_s.to_numpy()
    arrived_s = trial.request_visits.arrived_s.to_numpy()
    last_output_s = trial.request_visits.last_output_s.to_numpy()
    first_s = np.full(count, np.inf)
    in_batches_s = np.zeros(count)
    padding_s = np.zeros(count)
    workers = np.zeros(count, int)
    for numbers, rows in trial.batch_members():
        workers[rows] = batches.worker.to_numpy()[numbers]
        start_s = np.maximum(starts_s[numbers], arrived_s[rows])
        overlap_s = np.maximum(np.minimum(ends_s[numbers], last_output_s[rows]) - start_s, 0)
        np.fmin.at(first_s, rows, start_s)
        in_batches_s += np.bincount(rows, overlap_s, count)
        padding_s += np.bincount(rows, overlap_s * wasted[numbers], count)
    times = pd.DataFrame({"worker": workers, "start_s": first_s, "in_batches_s": in_batches_s, "padding_s": padding_s})
    return times[times.start_s < np.inf]
