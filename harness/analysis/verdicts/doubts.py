"""Why a figure that lies within its limit may still not pass: the replies were not the work that was asked for."""

from collections.abc import Iterator, Sequence

import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric
from harness.analysis.overload import is_throttled
from harness.analysis.reply_problems import LENGTH_SLACK, forced_share, truncated_at

SILENT_FRACTION = 0.01
"""The share of replies with no output that a mean or a rate can bear."""


def withheld_doubts(metrics: Sequence[Metric], trials: Sequence[Digest]) -> Iterator[str]:
    for metric in metrics:
        if any(metric.name in trial.withheld for trial in trials):
            yield f"the replies do not show {metric.name} closely enough to judge it"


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
