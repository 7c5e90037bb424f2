"""Fits the queue model to a hold of long streams, from the client's records alone. Each replica gets its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.conversations import by_conversation, whole_conversations
from harness.analysis.fleet.load import Load
from harness.analysis.fleet.placement import Placement
from harness.analysis.queue_fleet import FleetModel
from harness.analysis.queue_model import LongRun, QueueModel, TimesMs, Traffic
from harness.analysis.queue_routing import routing_of
from harness.stats.intervals import Sample
from harness.store.records import TrialInfo
from harness.store.trial import Trial

LONG_LATENCY_S = 1
"""From this latency on, a hold is too long to repeat within minutes."""
MIN_CONVERSATIONS = 10
MAX_REQUESTS = 50_000
SMALL_ERROR = 0.03
UNEXPLAINED_SHARE = 0.5
"""The replayed latencies' error must be below `SMALL_ERROR`, or below this share of their spread under the load."""
LIMIT_GAIN = 0.8
"""A limit came into play if assuming it cuts the error of the replayed TTFTs to this fraction."""
MIN_PLACED = 0.8
MAX_RUN_GROWTH = 4
KV_SHARE = 0.8
"""The streams that run at one moment may be longer than the mean, so only this share of the KV cache is counted on."""
TOKEN_BUDGETS = (256, 512, 1024, 2048, 4096, 8192)
MIN_OF_A_TENANT = 3
MIXED_CONVERSATIONS = 4000


class TenantPart(NamedTuple):
    conversations: NDArray[np.intp]
    """The numbers of the tenant's own, among those of a fit."""
    rate_rps: float
    """It leaves out the arrivals that were meant to be refused."""
    is_paced: bool
    """Whether its rate moves with the hold's."""


@dataclass(frozen=True)
class QueueFit:
    model: FleetModel
    """A replica has a limit of slots only if the hold reached one."""
    most_streams: int
    """The most that any one replica is known to have room for."""
    replayed_ms: pd.DataFrame
    """What the model makes of the hold's own arrivals and lengths, by record row."""
    conversations: Traffic
    """Those that the hold played to their end. A request's origin is its record row."""
    rate_rps: float
    gap_cv: float
    seed: int
    """Each hold has its own, so that the luck of their long runs averages out."""
    tenants: Sequence[TenantPart] = ()

    @property
    def utilisation(self) -> float:
        """The rate, as a fraction of the peak throughput with `most_streams`."""
        traffic, arrivals_per_s = self._traffic_at(self.rate_rps)
        return arrivals_per_s / self.model.limited_to(self.most_streams).peak_rps(traffic)

    def speed_of(self, replica: int) -> float:
        """The conversations a second that this replica completes with `most_streams`."""
        return self.model.limited_to(self.most_streams).replicas[replica].peak_rps(self.conversations)

    def peak_rps(self, model: FleetModel) -> float:
        """The rate at which that model is never idle. Tenants that keep their own rates take their part of it first."""
        if not self.tenants:
            return model.peak_rps(self.conversations)
        busy = [each.rate_rps / model.peak_rps(self.conversations.take(each.conversations)) for each in self.tenants]
        paced_busy = sum(share for share, each in zip(busy, self.tenants, strict=True) if each.is_paced)
        spare = max(0, 1 - (sum(busy) - paced_busy))
        return self.rate_rps * spare / paced_busy if paced_busy else math.inf

    def conversation_of(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """The number of the conversation that each of these records belongs to."""
        numbers = pd.Series(np.isnan(self.conversations.think_s).cumsum(), self.conversations.origin)
        return np.asarray(numbers[rows])

    @cached_property
    def long_run(self) -> LongRun:
        return self.run(self.model, self.rate_rps)

    @cached_property
    def limited_run(self) -> LongRun:
        """The same, if the server's limit lay just beyond `most_streams`."""
        limited = self.model.limited_to(self.most_streams)
        if limited.replicas == self.model.replicas:
            return self.long_run
        return self.run(limited, self.rate_rps)

    @cached_property
    def heavier_run(self) -> LongRun:
        """The long run, if the hold's lengths were by chance two standard errors below the traffic's."""
        traffic = self.conversations
        sums = [np.add.reduceat(each, traffic.first_turns) for each in (traffic.prompt_tokens, traffic.output_tokens)]
        error = max(each.std() / each.mean() for each in sums) / math.sqrt(len(traffic.first_turns))
        return self.run(self.model, self.rate_rps, load=1 + 2 * error)

    def run(self, model: FleetModel, rate_rps: float, load: float = 1) -> LongRun:
        """The turns of a conversation share their luck, so it takes more of them to average it out.

        `load` multiplies the rate of every tenant.
        """
        traffic, arrivals_per_s = self._traffic_at(rate_rps)
        turns = min(MAX_RUN_GROWTH, len(self.conversations.origin) / len(self.conversations.first_turns))
        return model.long_run(traffic, load * arrivals_per_s, self.gap_cv, self.seed, growth=turns)

    def _traffic_at(self, rate_rps: float) -> tuple[Traffic, float]:
        """Also return its arrivals a second. Tenants are mixed by their rates, and not by the luck of the hold."""
        if not self.tenants:
            return self.conversations, rate_rps
        rates_rps = [each.rate_rps * (rate_rps / self.rate_rps if each.is_paced else 1) for each in self.tenants]
        counts = [round(MIXED_CONVERSATIONS * each / sum(rates_rps)) for each in rates_rps]
        chosen = [np.resize(each.conversations, count) for each, count in zip(self.tenants, counts, strict=True)]
        return self.conversations.take(np.concatenate(chosen)), sum(rates_rps)


def fit_queue(trial: Trial, placement: Placement | None = None) -> QueueFit | None:
    """Return None unless the model explains this hold, which it cannot for whole replies."""
    info = trial.info
    succeeded = trial.succeeded
    if info.gap_cv is None or not info.rate_rps or info.slices or len(trial.records) > MAX_REQUESTS:
        return None
    if not succeeded.latency_ms.mean() >= 1000 * LONG_LATENCY_S or succeeded.tpot_ms.count() < len(succeeded) / 2:
        return None
    streams = _streams(trial.requests)
    if placement and placement.names[streams.index].notna().mean() < MIN_PLACED:
        return None
    streams = streams.assign(replica_number=_replica_numbers(streams, placement) if placement else 0)
    duration_s = info.timing.duration_s
    begun = streams[streams.due_s < duration_s]
    whole = whole_conversations(streams, duration_s)
    by_replica = [own for _, own in streams.groupby("replica_number")]
    fewest_timed = min(len(_timed(own, duration_s)) for own in by_replica)
    if min(whole.conversation.nunique(), fewest_timed) < MIN_CONVERSATIONS:
        return None
    tenants = list(_tenant_parts(trial, whole))
    if any(len(each.conversations) < MIN_OF_A_TENANT for each in tenants):
        return None
    conversations = _traffic(_as_long_as(begun, whole))
    models = [_model_of(own, duration_s) for own in by_replica]
    replays = [pd.DataFrame(_replay(model, own), own.index) for model, own in zip(models, by_replica, strict=True)]
    replayed_ms = pd.concat(replays)
    error = np.log(replayed_ms.latency / succeeded.latency_ms).pow(2).mean() ** 0.5
    # What sets one replica apart from another is explained by any model that has one of each.
    log_tpots = succeeded.tpot_ms.transform(np.log)
    spread = (log_tpots - log_tpots.groupby(streams.replica_number).transform("mean")).std()
    if not error < max(SMALL_ERROR, UNEXPLAINED_SHARE * spread):
        return None
    most_streams = max(map(_most_running, by_replica))
    if any(math.isinf(each.slots) for each in models):
        most_streams = max(most_streams, _room_by_bursts(info, streams, len(models)))
    fleet = FleetModel(models, routing_of(begun))
    seed = info.seed + info.round
    return QueueFit(fleet, most_streams, replayed_ms, conversations, info.rate_rps, info.gap_cv, seed, tenants)


def _replica_numbers(streams: pd.DataFrame, placement: Placement) -> "pd.Series[int]":
    """A stream that was not placed still loads some replica. It is given to the one that has waited longest for one."""
    arrivals = streams.sent_s.sort_values(kind="stable").index
    numbers, names = pd.factorize(placement.names[arrivals], sort=True)
    latest = np.full(len(names), -1)
    for position, number in enumerate(numbers.tolist()):
        numbers[position] = number if number >= 0 else latest.argmin()
        latest[numbers[position]] = position
    return pd.Series(numbers, arrivals)


def _model_of(streams: pd.DataFrame, duration_s: float) -> QueueModel:
    """`streams` are all those of one replica."""
    costs = _step_costs(_timed(streams, duration_s), streams)
    return _with_limits(costs, streams[streams.due_s < duration_s], _most_running(streams))


def _timed(streams: pd.DataFrame, duration_s: float) -> pd.DataFrame:
    """The requests of the cool-down may not all be known, so no stream that ran beside them is timed."""
    return streams[(streams.tpot_ms > 0) & (streams.last_output_s < duration_s)]


def _most_running(streams: pd.DataFrame) -> int:
    """A stream that ends just as another begins has made room for it."""
    order = np.argsort(np.r_[streams.last_output_s, streams.first_output_s], kind="stable")
    return int(np.repeat([-1, 1], len(streams))[order].cumsum().max())


def _tenant_parts(trial: Trial, whole: pd.DataFrame) -> Iterator[TenantPart]:
    owners = whole.tenant[~whole.conversation.duplicated()]
    for tenant in trial.info.tenants:
        refused = trial.requests.is_meant_refusal[trial.requests.tenant == tenant.name].mean()
        is_paced = trial.info.raised_tenant in (None, tenant.name)
        yield TenantPart(np.flatnonzero(owners == tenant.name), (tenant.rate_rps or 0) * (1 - refused), is_paced)


def _room_by_bursts(info: TrialInfo, streams: pd.DataFrame, replicas: int) -> int:
    """The prompts of bursts are short, so their streams show room for these only as far as the KV cache holds them."""
    if not (info.burst_streams and info.kv_tokens):
        return 0
    whole_prompts = streams.prompt_tokens + streams.cached_tokens.astype(float).fillna(0)
    held_tokens = _traffic(streams.assign(prompt_tokens=whole_prompts)).held_tokens
    return min(info.burst_streams // replicas, int(KV_SHARE * info.kv_tokens / held_tokens))


def _streams(requests: pd.DataFrame) -> pd.DataFrame:
    """The requests that took part in steps. One that was dropped at the end of the load counts for what it got."""
    prompt_tokens = requests.prompt_tokens.fillna(requests.requested_prompt_tokens).astype(float)
    computed = prompt_tokens - requests.cached_tokens.astype(float).fillna(0)
    # Only the end of its reply tells the length of a later turn's prompt.
    usual = computed.groupby(requests.turn.fillna(1)).transform("mean")
    streams = requests.assign(
        prompt_tokens=computed.fillna(usual).fillna(1).clip(1),
        tokens=requests.tokens.astype(float).where(requests.ok).fillna(requests.chunks).clip(1),
        last_output_s=requests.last_output_s.fillna(requests.ended_s),
    )
    return by_conversation(streams[streams.first_output_s.notna()])


def _as_long_as(begun: pd.DataFrame, whole: pd.DataFrame) -> pd.DataFrame:
    """More conversations began than ended, so their first turns show each tenant's mean lengths better."""

    def mean_lengths(streams: pd.DataFrame) -> pd.DataFrame:
        firsts = streams[~streams.conversation.duplicated()]
        return firsts.groupby(firsts.tenant.fillna(""))[["prompt_tokens", "tokens"]].mean()

    growth = (mean_lengths(begun) / mean_lengths(whole)).loc[whole.tenant.fillna("")].set_axis(whole.index)
    tokens = (growth.tokens * whole.tokens).round().clip(1)
    return whole.assign(prompt_tokens=growth.prompt_tokens * whole.prompt_tokens, tokens=tokens)


def _step_costs(timed: pd.DataFrame, streams: pd.DataFrame) -> QueueModel:
    """A stream's TPOT follows from the streams that ran beside it, and the prompts that were prefilled meanwhile."""
    from scipy.optimize import nnls

    spans_s = timed[["first_output_s", "last_output_s"]].to_numpy(float)
    beside = Load(streams.first_output_s, streams.last_output_s).mean(timed.first_output_s, timed.last_output_s)
    in_order = streams.sort_values("first_output_s")
    prefilled = np.r_[0, in_order.prompt_tokens.cumsum()][np.searchsorted(in_order.first_output_s, spans_s, "right")]
    gaps = timed.tokens.to_numpy() - 1
    terms = np.column_stack([np.ones(len(timed)), beside, np.diff(prefilled)[:, 0] / gaps])
    weights = np.sqrt(gaps)  # A short stream's TPOT is noisier.
    step_s, stream_s, prompt_token_s = nnls(terms * weights[:, None], timed.tpot_ms.to_numpy() / 1000 * weights)[0]
    return QueueModel(max(step_s, 1e-9), stream_s, prompt_token_s)


def _with_limits(model: QueueModel, streams: pd.DataFrame, most_streams: int) -> QueueModel:
    """Add the limits that the TTFTs show, and the part of them that the engine does not explain."""

    traffic = _traffic(streams)

    def lack_ms(tried: QueueModel) -> "pd.Series[float]":
        return streams.ttft_ms - _replayed_ttft_ms(tried, traffic)

    def error_ms(tried: QueueModel) -> float:
        lacks_ms = lack_ms(tried)
        return float((lacks_ms - lacks_ms.median()).abs().mean())

    def with_best(before: QueueModel, *others: QueueModel) -> QueueModel:
        best = min(others, key=error_ms)
        return best if error_ms(best) < LIMIT_GAIN * error_ms(before) else before

    model = with_best(model, model._replace(slots=most_streams))
    model = with_best(model, *(model._replace(token_budget=each) for each in TOKEN_BUDGETS))
    return model._replace(overhead_s=max(0, lack_ms(model).median() / 1000))


def _replay(model: QueueModel, streams: pd.DataFrame) -> TimesMs:
    """A turn waits for the answer before it, or its prefill would hold that answer up."""
    traffic = _traffic(streams)
    return model.play(traffic._replace(think_s=0 * traffic.think_s)) | {"ttft": _replayed_ttft_ms(model, traffic)}


def _replayed_ttft_ms(model: QueueModel, traffic: Traffic) -> Sample:
    """A TTFT depends on which prompts arrived together, so every turn is due exactly when it really was."""
    return model.play(traffic._replace(think_s=np.full(len(traffic.due_s), np.nan)))["ttft"]


def _traffic(streams: pd.DataFrame) -> Traffic:
    think_s = (streams.due_s - streams.ended_s.shift()).clip(0).where(streams.conversation.duplicated())
    return Traffic(
        due_s=np.asarray(streams.due_s, np.float64),
        think_s=np.asarray(think_s, np.float64),
        prompt_tokens=np.asarray(streams.prompt_tokens, np.float64),
        output_tokens=np.asarray(streams.tokens, np.float64),
        origin=np.asarray(streams.index),
    )
