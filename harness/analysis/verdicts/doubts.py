"""Why a figure that lies within its limit may still not pass: the replies were not the work that was asked for."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric
from harness.analysis.overload import is_throttled
from harness.analysis.reply_problems import LENGTH_SLACK, forced_share, truncated_at

SILENT_FRACTION = 0.01
"""The share of replies with no output that a mean or a rate can bear."""
LEAST_OUTPUT, LEAST_PROMPT = 0.95, 0.7
"""The shares of another side's tokens below which a side did less work. Tokenizers count prompts differently."""
CACHE_GAIN, CACHED_FRACTION = 0.8, 0.05


def withheld_doubts(metrics: Sequence[Metric], trials: Sequence[Digest]) -> Iterator[str]:
    for metric in metrics:
        if any(metric.name in trial.withheld for trial in trials):
            yield f"the replies do not show {metric.name} closely enough to judge it"


def shortfall_in_work(side: Sequence[Digest], other: Sequence[Digest]) -> str | None:
    """How one side did less than another with the same requests, if it did."""
    own, others = (_share_of_asked(each, "tokens", "requested_output_tokens") for each in (side, other))
    if own < LEAST_OUTPUT * others:
        is_forced = any(trial.succeeded.is_length_forced.any() for trial in side)
        remedy = "though --ignore-eos was given" if is_forced else "which --ignore-eos may prevent"
        return f"its outputs were {1 - own / others:.0%} shorter, {remedy}"
    if np.isnan(own) and others > 0 and any(len(trial.succeeded) for trial in side):
        return "only the other side's replies show how many tokens they hold"
    own, others = (_share_of_asked(each, "prompt_tokens", "requested_prompt_tokens") for each in (side, other))
    if own < LEAST_PROMPT * min(1, others) and others > 0:
        return f"it read {1 - own / others:.0%} fewer prompt tokens"
    return None


def _share_of_asked(trials: Sequence[Digest], given: str, asked: str) -> float:
    totals = np.zeros(2)
    for trial in trials:
        counts = trial.succeeded[[given, asked]].to_numpy(float, na_value=np.nan)
        totals += np.nan_to_num(counts[~np.isnan(counts[:, 0])], nan=1).sum(axis=0)
    return float(totals[0] / totals[1]) if totals[1] else np.nan


def repeat_doubts(trials: Sequence[Digest]) -> Iterator[str]:
    """A repeated prompt is evidence only if the usage, or the times of new prompts, show that no cache helped."""
    if all(trial.info.first_repeat is None for trial in trials):
        return
    new, repeated = [], []
    for trial in trials:
        requests = trial.requests.sort_values("due_s")
        first = len(requests) if trial.info.first_repeat is None else trial.info.first_repeat
        new.append(requests.iloc[:first])
        repeated.append(requests.iloc[first:])
    before, after = pd.concat(new), pd.concat(repeated)
    if after.cached_tokens.notna().any() and after.cached_tokens.sum() <= CACHED_FRACTION * after.prompt_tokens.sum():
        return
    column = "ttft_ms" if after.ttft_ms.notna().any() else "latency_ms"
    if not after[column].median() >= CACHE_GAIN * before[column].median():
        yield "prompts were repeated, and a cache may have answered them: send each once, or turn the cache off"


def work_doubts(metric: Metric, limit: float, trials: Sequence[Digest]) -> Iterator[str]:
    """`limit` is the clause's or tolerance's, which for an error rate is the share of requests that may go wrong."""
    if not trials:
        return
    columns = ["ok", "chunks", "choices", "tokens", "is_length_forced", "prompt_tokens"]
    columns += ["requested_prompt_tokens", "requested_output_tokens"]
    measured = pd.concat([trial.measured[columns] for trial in trials], ignore_index=True)
    succeeded = measured[measured.ok]
    if metric.name == "error_rate":
        bearable = limit - (~measured.ok).mean()
    else:
        bearable = 1 - metric.percent / 100 if metric.percent else SILENT_FRACTION
    silent = int((succeeded.chunks == 0).sum())
    if silent and silent >= bearable * len(measured):
        yield f"{silent:,} of {len(measured):,} replies had no output"
    if forced_share(succeeded) < 1 - LENGTH_SLACK:
        yield "the replies were shorter than --ignore-eos forces, so the server did less work than was asked for"
    if ceiling := truncated_at(succeeded):
        yield f"the server cut prompts to {ceiling:,} tokens, so it did less work than was asked for"
    if any(map(is_throttled, trials)):
        yield "a quota held requests back, so the server did not get this load"
