"""The join: each request's latency, split by what the batch log says happened to it.

    due ──send_lag── sent ── … ── arrived ──waits── first batch ──own batches, pauses── last output ── … ── read

The two ends are on the generator's clock and the middle on the server's, and only durations are compared:
`transport` is what the client saw that the server's stay does not explain.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from harness.results.summary import Split
from harness.results.trial import Trial

PARTS = list(Split.__struct_fields__)
NO_SPLITS = pd.DataFrame(columns=["latency", *PARTS], index=pd.Index([], dtype=str, name="id"), dtype=float)
CLOCK_RESOLUTION_MS = 0.05


def split_latencies(trial: Trial) -> pd.DataFrame:
    """Indexed by request id: `latency` and its parts in milliseconds, for each success that the log explains."""
    requests = trial.requests[trial.requests.ok].set_index("id")
    if trial.batches is None:
        return NO_SPLITS
    visits = _whole_visits(trial, requests.index)
    rides = _rides(trial.batches, visits)
    visits, requests = visits.loc[rides.index], requests.loc[rides.index]

    busy_wait_s = pd.Series(0.0, rides.index)
    for worker, batches in trial.batches.groupby("worker"):
        here = visits.worker == worker
        busy_wait_s[here] = busy_time_s(batches, rides.start_s[here]) - busy_time_s(batches, visits.arrived_s[here])

    split = pd.DataFrame({"latency": requests.latency_ms, "send_lag": requests.send_lag_ms})
    split["transport"] = split.latency - split.send_lag - (visits.last_output_s - visits.arrived_s) * 1000
    split["fill_wait"] = (rides.start_s - visits.arrived_s - busy_wait_s) * 1000
    split["busy_wait"] = busy_wait_s * 1000
    split["compute"] = (rides.riding_s - rides.padding_s) * 1000
    split["padding"] = rides.padding_s * 1000
    split["paused"] = (visits.last_output_s - rides.start_s - rides.riding_s) * 1000
    # A clearly negative part means that the log contradicts the client. That request stays unexplained.
    return split[(split >= -CLOCK_RESOLUTION_MS).all(axis=1)].round(6) + 0.0


def busy_time_s(batches: pd.DataFrame, times_s: ArrayLike) -> NDArray[np.float64]:
    """How long one worker had run batches, in all, up to each of these times."""
    batches = batches.sort_values("start_s")
    edges_s = batches[["start_s", "end_s"]].to_numpy()
    after_s = (edges_s[:, 1] - edges_s[:, 0]).cumsum()
    before_s = np.r_[0, after_s[:-1]]
    totals_s = np.column_stack([before_s, after_s])
    return np.asarray(np.interp(np.asarray(times_s, dtype=float), edges_s.ravel(), totals_s.ravel()))


def window_start_s(trial: Trial) -> float | None:
    """When the measured window opened, on the server's clock. Late by the quickest request's time in transit."""
    if trial.visits is None:
        return None
    both = trial.visits.merge(trial.records[["id", "sent_s"]], on="id")
    return float((both.arrived_s - both.sent_s).min()) if len(both) else None


def _whole_visits(trial: Trial, ids: "pd.Index[str]") -> pd.DataFrame:
    assert trial.visits is not None
    visits = trial.visits.drop_duplicates("id", keep=False).dropna(subset="last_output_s").set_index("id")
    visits = visits[visits.index.isin(ids)]
    for gap in trial.info.telemetry_gaps:
        ended_before = visits.last_output_s <= (-np.inf if gap.after_s is None else gap.after_s)
        came_after = visits.arrived_s >= (np.inf if gap.before_s is None else gap.before_s)
        visits = visits[ended_before | came_after]
    return visits


def _rides(batches: pd.DataFrame, visits: pd.DataFrame) -> pd.DataFrame:
    """For each request: when its first batch began, its time in batches, and the padding's share of that time."""
    wasted = (1 - batches.useful_tokens / batches.computed_tokens).fillna(0)
    members = batches[["start_s", "end_s", "requests"]].assign(wasted=wasted).explode("requests")
    members = members.astype({"requests": "str"}).drop_duplicates(["requests", "start_s"])
    members = members.join(visits[["arrived_s", "last_output_s"]], on="requests", how="inner")
    start_s = np.maximum(members.start_s, members.arrived_s)
    riding_s = np.maximum(np.minimum(members.end_s, members.last_output_s) - start_s, 0)
    members = members.assign(start_s=start_s, riding_s=riding_s, padding_s=riding_s * members.wasted)
    return members.groupby("requests").agg({"start_s": "min", "riding_s": "sum", "padding_s": "sum"}).rename_axis("id")
