"""Why a figure that lies within its limit may still not pass: the replies were not the work that was asked for."""

import math
from collections.abc import Hashable, Iterator, Sequence

import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric, as_covered
from harness.analysis.overload import is_throttled
from harness.analysis.reply_problems import LENGTH_SLACK, share_given

SILENT_FRACTION = 0.01
"""The share of replies with no output that a mean or a rate can bear."""
LEAST_OUTPUT, LEAST_PROMPT = 0.95, 0.7
"""The shares of another side's tokens below which a side did less work. Tokenizers count prompts differently."""
CACHE_GAIN = 0.8
CACHED_FRACTION = 0.05


def withheld_doubts(metrics: Sequence[Metric], trials: Sequence[Digest]) -> Iterator[str]:
    for metric in metrics:
        if any(metric.name in trial.withheld for trial in trials):
            yield f"the replies do not show {metric.name} closely enough to judge it"


def shortfall_in_work(side: Sequence[Digest], other: Sequence[Digest]) -> str | None:
    """How one side did less than another with the same requests, if it did."""
    own = share_given(each.work_done.outputs for each in side)
    others = share_given(each.work_done.outputs for each in other)
    if own < LEAST_OUTPUT * others:
        is_forced = any(trial.work_done.forced_outputs.asked for trial in side)
        remedy = "though --ignore-eos was given" if is_forced else "which --ignore-eos may prevent"
        return f"its outputs were {1 - own / others:.0%} shorter, {remedy}"
    if math.isnan(own) and others > 0 and any(len(trial.succeeded) for trial in side):
        return "only the other side's replies show how many tokens they hold"
    own = share_given(each.work_done.prompts for each in side)
    others = share_given(each.work_done.prompts for each in other)
    if math.isnan(own) and others > 0 and any(len(trial.succeeded) for trial in side):
        return "only the other side's replies show how much of each prompt was read"
    if own < LEAST_PROMPT * min(1, others) and others > 0:
        return f"it read {1 - own / others:.0%} fewer prompt tokens"
    return None


def repeat_doubts(trials: Sequence[Digest]) -> Iterator[str]:
    """A repeated prompt is evidence only if the usage, or the times of new prompts, show that no cache helped."""
    if all(trial.info.first_repeat is None for trial in trials):
        return
    new = []
    repeated = []
    for trial in trials:
        requests = trial.requests.sort_values("due_s")
        first = len(requests) if trial.info.first_repeat is None else trial.info.first_repeat
        new.append(requests.iloc[:first])
        repeated.append(requests.iloc[first:])
    before = pd.concat(new)
    after = pd.concat(repeated)
    if after.cached_tokens.notna().any() and after.cached_tokens.sum() <= CACHED_FRACTION * after.prompt_tokens.sum():
        return
    column = "ttft_ms" if after.ttft_ms.notna().any() else "latency_ms"
    if not after[column].median() >= CACHE_GAIN * before[column].median():
        yield "prompts were repeated, and a cache may have answered them: send each once, or turn the cache off"


def work_doubts(metric: Metric, limit: float, trials: Sequence[Digest]) -> dict[Hashable, str]:
    """Each doubt, by its kind.

    `limit` is the clause's or tolerance's, which for an error rate is the share of requests that may go wrong.
    """
    doubts: dict[Hashable, str] = {}
    trials = as_covered([metric], trials)
    measured = sum(len(trial.measured) for trial in trials)
    silent = sum(trial.work_done.silent for trial in trials)
    bearable = (1 - metric.percent / 100 if metric.percent else SILENT_FRACTION) * measured
    if metric.name == "error_rate":
        bearable = limit * measured - sum(len(trial.measured) - len(trial.succeeded) for trial in trials)
    if silent and silent >= bearable:
        doubts["silent"] = f"{silent:,} of {measured:,} replies had no output"
    if share_given(trial.work_done.forced_outputs for trial in trials) < 1 - LENGTH_SLACK:
        doubts["short"] = "the replies were shorter than --ignore-eos forces, so the server did less work"
    if ceiling := max((trial.work_done.truncated_at or 0 for trial in trials), default=0):
        doubts["cut", ceiling] = f"the server cut prompts to {ceiling:,} tokens, so it did less work than was asked for"
    if any(map(is_throttled, trials)):
        doubts["quota"] = "a quota held requests back, so the server did not get this load"
    return doubts
