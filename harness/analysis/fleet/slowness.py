"""Whether a replica is slower than the others for the same work at the same load.

Its latency alone cannot tell: a healthy replica that gets more than its share is slow too. Each function of costs
gives a table with the `cost` of some requests, the time `at_s` of each, and a column for each thing that adds to it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from harness.analysis.fleet.load import Load
from harness.stats.factors import relative_factors
from harness.store.result import Slowness, SlownessMetric

SLOW = 1.2
"""A slow replica has at least this ratio."""
SURELY_SLOW = 1.1
"""The lower bound of its ratio is at least this."""
MIN_TTFT_GAP_MS = 20
NOT_TERMS = ["replica", "at_s", "cost"]


def is_slow(slowness: Slowness | None) -> bool:
    return bool(slowness and slowness.ratio >= SLOW and slowness.low >= SURELY_SLOW)


def slowness_from_requests(rounds: Sequence[pd.DataFrame]) -> dict[str, Slowness]:
    """Each round has the requests of every phase whose `replica` is known. Only those of one model are compared."""
    found: dict[str, Slowness] = {}
    for model in pd.concat(each.model for each in rounds).value_counts(ascending=True).index:
        found |= _of_model(rounds, model)
    return found


def slowness_from_costs(metric: SlownessMetric, costs: pd.DataFrame) -> dict[str, Slowness]:
    costs = costs[costs.cost > 0].dropna()
    if costs.empty:
        return {}
    groups, names = pd.factorize(costs.replica)
    factors = relative_factors(groups, costs.cost.to_numpy(float), costs.drop(columns=NOT_TERMS).to_numpy(float))
    return {names[number]: Slowness(metric, *factor) for number, factor in factors.items()}


def _of_model(rounds: Sequence[pd.DataFrame], model: str) -> dict[str, Slowness]:
    def costs_by(function: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
        tables = []
        for requests in (_with_work(each) for each in rounds if len(each)):
            own = [
                function(each).assign(replica=name).reindex(each.index[_counts(each, model)])
                for name, each in requests.groupby("replica")
            ]
            tables.append(pd.concat(own).sort_values("at_s"))
        return pd.concat(tables)

    found = slowness_from_costs("tpot", costs_by(_tpot_costs))
    if not found:
        return slowness_from_costs("latency", costs_by(_latency_costs))
    ttft_costs = costs_by(_ttft_costs)
    for name, slowness in slowness_from_costs("ttft", ttft_costs).items():
        gap_ms = ttft_costs.cost[ttft_costs.replica == name].median() * (1 - 1 / slowness.ratio)
        if is_slow(slowness) and gap_ms >= MIN_TTFT_GAP_MS and not is_slow(found.get(name)):
            found[name] = slowness
    return found


def _counts(requests: pd.DataFrame, model: str) -> "pd.Series[bool]":
    return requests.ok & (requests.phase == "measured") & (requests.model == model)


def _with_work(requests: pd.DataFrame) -> pd.DataFrame:
    context = requests.prompt_tokens.fillna(requests.requested_prompt_tokens).astype(float)
    context = context.fillna(context.mean()).fillna(0)
    prefilled = context - requests.cached_tokens.astype(float).fillna(0)
    return requests.assign(context=context, prefilled=prefilled.clip(0), tokens=requests.tokens.astype(float))


def _tpot_costs(own: pd.DataFrame) -> pd.DataFrame:
    """A token's time grows with the streams beside it, with their contexts, and with the prefills in between."""
    streams = own[own.last_output_s > own.first_output_s]
    spans_s = streams.first_output_s, streams.last_output_s
    begun = own.dropna(subset="first_output_s")
    costs = {
        "at_s": streams.sent_s,
        "cost": streams.tpot_ms,
        "beside": Load(*spans_s).mean(*spans_s),
        "context": Load(*spans_s, streams.context).mean(*spans_s),
        "prefilled": _sum_between(begun.first_output_s, begun.prefilled, *spans_s) / (streams.tokens - 1).clip(1),
    }
    return pd.DataFrame(costs)


def _ttft_costs(own: pd.DataFrame) -> pd.DataFrame:
    """Only the requests that found no other waiting count, since a queue says nothing of the replica's speed."""
    waiting = Load(own.sent_s, own.first_output_s.fillna(own.ended_s)).before(own.sent_s)
    costs = {
        "at_s": own.sent_s,
        "cost": 1000 * (own.first_output_s - own.sent_s).where(waiting == 0),
        "ahead": Load.in_flight(own).before(own.sent_s),
        "prefilled": own.prefilled,
    }
    return pd.DataFrame(costs)


def _latency_costs(own: pd.DataFrame) -> pd.DataFrame:
    """A whole reply waits for those ahead of it. If it is generated, those that come after it slow its steps too."""
    in_flight = Load.in_flight(own)
    own = own[own.ok]
    tokens = own.tokens.fillna(1)
    later_prompts = _sum_between(own.sent_s, own.prefilled, own.sent_s, own.ended_s)
    costs = {
        "at_s": own.sent_s,
        "cost": own.last_output_s - own.sent_s,
        "prefilled": own.prefilled,
        "ahead": in_flight.before(own.sent_s),
        "tokens": tokens,
        "tokens_beside": (tokens - 1) * in_flight.mean(own.sent_s, own.ended_s),
        "later_prompts": np.where(tokens > 1, later_prompts, 0),
    }
    return pd.DataFrame(costs)


def _sum_between(
    at_s: "pd.Series[float]", amounts: "pd.Series[float]", after_s: "pd.Series[float]", until_s: "pd.Series[float]"
) -> np.ndarray:
    order = np.argsort(at_s.to_numpy(float))
    totals = np.append(0, amounts.to_numpy(float)[order].cumsum())
    first, end = np.searchsorted(at_s.to_numpy(float)[order], np.array([after_s, until_s], float), "right")
    return np.asarray(totals[end] - totals[first])
