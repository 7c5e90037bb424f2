"""Merge one target's rounds on one profile into a result."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd
from msgspec.structs import replace

from harness.analysis.digest import Digest, mostly_overloaded
from harness.analysis.evidence import Evidence
from harness.analysis.groups import By, group_names, turn_bands
from harness.analysis.join import PARTS, busy_fractions
from harness.analysis.lateness import is_moved_by_late_sends
from harness.analysis.peak import overall_peak_rps, peak_problems
from harness.analysis.retries import is_limit_too_short, retries_of
from harness.analysis.server_metrics import metrics_problems, reported_split, server_statistics
from harness.analysis.throughput import served
from harness.analysis.timeline import recoveries
from harness.analysis.validity import result_problems
from harness.stats.intervals import finite
from harness.store.histogram import Histogram, exact_percentile
from harness.store.result import (
    BatchStatistics,
    Conversations,
    Cost,
    Counts,
    Distribution,
    Group,
    Problem,
    ReportedSplit,
    Result,
    Split,
)

MAX_TRIGGERS = 20
TAIL_PERCENTS = {"p95": 95, "p99": 99, "p999": 99.9}
GROUP_COLUMNS = ["ok", "is_meant_refusal", "latency_ms", "ttft_ms", "tpot_ms", "prompt_tokens", "cached_tokens"]
MERGED_COLUMNS = [
    *("ok", "error", "error_message", "model", "length_class", "due_s", "first_output_s", "latency_ms"),
    *("chunks", "tokens", "prompt_tokens", "output_tokens", "requested_prompt_tokens", "requested_output_tokens"),
    *("cached_tokens", "server_queue_ms", "server_compute_ms"),
    *("choices", "hidden_tokens", "is_length_forced", "is_buffered", "was_resent", "ttft_ms", "turn"),
    *("tenant", "is_meant_refusal", "tpot_ms"),
]


def merge(evidence: Evidence, probes: Sequence[Digest]) -> Result:
    rounds = evidence.timed
    info = evidence.rounds[0].info
    measured = _measured(rounds)
    succeeded = measured if measured.ok.all() else measured[measured.ok]
    seconds = sum(trial.info.measured_s for trial in rounds)
    problems = [*_problems_by_round(evidence.rounds), *result_problems(measured, sum(map(served, rounds)), info)]
    problems += peak_problems(probes)
    batches = batch_statistics(evidence)
    if batches and batches.joined_fraction is not None and batches.joined_fraction < 1:
        share = f"{math.floor(batches.joined_fraction * 1000) / 1000:.1%}"
        cause = f"the batch log explains only {share} of the requests"
        problems.append(Problem("partial_join", f"{cause}, and the split is given only if they are like the rest"))
    if 2 * sum(map(is_limit_too_short, evidence.rounds)) >= len(evidence.rounds):
        cause = "most users who gave up asked for more than the server gave within --give-up-after even at its fastest"
        remedy = "raise that limit, or shorten the requests"
        problems.append(Problem("limit_too_short", f"{cause}, so they are no sign of overload: {remedy}"))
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
        peak_rps=overall_peak_rps(probes),
        batches=batches or server_statistics(evidence.rounds, succeeded),
        **request_figures(evidence, measured),
    )


def request_figures(evidence: Evidence, measured: pd.DataFrame | None = None) -> dict[str, Any]:
    """The fields of a `Result` that describe its requests, and so can be given for one tenant."""
    rounds = evidence.timed
    info = evidence.rounds[0].info
    measured = _measured(rounds) if measured is None else measured
    succeeded = measured if measured.ok.all() else measured[measured.ok]
    failed = measured[~measured.ok]
    counts = counts_of(measured)
    samples = failed.sort_values("is_meant_refusal", kind="stable").groupby("error").error_message.first()
    completed = sum(map(served, rounds))
    tokens = sum(served(trial, trial.requests.tokens) for trial in rounds)
    seconds = sum(trial.info.measured_s for trial in rounds)
    withheld = {name for trial in rounds for name in trial.withheld}
    return {
        "requests": counts,
        "errors": by_cause(failed),
        "error_samples": {str(cause): text for cause, text in samples.items()},
        "throttled": by_cause(failed[failed.is_meant_refusal]),
        "error_rate": _ratio(counts.faults, counts.scheduled - counts.throttled),
        "offered_rps": len(measured) / seconds,
        "throughput_rps": completed / seconds,
        "inputs_per_s": completed * info.inputs_per_request / seconds,
        "audio_s_per_s": completed * info.audio_s / seconds if info.audio_s else None,
        "output_tokens": int(succeeded.tokens.sum()) if succeeded.tokens.notna().all() else None,
        "output_tokens_per_s": finite(tokens / seconds),
        "latency_ms": _without_moved_tail("latency", rounds),
        "ttft_ms": _without_moved_tail("ttft", rounds),
        "tpot_ms": None if "tpot" in withheld else distribution(trial.succeeded.tpot_ms for trial in rounds),
        "itl_ms": None if "itl" in withheld else _summarised(Histogram.merged(each.itl_histogram for each in rounds)),
        "send_lag_ms": distribution(trial.measured.send_lag_ms for trial in rounds),
        "typical_ms": mean_split(evidence.typical[PARTS]),
        "tail_ms": mean_split(evidence.slowest[PARTS]),
        "reported_tail_ms": _reported_split(evidence.slowest),
        "groups": list(_groups(rounds[0], measured.assign(tpot_ms=np.nan) if "tpot" in withheld else measured)),
        "spikes": [each for trial in evidence.rounds for each in recoveries(trial)],
        "conversations": Conversations(int((measured.turn == 1).sum()), len(failed)) if measured.turn.any() else None,
        "retries": retries_of(rounds),
    }


def batch_statistics(evidence: Evidence) -> BatchStatistics | None:
    """How well a target batched during the measured windows, by its batch log."""
    if not (logged := [trial for trial in evidence.rounds if trial.batches is not None]):
        return None
    if (batches := evidence.batches) is None:
        return BatchStatistics(joined_fraction=evidence.joined_fraction)
    sizes = batches.members
    decoding = batches[["generated_tokens", "idle_slots", "recomputed_tokens"]].dropna()
    decode_positions = (decoding.generated_tokens + decoding.idle_slots + decoding.recomputed_tokens).sum()
    padded_tokens = (batches.computed_tokens - batches.useful_tokens).dropna()
    depths = np.sort(evidence.queue_depths.depth)
    triggers = batches.trigger.value_counts().head(MAX_TRIGGERS)
    kv_used = batches.kv_used_fraction.dropna()
    graph_padding = batches.graph_padding_tokens.dropna()
    graph_tokens = graph_padding.sum() + batches.computed_tokens.sum()
    device_ms = batches.device_ms.dropna()
    busy = [busy_fractions(trial) for trial in logged]
    has_every_preemption = batches.preemptions.notna().any() and not any(trial.info.telemetry_gaps for trial in logged)
    return BatchStatistics(
        mean_size=float(sizes.mean()),
        median_size=float(sizes.median()),
        size_counts=dict(sorted(Counter(sizes.tolist()).items())),
        single_fraction=_mean(sizes == 1),
        triggers={str(name): count for name, count in triggers.items()} or None,
        full_fraction=_mean((batches.slots >= batches.max_size)[batches.max_size.notna()]),
        preferred_fraction=_mean(batches.preferred.dropna()),
        padding_ratio=_ratio(padded_tokens.sum(), batches.computed_tokens[padded_tokens.index].sum()),
        token_efficiency=_ratio(decoding.generated_tokens.sum(), decode_positions),
        queue_depth_p99=exact_percentile(depths, 99),
        queue_depth_mean=_mean(evidence.queue_depths.depth),
        queue_depth_max=float(depths[-1]) if len(depths) else None,
        queue_ms=_mean(evidence.joined.fill_wait + evidence.joined.busy_wait),
        compute_ms=_mean(evidence.joined.compute + evidence.joined.padding),
        kv_used_fraction=_mean(kv_used),
        kv_used_max_fraction=float(kv_used.max()) if len(kv_used) else None,
        busy_fraction=float(np.concatenate(busy).mean()) if all(busy) else None,
        joined_fraction=evidence.joined_fraction,
        preemptions=int(batches.preemptions.sum()) if has_every_preemption else None,
        graph_padding_ratio=_ratio(graph_padding.sum(), graph_tokens) if len(graph_padding) else None,
        device_time_fraction=_ratio(device_ms.sum() / 1000, (batches.end_s - batches.start_s)[device_ms.index].sum()),
    )


def mean_lengths(trials: Sequence[Digest]) -> tuple[float | None, float | None]:
    """The mean prompt and output tokens of the successes or, if there were none, those that were asked for."""
    measured = _measured(trials)
    succeeded = measured[measured.ok]
    if len(succeeded):
        columns = [succeeded.prompt_tokens.fillna(succeeded.requested_prompt_tokens), succeeded.tokens]
    else:
        columns = [measured.requested_prompt_tokens, measured.requested_output_tokens]
    prompt, output = (finite(each.astype(float).mean(skipna=False)) or None for each in columns)
    return prompt, output


def counts_of(requests: pd.DataFrame) -> Counts:
    ok = int(requests.ok.sum())
    throttled = int(requests.is_meant_refusal.sum())
    return Counts(scheduled=len(requests), ok=ok, failed=len(requests) - ok, throttled=throttled)


def distribution(rounds_ms: Iterable["pd.Series[float]"]) -> Distribution | None:
    return _summarised(Histogram.merged(Histogram(np.asarray(each.dropna(), float)) for each in rounds_ms))


def _summarised(histogram: Histogram) -> Distribution | None:
    if not histogram.count:
        return None
    p50, p90, p95, p99, p999 = (histogram.percentile_ms(percent) for percent in (50, 90, 95, 99, 99.9))
    return Distribution(histogram.sum_ms / histogram.count, p50, p90, p95, p99, p999, histogram.max_ms, histogram.count)


def cost_of(result: Result, cost_per_hour: float | None) -> Cost | None:
    if not (cost_per_hour and result.throughput_rps):
        return None
    per_s = cost_per_hour / 3600
    tokens_per_s = result.output_tokens_per_s
    per_million_tokens = 1e6 * per_s / tokens_per_s if tokens_per_s else None
    per_thousand_requests = 1000 * per_s / result.throughput_rps
    return Cost(per_million_tokens, per_thousand_requests)


def _measured(trials: Sequence[Digest]) -> pd.DataFrame:
    return pd.concat([trial.measured[MERGED_COLUMNS] for trial in trials], ignore_index=True)


def by_cause(failed: pd.DataFrame) -> dict[str, int]:
    return {str(cause): count for cause, count in failed.error.value_counts().items()}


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


def mean_split(parts: pd.DataFrame) -> Split | None:
    return Split(*parts.mean().tolist()) if parts.compute.notna().any() else None


def _reported_split(slowest: pd.DataFrame) -> ReportedSplit | None:
    """A reply gives the times of its own attempt."""
    split = reported_split(slowest.assign(latency_ms=slowest.latency_ms - slowest.retrying_ms))
    return split and replace(split, retrying=float(slowest.retrying_ms.mean()))


def _groups(first: Digest, measured: pd.DataFrame) -> Iterator[Group]:
    for by in get_args(By):
        column = group_names(by, measured, first.info)
        repeats_another = by == "length" and (column.equals(measured.model) or column.equals(measured.tenant))
        has_several = column.nunique() > 1 and not repeats_another
        if by == "length" and (measured[["requested_prompt_tokens", "requested_output_tokens"]].nunique() == 1).all():
            continue
        if has_several or (by == "turn" and measured.turn.any()) or (by == "tenant" and first.info.tenants):
            names = turn_bands(measured) if by == "turn" else column
            for name, requests in measured[GROUP_COLUMNS].groupby(names, observed=True):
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
        _ratio(told.cached_tokens, told.prompt_tokens),
        tpot_ms=distribution([succeeded.tpot_ms]),
    )


def _mean(values: "pd.Series[bool] | pd.Series[float]") -> float | None:
    return _ratio(values.sum(), len(values))


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None
