"""Findings about requests that delay other requests."""

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.findings.symptom import Symptom, ms
from harness.analysis.join import time_behind_s
from harness.store.result import Result

HEAVY = 5
"""A request is heavy if its compute time is over this multiple of the lower quartile."""
STALL_GAPS, STALL_MS, LONG_PROMPT_TOKENS = 5, 20, 256
CHUNKS = 4
"""A chunked prefill may end up to this many equally long steps after the step that caused the longest gap."""
MAX_SAMPLED_STREAMS = 5000


def head_of_line(result: Result, evidence: Evidence) -> Symptom | None:
    """Light requests wait behind heavy ones for longer than their own compute time."""
    joined = evidence.joined
    if joined.empty:
        return None
    heavy_ms = HEAVY * joined.compute.quantile(0.25)
    is_heavy = joined.compute > heavy_ms
    if not is_heavy.any():
        return None
    light, blocked_ms = joined[~is_heavy], 0.0
    for number, trial in enumerate(evidence.rounds):
        own = light[light.trial == number].set_index("row")
        if trial.batches is not None and len(own):
            heavy_rows = (trial.split.compute > heavy_ms).reindex(trial.records.index, fill_value=False).to_numpy()
            carries_heavy = np.zeros(len(trial.batches), bool)
            for numbers, rows in trial.batch_members():
                carries_heavy[numbers[heavy_rows[rows]]] = True
            visits = trial.request_visits.loc[own.index]
            started_s = visits.arrived_s + (own.fill_wait + own.busy_wait) / 1000
            behind = trial.batches.loc[carries_heavy, ["worker", "start_s", "end_s"]]
            blocked_ms += time_behind_s(behind, visits.worker, visits.arrived_s, started_s).sum() * 1000 / len(light)
    own_ms, others_ms = light.compute.mean(), joined.compute[is_heavy].mean()
    if blocked_ms < own_ms or blocked_ms < 0.25 * light.latency_ms.mean():
        return None
    return Symptom(
        f"Requests that compute for {ms(own_ms)} wait {ms(blocked_ms)} on average behind the "
        f"{max(0.01, is_heavy.mean()):.0%} that compute for {ms(others_ms)}.",
        {"blocked_ms": blocked_ms, "light_compute_ms": own_ms, "heavy_compute_ms": others_ms},
    )


def prefill_stall(result: Result, evidence: Evidence) -> Symptom | None:
    """Long prefills stall other streams.

    This needs no telemetry: a stalled stream's longest gap ends at about the time a long prompt gets its first token.
    """
    if not (result.itl_ms and (usual_ms := result.itl_ms.p50)):
        return None
    most = MAX_SAMPLED_STREAMS // len(evidence.rounds) + 1
    streams = pd.concat([_stalls_ms(trial, usual_ms, most) for trial in evidence.rounds])
    stalled = streams.dropna()
    if stalled.size < max(5, 0.05 * streams.size):
        return None
    share = stalled.size / streams.size
    return Symptom(
        f"{share:.0%} of the streams stall for about {ms(stalled.median())} while another request's long prompt is in "
        f"prefill. The median gap between tokens is {ms(usual_ms)}.",
        {"stalled_fraction": share, "stall_ms": stalled.median(), "itl_p50_ms": usual_ms},
    )


def _stalls_ms(trial: Digest, usual_ms: float, most: int) -> "pd.Series[float]":
    """For an evenly spaced sample of streams, return the longest gap if a long prefill explains it, otherwise NaN."""
    requests, streams = trial.requests, trial.succeeded.tpot_ms.dropna()
    tokens = requests.prompt_tokens.fillna(requests.requested_prompt_tokens)
    is_long = (tokens >= LONG_PROMPT_TOKENS) & requests.first_output_s.notna()
    prompts = requests.loc[is_long, ["sent_s", "first_output_s"]]
    sent_s, first_s = prompts.sort_values("first_output_s").to_numpy().T
    stalls_ms = pd.Series(np.nan, streams.index[:: len(streams) // most + 1])
    for row, gaps_ms in trial.gaps_of(stalls_ms.index) if len(prompts) else ():
        if len(gaps_ms) and (gap_ms := gaps_ms.max()) >= max(STALL_MS, STALL_GAPS * usual_ms):
            end_s = requests.first_output_s[row] + gaps_ms[: gaps_ms.argmax() + 1].sum() / 1000
            slack_s = max(2, 0.1 * gap_ms) / 1000
            first, last = np.searchsorted(first_s, [end_s - slack_s, end_s + CHUNKS * gap_ms / 1000])
            if (sent_s[first:last] <= end_s - gap_ms / 1000 + slack_s).any():
                stalls_ms[row] = gap_ms
    return stalls_ms
