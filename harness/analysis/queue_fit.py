"""Fits the queue model to a hold of long streams, from the client's records alone."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from harness.analysis.conversations import whole_conversations
from harness.analysis.queue_model import LongRun, QueueModel, TimesMs, Traffic
from harness.stats.intervals import Sample
from harness.store.trial import Trial

LONG_LATENCY_S = 1
"""From this latency on, a hold is too long to repeat within minutes."""
MIN_CONVERSATIONS, MAX_REQUESTS = 10, 50_000
SMALL_ERROR, UNEXPLAINED_SHARE = 0.03, 0.5
"""The error of the replayed latencies must be below the first, or below this share of their spread under the load."""
SLOTS_GAIN = 0.8
"""The slots were all in use if that assumption cuts the error of the replayed TTFTs to this fraction."""


@dataclass(frozen=True)
class QueueFit:
    model: QueueModel
    """It has a limit of slots only if the hold reached one."""
    most_streams: int
    replayed_ms: pd.DataFrame
    """What the model makes of the hold's own arrivals and lengths, by record row."""
    conversations: Traffic
    """Those that the hold played to their end. A request's origin is its record row."""
    rate_rps: float
    gap_cv: float

    @cached_property
    def long_run(self) -> LongRun:
        return self.model.long_run(self.conversations, self.rate_rps, self.gap_cv)

    @cached_property
    def limited_run(self) -> LongRun:
        """The same, if the server's limit lay just beyond the most streams that the hold showed."""
        return self.model._replace(slots=self.most_streams).long_run(self.conversations, self.rate_rps, self.gap_cv)

    @cached_property
    def heavier_run(self) -> LongRun:
        """The long run, if the hold's lengths were by chance two standard errors below the traffic's."""
        traffic = self.conversations
        sums = [np.add.reduceat(each, traffic.first_turns) for each in (traffic.prompt_tokens, traffic.output_tokens)]
        error = max(each.std() / each.mean() for each in sums) / math.sqrt(len(traffic.first_turns))
        return self.model.long_run(traffic, (1 + 2 * error) * self.rate_rps, self.gap_cv)


def fit_queue(trial: Trial) -> QueueFit | None:
    """Return None unless the model explains this hold, which it cannot for whole replies or for several replicas."""
    info, succeeded = trial.info, trial.succeeded
    if info.gap_cv is None or not info.rate_rps or info.slices or len(trial.records) > MAX_REQUESTS:
        return None
    if not succeeded.latency_ms.mean() >= 1000 * LONG_LATENCY_S or succeeded.tpot_ms.count() < len(succeeded) / 2:
        return None
    streams = _streams(trial.requests)
    conversations = _conversations(streams, info.timing.duration_s)
    if len(conversations.first_turns) < MIN_CONVERSATIONS:
        return None
    most_streams = int(_running(streams)[1].max())
    model = _with_slots_and_overhead(_step_costs(streams), streams, most_streams)
    replayed_ms = pd.DataFrame(_replay(model, streams), streams.index)
    error = np.log(replayed_ms.latency / succeeded.latency_ms).pow(2).mean() ** 0.5
    if not error < max(SMALL_ERROR, UNEXPLAINED_SHARE * np.log(succeeded.tpot_ms).std()):
        return None
    return QueueFit(model, most_streams, replayed_ms, conversations, info.rate_rps, info.gap_cv)


def _streams(requests: pd.DataFrame) -> pd.DataFrame:
    """The requests that took part in steps. One that was dropped at the end of the load counts for what it got."""
    prompt_tokens = requests.prompt_tokens.fillna(requests.requested_prompt_tokens).astype(float).fillna(1)
    streams = requests.assign(
        prompt_tokens=(prompt_tokens - requests.cached_tokens.astype(float).fillna(0)).clip(1),
        tokens=requests.tokens.astype(float).where(requests.ok).fillna(requests.chunks).clip(1),
        last_output_s=requests.last_output_s.fillna(requests.ended_s),
    )
    return streams[streams.first_output_s.notna()].sort_values("first_output_s")


def _running(streams: pd.DataFrame) -> tuple[Sample, Sample]:
    """The times at which the number of running streams changes, and that number from each of them on."""
    times_s = np.r_[streams.last_output_s, streams.first_output_s]
    order = np.argsort(times_s, kind="stable")
    return times_s[order], np.repeat([-1.0, 1.0], len(streams))[order].cumsum()


def _step_costs(streams: pd.DataFrame) -> QueueModel:
    """A stream's TPOT follows from the streams that ran beside it, and the prompts that were prefilled meanwhile."""
    from scipy.optimize import nnls

    timed = streams[streams.tpot_ms > 0]
    times_s, running = _running(streams)
    stream_seconds = np.r_[0, (running[:-1] * np.diff(times_s)).cumsum()]
    spans_s = timed[["first_output_s", "last_output_s"]].to_numpy(float)
    beside = np.diff(np.interp(spans_s, times_s, stream_seconds))[:, 0] / np.diff(spans_s)[:, 0]
    prefilled = np.r_[0, streams.prompt_tokens.cumsum()][np.searchsorted(streams.first_output_s, spans_s, "right")]
    gaps = timed.tokens.to_numpy() - 1
    terms = np.column_stack([np.ones(len(timed)), beside, np.diff(prefilled)[:, 0] / gaps])
    weights = np.sqrt(gaps)  # A short stream's TPOT is noisier.
    step_s, stream_s, prompt_token_s = nnls(terms * weights[:, None], timed.tpot_ms.to_numpy() / 1000 * weights)[0]
    return QueueModel(max(step_s, 1e-9), stream_s, prompt_token_s)


def _with_slots_and_overhead(model: QueueModel, streams: pd.DataFrame, most_streams: int) -> QueueModel:
    limited = model._replace(slots=most_streams)
    lacks_ms = {each: streams.ttft_ms - _replay(each, streams)["ttft"] for each in (model, limited)}
    errors_ms = {each: (lack_ms - lack_ms.median()).abs().mean() for each, lack_ms in lacks_ms.items()}
    chosen = limited if errors_ms[limited] < SLOTS_GAIN * errors_ms[model] else model
    return chosen._replace(overhead_s=max(0, lacks_ms[chosen].median() / 1000))


def _replay(model: QueueModel, streams: pd.DataFrame) -> TimesMs:
    """Every turn is due when it really was."""
    return model.play(_traffic(streams, streams.due_s, np.zeros(len(streams), bool)))


def _conversations(streams: pd.DataFrame, duration_s: float) -> Traffic:
    whole = whole_conversations(streams, duration_s)
    is_later_turn = whole.conversation.duplicated().to_numpy()
    think_s = (whole.due_s - whole.ended_s.shift()).clip(0)
    return _traffic(whole, think_s, is_later_turn)


def _traffic(streams: pd.DataFrame, wait_s: "pd.Series[float]", is_later_turn: np.ndarray) -> Traffic:
    return Traffic(
        wait_s=np.asarray(wait_s, np.float64),
        is_later_turn=is_later_turn,
        prompt_tokens=np.asarray(streams.prompt_tokens, np.float64),
        output_tokens=np.asarray(streams.tokens, np.float64),
        origin=np.asarray(streams.index),
    )
