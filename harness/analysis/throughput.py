"""How much a target served, which is behind every rate: throughput, goodput, output tokens a second, and cost."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from harness.store.records import CANCELLED, Window
from harness.store.trial import Trial


def served(trial: Trial, amounts: ArrayLike = 1, span: Window | None = None) -> float:
    """The sum of the amounts that were served in the measured time, or in a span of it.

    There is an amount for each request, such as its tokens. The sum is NaN if one that counts is not known.
    """
    requests = trial.requests
    own = pd.Series(np.broadcast_to(np.asarray(amounts, float), len(requests)), requests.index)
    if trial.info.concurrency and not trial.info.fills_queue:
        return _served_to_users(trial, own, span)
    completed = trial.completed_in_window
    rows = completed.index[lies_in(completed.last_output_s, span)] if span else completed.index
    return float(own[rows].sum(skipna=False))


def lies_in(times_s: "pd.Series[float]", span: Window) -> NDArray[np.bool_]:
    return times_s.between(span.start_s, span.end_s, inclusive="left").to_numpy(bool)


def _served_to_users(trial: Trial, amounts: "pd.Series[float]", span: Window | None) -> float:
    """A closed loop's users finish in waves, so a count of completions would depend on where the window's edges fall.

    By Little's law, the rate is the mean number in flight over the mean latency. The latencies are those of the
    measured requests, which are all waited for. A user's first request is not typical: the server was filling.
    The total is divided among spans by when the successes were in flight.
    """
    windows = trial.info.slices or [Window(0, trial.info.timing.duration_s)]
    requests = trial.requests
    successes = requests.loc[requests.ok, ["due_s", "last_output_s", "latency_ms"]]
    typical = trial.succeeded
    if typical.empty:
        typical = successes[_overlap_s(successes.due_s, successes.last_output_s, windows) > 0]
    if not (typical_s := typical.latency_ms.sum() / 1000):
        return 0
    # Any other request counts only for as long as a typical one has ever taken. Beyond that, its user was stalled.
    longest_s = typical.latency_ms.max() / 1000
    starts_s = successes.due_s.clip(lower=successes.last_output_s - longest_s)
    inside_s = _overlap_s(starts_s, successes.last_output_s, windows)
    cut = requests.loc[requests.error == CANCELLED, ["due_s", "ended_s"]]
    cut_s = _overlap_s(cut.due_s, cut.ended_s.clip(upper=cut.due_s + longest_s), windows)
    total = float((inside_s.sum() + cut_s.sum()) * amounts[typical.index].sum(skipna=False) / typical_s)
    if not span or not total:
        return total
    amounts_per_s = amounts[successes.index] / (successes.last_output_s - starts_s)
    in_span_s = _overlap_s(starts_s, successes.last_output_s, [span])
    return float(total * (amounts_per_s * in_span_s).sum() / (amounts_per_s * inside_s).sum())


def _overlap_s(starts_s: "pd.Series[float]", ends_s: "pd.Series[float]", windows: list[Window]) -> NDArray[np.float64]:
    """How much of the time from each start to its end lies in the windows, which are in order."""
    edges_s = [edge_s for each in windows for edge_s in (each.start_s, each.end_s)]
    elapsed_s = np.cumsum([length_s for each in windows for length_s in (0, each.end_s - each.start_s)])
    return np.asarray(np.interp(ends_s, edges_s, elapsed_s) - np.interp(starts_s, edges_s, elapsed_s))
