"""Merge one target's rounds on one profile into a result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

import numpy as np
import pandas as pd
from msgspec.structs import replace

from harness.analysis.batching import batch_statistics
from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.distributions import counts_of, distribution, summarised
from harness.analysis.evidence import Evidence
from harness.analysis.groups import By, group_names
from harness.analysis.join import PARTS
from harness.analysis.lateness import is_moved_by_late_sends
from harness.analysis.peak import overall_peak_rps, peak_problems
from harness.analysis.server_metrics import metrics_problems, reported_split, server_statistics
from harness.analysis.validity import result_problems
from harness.stats.intervals import finite
from harness.store.histogram import Histogram
from harness.store.result import Conversations, Cost, Distribution, Group, Problem, Recovery, Result, Split

TAIL_PERCENTS = {"p95": 95, "p99": 99, "p999": 99.9}
MERGED_COLUMNS = [
    *(
        "ok",
        "error",
        "error_message",
        "model",
        "length_class",
        "due_s",
        "first_output_s",
        "last_output_s",
        "latency_ms",
    ),
    *("chunks", "tokens", "prompt_tokens", "output_tokens", "requested_prompt_tokens", "requested_output_tokens"),
    *("cached_tokens", "server_queue_ms", "server_compute_ms"),
    *("choices", "hidden_tokens", "is_length_forced", "is_buffered", "was_resent", "ttft_ms", "turn"),
]


def merge(evidence: Evidence, probes: Sequence[Digest]) -> Result:
    rounds, info = evidence.timed, evidence.rounds[0].info
    measured = pd.concat([trial.measured[MERGED_COLUMNS] for trial in rounds], ignore_index=True)
    succeeded, failed = measured if measured.ok.all() else measured[measured.ok], measured[~measured.ok]
    completed = pd.concat([trial.completed_in_window[["tokens"]] for trial in rounds])
    seconds = sum(trial.info.measured_s for trial in rounds)
    problems = [*_problems_by_round(evidence.rounds), *result_problems(measured, len(completed), info)]
    problems += peak_problems(probes)
    batches = batch_statistics(evidence)
    if batches and batches.joined_fraction is not None and batches.joined_fraction < 1:
        share = f"{math.floor(batches.joined_fraction * 1000) / 1000:.1%}"
        cause = f"the batch log explains only {share} of the requests"
        problems.append(Problem("partial_join", f"{cause}, and the split is given only if they are like the rest"))
    withheld = {name for trial in rounds for name in trial.withheld}
    return Result(
        target=info.target,
        profile=info.profile,
        model=info.model,
        device=info.device,
        attention=" and ".join(sorted({trial.info.attention for trial in rounds if trial.info.attention})) or None,
        server=info.server or (info.scrapes.table.name if info.scrapes else None),
        loop="closed" if info.concurrency else "open",
        rate_rps=info.rate_rps,
        concurrency=info.concurrency,
        duration_s=round(seconds / len(rounds), 9),
        inputs_per_request=info.inputs_per_request,
        rounds=len(rounds),
        partial=any(trial.info.partial for trial in rounds),
        valid=not any(problem.invalidates for problem in problems),
        problems=problems,
        overloaded=mostly_overloaded(evidence.rounds),
        requests=counts_of(measured),
        errors={str(cause): count for cause, count in failed.error.value_counts().items()},
        error_samples={str(cause): text for cause, text in failed.groupby("error").error_message.first().items()},
        error_rate=len(failed) / len(measured) if len(measured) else None,
        offered_rps=len(measured) / seconds,
        throughput_rps=len(completed) / seconds,
        inputs_per_s=len(completed) * info.inputs_per_request / seconds,
        audio_s_per_s=len(completed) * info.audio_s / seconds if info.audio_s else None,
        peak_rps=overall_peak_rps(probes),
        output_tokens=int(succeeded.tokens.sum()) if succeeded.tokens.notna().all() else None,
        output_tokens_per_s=float(completed.tokens.sum()) / seconds if completed.tokens.notna().all() else None,
        latency_ms=_without_moved_tail("latency", rounds),
        ttft_ms=_without_moved_tail("ttft", rounds),
        tpot_ms=None if "tpot" in withheld else distribution(trial.succeeded.tpot_ms for trial in rounds),
        itl_ms=None if "itl" in withheld else summarised(Histogram.merged(trial.itl_histogram for trial in rounds)),
        send_lag_ms=distribution(trial.measured.send_lag_ms for trial in rounds),
        batches=batches or server_statistics(evidence.rounds, succeeded),
        typical_ms=_mean_split(evidence.typical[PARTS]),
        tail_ms=_mean_split(evidence.slowest[PARTS]),
        reported_tail_ms=reported_split(evidence.slowest),
        groups=list(_groups(rounds[0], measured)),
        spikes=[each for trial in evidence.rounds for each in recoveries(trial)],
        conversations=Conversations(int((measured.turn == 1).sum()), len(failed)) if measured.turn.any() else None,
    )


def prorate_throughput(result: Result, rounds: Sequence[Digest]) -> None:
    """Count each success by the share of its time that lay in the window.

    A closed loop's users finish in waves, so over a sweep's short windows a count of whole requests would jump.
    """
    requests = tokens = seconds = 0.0
    for trial in rounds:
        own, duration_s = trial.requests[trial.requests.ok], trial.info.timing.duration_s
        inside_s = own.last_output_s.clip(0, duration_s) - own.due_s.clip(0, duration_s)
        shares = inside_s / (own.last_output_s - own.due_s)
        requests, tokens, seconds = requests + shares.sum(), tokens + (shares * own.tokens).sum(), seconds + duration_s
    result.throughput_rps = float(requests / seconds)
    result.inputs_per_s = result.throughput_rps * result.inputs_per_request
    result.audio_s_per_s = (audio_s := rounds[0].info.audio_s) and result.throughput_rps * audio_s
    result.output_tokens_per_s = None if result.output_tokens_per_s is None else float(tokens / seconds)


def cost_of(result: Result, cost_per_hour: float | None) -> Cost | None:
    if not (cost_per_hour and result.throughput_rps):
        return None
    per_s, tokens_per_s = cost_per_hour / 3600, result.output_tokens_per_s
    return Cost(1e6 * per_s / tokens_per_s if tokens_per_s else None, 1000 * per_s / result.throughput_rps)


def _problems_by_round(rounds: Sequence[Digest]) -> Iterable[Problem]:
    """Yield the first problem of each code, with a message that lists the rounds in which it occurred."""
    by_code: dict[str, list[tuple[int, Problem]]] = {}
    # They are counted from 1, since a capacity's rounds have numbers that follow on from its search.
    for number, trial in enumerate(rounds, 1):
        for problem in (*trial.problems, *metrics_problems(trial)):
            by_code.setdefault(problem.code, []).append((number, problem))
    for (number, first), *others in by_code.values():
        also = f" (also in round {', '.join(str(other) for other, _ in others)})" if others else ""
        yield replace(first, message=f"in round {number}, {first.message}{also}") if len(rounds) > 1 else first


def _without_moved_tail(name: str, rounds: Sequence[Digest]) -> Distribution | None:
    """A percentile that the generator's own pauses are known to have moved is not given."""
    found = distribution(trial.succeeded[f"{name}_ms"] for trial in rounds)
    moved = {key: None for key, percent in TAIL_PERCENTS.items() if is_moved_by_late_sends(name, percent, rounds)}
    return found and replace(found, **moved)


def _mean_split(parts: pd.DataFrame) -> Split | None:
    return Split(*parts.mean().tolist()) if parts.compute.notna().any() else None


def _groups(first: Digest, measured: pd.DataFrame) -> Iterator[Group]:
    for by in get_args(By):
        column = group_names(by, measured, first.info)
        has_several = column.nunique() > 1 and not (by == "length" and column.equals(measured.model))
        if by == "length" and (measured[["requested_prompt_tokens", "requested_output_tokens"]].nunique() == 1).all():
            continue
        if has_several or (by == "turn" and measured.turn.any()):
            columns = measured[["ok", "latency_ms", "ttft_ms", "prompt_tokens", "cached_tokens"]]
            for name, requests in columns.groupby(column.astype(int) if by == "turn" else column):
                yield _group(by, str(name), requests)


def _group(by: By, name: str, requests: pd.DataFrame) -> Group:
    succeeded = requests[requests.ok]
    told = succeeded[["prompt_tokens", "cached_tokens"]].dropna().sum()
    return Group(
        by,
        name,
        counts_of(requests),
        distribution([succeeded.latency_ms]),
        distribution([succeeded.ttft_ms]),
        finite(succeeded.prompt_tokens.astype(float).mean()),
        float(told.cached_tokens / told.prompt_tokens) if told.prompt_tokens else None,
    )


CALM_FRACTION = 0.25
"""The baseline load is measured over this last fraction of the gap between two spikes."""


def recoveries(trial: Digest) -> Iterator[Recovery]:
    """Yield the recovery from each spike, which ends when the requests in flight are within noise of the baseline."""
    spikes, timing, requests = trial.info.spikes, trial.info.timing, trial.requests
    if not spikes or spikes.factor <= 1 or requests.empty:
        return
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
            failed=int((~hit.ok).sum()),
            recovery_s=float(calm_at_s[0] - end_s) if len(calm_at_s) else None,
            watched_s=float(until_s - end_s),
        )
