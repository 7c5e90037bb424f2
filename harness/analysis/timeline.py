"""Timelines: a result's figures in bins of time, the recovery from each spike, and the activity around one request."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.analysis.evidence import Evidence
from harness.analysis.scrapes import over_time, sampled, sources_of
from harness.analysis.server_metrics import figure_of
from harness.servers.metrics_table import Field
from harness.stats.intervals import finite
from harness.store.records import CANCELLED, RETRIED
from harness.store.result import Recovery
from harness.store.trial import Trial

MAX_BINS, MIN_BINS, REQUESTS_IN_A_BIN = 240, 10, 12
NEIGHBOURS = 12
CALM_FRACTION = 0.25
"""The baseline load is measured over this last fraction of the gap between two spikes."""
TIME_COLUMNS = ("latency_ms", "ttft_ms", "tpot_ms")
SCRAPED: tuple[Field, ...] = ("queue_depth", "mean_size", "kv_used_fraction")


def over_the_run(evidence: Evidence, has_sizes: bool = True) -> pd.DataFrame:
    """Return the figures by time bin, indexed by each bin's midpoint. An unknown figure has no column.

    `has_sizes` is false if the server's metrics are too coarse to give batch sizes.
    """
    placed = list(zip(evidence.rounds, evidence.offsets_s, strict=False))
    columns = ["ok", "is_meant_refusal", *TIME_COLUMNS]
    requests = pd.concat([each.measured[columns].assign(at_s=each.measured.due_s + at_s) for each, at_s in placed])
    count = int(np.clip(len(requests) // REQUESTS_IN_A_BIN, MIN_BINS, MAX_BINS))
    bin_s = evidence.offsets_s[-1] / count

    def bins(frame: pd.DataFrame) -> np.ndarray:
        return np.minimum(frame.at_s.to_numpy() // bin_s, count - 1).astype(int)

    table = pd.DataFrame(index=range(count))
    table["offered_rps"] = np.bincount(bins(requests), minlength=count) / bin_s
    if evidence.rounds[0].info.patience.retries:
        attempts = pd.concat([(each.attempts_due_s + at_s).to_frame("at_s") for each, at_s in placed])
        table["attempts_rps"] = np.bincount(bins(attempts), minlength=count) / bin_s
    failed = requests[~requests.ok & ~requests.is_meant_refusal]
    table["failed_rps"] = np.bincount(bins(failed), minlength=count) / bin_s
    succeeded = requests[requests.ok]
    withheld = {f"{name}_ms" for trial in evidence.rounds for name in trial.withheld}
    for column in TIME_COLUMNS:
        if column not in withheld:
            by_bin = succeeded[column].astype(float).groupby(bins(succeeded))
            table[column] = by_bin.quantile(0.95, interpolation="higher")
    if (batches := evidence.batches) is not None:
        table["queue_depth"] = evidence.queue_depths.depth.groupby(bins(evidence.queue_depths)).mean()
        table["mean_size"] = batches.members.groupby(bins(batches)).mean()
        table["kv_used_fraction"] = batches.kv_used_fraction.groupby(bins(batches)).mean()
    for field in SCRAPED if has_sizes else ("queue_depth", "kv_used_fraction"):
        if field in table and table[field].notna().any():
            continue
        scraped = pd.concat([_scraped(trial, field, at_s) for trial, at_s in placed])
        if len(scraped):
            sums = scraped.groupby(bins(scraped)).sum()
            means = sums.top / sums.bottom.where(sums.bottom > 0)
            table[field] = means.where(means >= 1) if field == "mean_size" else means
    for trial, at_s in placed:
        if trial.gpu is not None and trial.window_start_s is not None:
            samples = trial.gpu.assign(at_s=trial.gpu.at_s - trial.window_start_s + at_s)
            samples = samples[samples.at_s.between(at_s, at_s + trial.info.timing.duration_s)]
            table = table.combine_first(samples.busy_fraction.groupby(bins(samples)).mean().to_frame("gpu_fraction"))
    return table.dropna(axis=1, how="all").set_axis((np.arange(count) + 0.5) * bin_s)


def _scraped(trial: Trial, field: Field, offset_s: float) -> pd.DataFrame:
    """The field between scrapes, by the formula that gives its mean. A field that has no mean has no line."""
    sources = sources_of(trial)
    figure = figure_of(field, trial.info.scrapes.table, [sources]) if trial.info.scrapes else None
    if not figure:
        return pd.DataFrame()
    if figure.formula.gauge:
        samples = sampled(figure.formula, sources).dropna()
        # Queue depths are summed over series, while the other figures are averaged.
        bottom = 1 if field == "queue_depth" else len(samples.columns)
        frame = pd.DataFrame({"at_s": sources[0].inside_s, "top": samples.sum(axis=1), "bottom": bottom}).dropna()
    else:
        frame = pd.concat(over_time(figure.formula, source) for source in sources)
        frame = frame[frame.at_s.between(0, trial.info.timing.duration_s)]
    return frame.assign(at_s=frame.at_s + offset_s)


def recoveries(trial: Trial) -> Iterator[Recovery]:
    """Yield the recovery from each spike, which ends when the requests in flight are within noise of the baseline."""
    spikes, timing = trial.info.spikes, trial.info.timing
    if not spikes or spikes.factor <= 1 or trial.requests.empty:
        return
    # A user's last attempt already spans the earlier ones.
    requests = trial.requests.loc[trial.requests.phase != RETRIED, ["due_s", "ended_s"]]
    due_s, ended_s = np.sort(requests.due_s), np.sort(requests.ended_s)

    def in_flight(at_s: np.ndarray) -> np.ndarray:
        return np.asarray(np.searchsorted(due_s, at_s, "right") - np.searchsorted(ended_s, at_s, "right"))

    starts_s = np.arange(spikes.start_s, timing.duration_s - spikes.length_s + 1e-9, spikes.every_s).tolist()
    calm_s = CALM_FRACTION * (spikes.every_s - spikes.length_s)
    # Use the lowest baseline, because a target that never catches up is calm only before the first spike. Skip the time
    # before the first replies, when the server is still filling up.
    filled_s = float(requests.nsmallest(5, "due_s").ended_s.median())
    calms = [in_flight(np.linspace(max(at_s - calm_s, filled_s), at_s)).mean() for at_s in starts_s if at_s > filled_s]
    calm = min(calms, default=0)
    for start_s in starts_s:
        end_s = start_s + spikes.length_s
        until_s = max(end_s, min(start_s + spikes.every_s, max(due_s[-1], timing.duration_s)))
        moments_s = np.r_[end_s, ended_s[(ended_s > end_s) & (ended_s <= until_s)]]
        calm_at_s = moments_s[in_flight(moments_s) <= calm + math.sqrt(calm)]
        recovered_s = calm_at_s[0] if len(calm_at_s) else until_s
        hit = trial.measured[trial.measured.due_s.between(start_s, recovered_s, inclusive="left")]
        yield Recovery(
            round=trial.info.round,
            start_s=start_s,
            worst_latency_ms=finite(hit.latency_ms[hit.ok].max()),
            failed=int((~hit.ok & ~hit.is_meant_refusal).sum()),
            recovery_s=float(calm_at_s[0] - end_s) if len(calm_at_s) else None,
            watched_s=float(until_s - end_s),
        )


@dataclass(frozen=True)
class Moment:
    """The activity around one request. Times are in milliseconds from that request's due time."""

    requests: pd.DataFrame
    """The request and its neighbours, in order of due time.

    The columns include `due_ms`, `retrying_ms`, `started_ms` (NaN if unknown), `ended_ms`, `is_self` and `shared`.
    """
    batches: pd.DataFrame | None
    """The batches that its worker ran meanwhile, with the columns `start_ms`, `end_ms`, `members` and `is_own`."""


def around(trial: Trial, split: pd.DataFrame, row: int) -> Moment:
    requests = trial.requests
    due_s, end_s = float(requests.due_s[row]), float(requests.last_output_s[row])
    overlaps = (requests.ended_s > due_s) & (requests.due_s < end_s) & (requests.error != CANCELLED)
    others = requests.index[overlaps & (requests.index != row) & (requests.phase != RETRIED)]
    batches, shared = None, np.zeros(0, int)
    if trial.batches is not None and row in split.index:
        # Only durations are known, so half of the transport time is placed before the server and half after it.
        before_arrival_ms = split.retrying[row] + split.send_lag[row] + split.transport[row] / 2
        zero_s = trial.request_visits.arrived_s[row] - before_arrival_ms / 1000
        log = trial.batches
        during = log.index[(log.end_s > zero_s) & (log.start_s < zero_s + end_s - due_s)]
        pieces = trial.batch_members(during.min(), during.max() + 1) if len(during) else [(shared, shared)]
        numbers, rows = (np.concatenate(column) for column in zip(*pieces, strict=True))
        own = numbers[rows == row]
        shared = rows[np.isin(numbers, own)]
        near = log.loc[during, ["worker", "start_s", "end_s"]]
        near = near[near.worker.isin(log.worker[own])]
        batches = pd.DataFrame(
            {
                "start_ms": (near.start_s - zero_s) * 1000,
                "end_ms": (near.end_s - zero_s) * 1000,
                "members": trial.batch_sizes[near.index],
                "is_own": near.index.isin(own),
            }
        )
    # The requests that used the device longest explain its wait best. The rest are the nearest in time.
    in_batches_ms = (split.compute + split.padding).reindex(others).fillna(0)
    nearest = pd.DataFrame({"in_batches": -in_batches_ms, "gap": (requests.due_s[others] - due_s).abs()})
    longest = nearest.nsmallest(NEIGHBOURS // 2, ["in_batches", "gap"]).index
    chosen = requests.loc[[row, *longest, *nearest.drop(longest).nsmallest(NEIGHBOURS - len(longest), "gap").index]]
    own_split = split.reindex(chosen.index)
    waited_ms = own_split.send_lag + own_split.transport / 2 + own_split.fill_wait + own_split.busy_wait
    due_ms = (chosen.due_s - due_s) * 1000
    chosen = chosen.assign(
        due_ms=due_ms,
        started_ms=due_ms + (chosen.retrying_ms + waited_ms if batches is not None else chosen.ttft_ms),
        ended_ms=(chosen.last_output_s.where(chosen.ok, chosen.ended_s) - due_s) * 1000,
        is_self=chosen.index == row,
        shared=chosen.index.isin(shared),
    )
    return Moment(chosen.sort_values("due_ms"), batches)
