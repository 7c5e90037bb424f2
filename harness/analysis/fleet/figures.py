"""Each replica's figures."""

import math
import re
from collections.abc import Iterator, Sequence

import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.estimates import mean_estimated_split
from harness.analysis.evidence import TAIL_FRACTION, Evidence
from harness.analysis.fleet import scraped
from harness.analysis.fleet.placed import PlacedRound, Pool, placed_rounds, pools_of
from harness.analysis.fleet.placement import names_replicas, told_by
from harness.analysis.fleet.presence import Span, absences, spans_without_metrics, spans_without_requests
from harness.analysis.fleet.slowness import slowness_from_costs, slowness_from_requests
from harness.analysis.join import PARTS
from harness.analysis.result import by_cause, counts_of, distribution, mean_split
from harness.analysis.scrapes import Source
from harness.servers.metrics_table import Field
from harness.store.result import Absence, Fleet, Problem, Replica, Result, Slowness

MIN_STEPS_OF_A_SIZE = 5


def add_replicas(result: Result, evidence: Evidence) -> None:
    first = evidence.rounds[0]
    if rounds := placed_rounds(evidence):
        placed = sum(len(each.measured) for each in rounds)
        placed_fraction = placed / max(1, sum(len(trial.measured) for trial in evidence.timed))
        result.fleet = Fleet(
            source=rounds[0].placement.source, placed_fraction=placed_fraction, router=first.info.router
        )
        replicas = _from_requests(rounds, evidence)
    elif replicas := _from_metrics(evidence.rounds):
        result.fleet = Fleet(source="metrics", placed_fraction=0, router=first.info.router)
    result.replicas = sorted(replicas, key=lambda each: _in_natural_order(each.name))
    named = told_by("header", first).names
    if named.nunique() > 1 and not names_replicas(named):
        cause = f"its replica header had {named.nunique():,} values in {named.count():,} replies"
        result.problems.append(Problem("replica_header_unused", f"{cause}, too many to name replicas"))


def _from_requests(rounds: Sequence[PlacedRound], evidence: Evidence) -> list[Replica]:
    measured = pd.concat([each.measured for each in rounds], ignore_index=True)
    slowest = _slowest(measured)
    pools = pools_of(rounds)
    pool_numbers = {name: number for number, pool in enumerate(pools) for name in pool.replicas}
    slowness: dict[str, Slowness] = {}
    for pool in (each for each in pools if len(each.replicas) > 1):
        slowness |= slowness_from_requests([pool.of(each.placed) for each in rounds])
    away = [pair for each in rounds for pair in _absences_by_requests(each, pools)]
    withheld = {name for each in rounds for name in each.trial.withheld}
    batches_by_round = list(map(_batches, rounds))
    batches = pd.concat(batches_by_round, ignore_index=True)
    steps = pd.concat(map(_plain_steps, rounds, batches_by_round), ignore_index=True)
    sources = [_sources_by_replica(each) for each in rounds]
    replicas = []
    for name, pool_number in pool_numbers.items():
        own = measured[measured.replica == name]
        succeeded = own[own.ok]
        replica = Replica(
            name=name,
            pool=pool_number,
            absences=[absence for whose, absence in away if whose == name],
            requests=counts_of(own),
            share=len(own) / max(1, len(measured)),
            tail_share=float((slowest.replica == name).mean()) if len(slowest) else None,
            errors=by_cause(own[~own.ok]),
            latency_ms=distribution([succeeded.latency_ms]),
            ttft_ms=distribution([succeeded.ttft_ms]),
            tpot_ms=None if "tpot" in withheld else distribution([succeeded.tpot_ms]),
            step_ms=_step_ms(steps[steps.replica == name]),
            slowness=slowness.get(name),
            example_request=str(own.id.iloc[0]) if len(own) and not rounds[0].placement.has_own_names else None,
        )
        scraped_rounds = [(each.trial, own[name]) for each, own in zip(rounds, sources, strict=True) if name in own]
        _add_mean_size(replica, batches["size"][batches.replica == name], scraped_rounds, evidence)
        _add_split(replica, _slowest(own), evidence)
        replicas.append(replica)
    return replicas


def _absences_by_requests(placed: PlacedRound, pools: Sequence[Pool]) -> Iterator[tuple[str, Absence]]:
    spans: list[Span] = []
    for pool in pools:
        requests = pool.of(placed.requests)
        for name in sorted(pool.replicas):
            spans += spans_without_requests(requests, name, len(pool.replicas))
    return absences(spans, placed.trial, placed.requests)


def _absences_by_metrics(trial: Digest) -> Iterator[tuple[str, Absence]]:
    sources = scraped.sources_by_name(trial)
    spans = [span for name, source in sources.items() for span in spans_without_metrics(trial, name, source)]
    return absences(spans, trial, trial.requests.assign(replica=None))


def _from_metrics(rounds: Sequence[Digest]) -> list[Replica]:
    by_name: dict[str, list[tuple[Digest, Source]]] = {}
    for trial in rounds:
        for name, source in scraped.sources_by_name(trial).items():
            by_name.setdefault(name, []).append((trial, source))
    if len(by_name) < 2:
        return []
    # Nothing says which model each replica serves, so with several, none is compared with another.
    has_one_model = all(trial.records.model.nunique() == 1 for trial in rounds)
    away = [pair for trial in rounds for pair in _absences_by_metrics(trial)]
    costs = list(_step_costs(by_name))
    slowness = {}
    if costs and has_one_model:
        in_order = pd.concat(costs).sort_values(["round", "at_s"])
        slowness = slowness_from_costs("step", in_order.drop(columns="round"))
    counts = {name: [scraped.figure("requests", *each) for each in own] for name, own in by_name.items()}
    totals = {name: sum(filter(None, own)) for name, own in counts.items() if None not in own}
    has_shares = len(totals) == len(by_name) and any(totals.values())
    replicas = []
    for number, (name, own) in enumerate(by_name.items()):
        replica = Replica(
            name=name,
            pool=0 if has_one_model else number,
            absences=[absence for whose, absence in away if whose == name],
            share=totals[name] / sum(totals.values()) if has_shares else None,
            mean_size=_scraped_mean("mean_size", own),
            mean_step_ms=_scraped_mean("step_ms", own),
            slowness=slowness.get(name),
        )
        replicas.append(replica)
    return replicas


def _step_costs(by_name: dict[str, list[tuple[Digest, Source]]]) -> Iterator[pd.DataFrame]:
    for name, own in by_name.items():
        for trial, source in own:
            if (costs := scraped.step_costs(trial, source)) is not None:
                yield costs.assign(replica=name, round=trial.info.round)


def _scraped_mean(field: Field, rounds: Sequence[tuple[Digest, Source]]) -> float | None:
    figures = [scraped.figure(field, trial, source) for trial, source in rounds]
    values = [each for each in figures if each is not None]
    return sum(values) / len(values) if values else None


def _sources_by_replica(placed: PlacedRound) -> dict[str, Source]:
    sources = scraped.sources_by_name(placed.trial)
    matches = scraped.matching_sources(placed.trial, sources, placed.requests.replica) if sources else {}
    return {name: sources[match] for name, match in matches.items()}


def _add_mean_size(
    replica: Replica, sizes: "pd.Series[int]", scraped_rounds: Sequence[tuple[Digest, Source]], evidence: Evidence
) -> None:
    """As for a whole target, its metrics come after a batch log and before an estimate."""
    counted = _scraped_mean("mean_size", scraped_rounds)
    if len(sizes) and not (counted and evidence.with_log.is_estimate):
        replica.mean_size = float(sizes.mean())
        replica.is_size_estimated = evidence.with_log.is_estimate
    else:
        replica.mean_size = counted


def _add_split(replica: Replica, slowest: pd.DataFrame, evidence: Evidence) -> None:
    if slowest.empty or slowest.compute.isna().mean() > 0.5:
        return
    if evidence.with_log.is_estimate:
        replica.estimated_tail_ms = mean_estimated_split(slowest)
    else:
        replica.tail_ms = mean_split(slowest[PARTS])


def _slowest(requests: pd.DataFrame) -> pd.DataFrame:
    succeeded = requests[requests.ok]
    return succeeded.nlargest(math.ceil(TAIL_FRACTION * len(succeeded)), "latency_ms")


def _batches(placed: PlacedRound) -> pd.DataFrame:
    """The `replica`, `size` and length in `ms` of each batch that began in the window, while replicas were known."""
    logged = placed.logged
    if logged.batches is None or logged.window_start_s is None:
        return pd.DataFrame(columns=["replica", "size", "ms", "prompt_tokens"])
    batches = logged.batches
    table = pd.DataFrame(
        {
            "replica": batches.worker.map(placed.replica_of_worker),
            "size": logged.batch_sizes,
            "ms": (batches.end_s - batches.start_s) * 1000,
            "prompt_tokens": batches.prompt_tokens,
        }
    )
    at_s = batches.start_s - logged.window_start_s
    return table[at_s.between(0, logged.info.timing.duration_s) & at_s.between(*placed.span_s)]


def _plain_steps(placed: PlacedRound, batches: pd.DataFrame) -> pd.DataFrame:
    """The same, without the steps that had a prefill, unless they all had."""
    rebuilt = placed.evidence.rebuilt
    if isinstance(rebuilt, list):
        steps = rebuilt[placed.number].steps
        steps = steps[steps.at_s.between(*placed.span_s)]
        return steps.assign(replica=steps.worker.map(placed.replica_of_worker))
    is_plain = batches.prompt_tokens == 0
    return batches[is_plain] if is_plain.any() else batches


def _step_ms(steps: pd.DataFrame) -> dict[int, float] | None:
    by_size = steps.groupby("size").ms.agg(["median", "count"])
    medians_ms = by_size["median"][by_size["count"] >= MIN_STEPS_OF_A_SIZE].astype(float)
    return dict(zip(medians_ms.index.tolist(), medians_ms.round(3).tolist(), strict=True)) or None


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)
