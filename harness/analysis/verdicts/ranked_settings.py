"""Chooses the setting that `bench tune` recommends. Only live trials decide; predictions are shown beside them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import convert
from msgspec.structs import asdict

from harness.analysis.digest import Digest
from harness.analysis.metric import RATES, Metric
from harness.analysis.verdicts.clauses import block_samples
from harness.analysis.verdicts.health_checks import worst
from harness.analysis.verdicts.rules import Clause
from harness.stats.intervals import finite
from harness.store.manifest import Prediction, Simulation, StepCost
from harness.store.summary import Confirmed, Summary, Tuning, Verdict

Figures = dict[str, float | None]
SHOWN = (Metric("latency", 50), Metric("latency", 95))
PREFERENCE: tuple[Verdict, ...] = ("pass", "inconclusive", "invalid", "fail")


def figures_of(metrics: Iterable[Metric], trials: Sequence[Digest], clauses: Sequence[Clause]) -> Figures:
    """Compute each metric over the trials. A figure is None if it falls on a failed request or has no sample."""
    figures = {}
    for metric in dict.fromkeys(metrics):
        samples = [sample for trial in trials for sample in block_samples(metric, clauses, trial)]
        figures[str(metric)] = finite(metric.of(np.concatenate(samples)))
    return figures


def worst_figures(each_profile: Sequence[Figures]) -> Figures:
    merged: Figures = {}
    for name in dict.fromkeys(name for figures in each_profile for name in figures):
        values = [figures[name] for figures in each_profile if name in figures]
        known = [value for value in values if value is not None]
        best_is_highest = name.startswith(RATES)
        if None in values:
            merged[name] = None
        else:
            merged[name] = min(known) if best_is_highest else max(known)
    return merged


def margin_of(clauses: Sequence[Clause], figures: Figures) -> float:
    """The headroom of the tightest clause, as a fraction of its limit."""
    spare = []
    for clause in clauses:
        value = figures[str(clause.metric)]
        if value is None:
            spare.append(-math.inf)
        else:
            excess = value / clause.limit - 1
            spare.append(excess if clause.metric.higher_is_better else -excess)
    return min(spare, default=1)


def rank_settings(
    summary: Summary,
    simulation: Simulation,
    targets: Sequence[str],
    clauses: Mapping[str, Sequence[Clause]],
    rounds: Mapping[tuple[str, str], Sequence[Digest]],
) -> Tuning:
    """Rank the settings that ran live. `summary` must already hold the checks or capacities of each."""
    predictions = {each.target: each for each in simulation.predictions}
    confirmed = [_confirmed(summary, target, predictions.get(target), clauses, rounds) for target in targets]
    confirmed.sort(key=lambda each: (PREFERENCE.index(each.verdict), *by_figures(each)))
    # A setting that is better in every figure comes first even if its own verdict is still open.
    while better := _better_than_first(confirmed):
        confirmed.sort(key=lambda each: each is not better)
    # A setting that the generator could not saturate may be the true best.
    if any((each.at_least_rps or 0) > (confirmed[0].measured.get("max_rps") or math.inf) for each in summary.capacity):
        confirmed[0].verdict = "invalid"
    return Tuning(
        best=confirmed[0].target if confirmed[0].verdict == "pass" else None,
        simulated=len(predictions),
        simulation_s=simulation.simulation_s,
        confirmed=confirmed,
        simulated_frontier=frontier(simulation.predictions),
        cost=convert(asdict(simulation.cost), StepCost),
    )


def by_figures(setting: Confirmed) -> tuple[float, float, float]:
    """Sorts settings by what was measured, best first: the highest rate, the largest margin, the shortest tail."""
    margin = -math.inf if setting.margin is None else setting.margin
    return -(setting.measured.get("max_rps") or 0), -margin, setting.measured.get("latency.p95") or math.inf


def _better_than_first(confirmed: Sequence[Confirmed]) -> Confirmed | None:
    may_pass = (each for each in confirmed if each.verdict in ("pass", "inconclusive"))
    return next((each for each in may_pass if _beats(each, confirmed[0])), None)


def _beats(one: Confirmed, other: Confirmed) -> bool:
    """Whether one setting is better in some measured figure, and worse in none."""
    gains = []
    for name, value in other.measured.items():
        own = one.measured.get(name)
        if own is None or value is None:
            return False
        gains.append(own - value if name.startswith((*RATES, "max_rps")) else value - own)
    return bool(gains) and min(gains) >= 0 and max(gains) > 0


def frontier(predictions: Sequence[Prediction]) -> list[Prediction]:
    """The Pareto frontier of throughput and latency, in order of increasing latency."""
    points = []
    for each in predictions:
        tail_ms = each.figures.get("latency.p95")
        if tail_ms and each.margin is not None:
            points.append((tail_ms, each.rate_rps or each.figures["peak_rps"] or 0, each))
    kept = []
    highest_rps = 0.0
    for _, rps, each in sorted(points, key=lambda point: (round(point[0], 6), -point[1])):
        if rps > highest_rps * 1.01:
            kept.append(each)
            highest_rps = rps
    return kept


def _confirmed(
    summary: Summary,
    target: str,
    prediction: Prediction | None,
    clauses: Mapping[str, Sequence[Clause]],
    rounds: Mapping[tuple[str, str], Sequence[Digest]],
) -> Confirmed:
    ran = {profile: own for profile, own in clauses.items() if (target, profile) in rounds}
    each_profile = [
        figures_of([*SHOWN, *(each.metric for each in own)], rounds[target, profile], own)
        for profile, own in ran.items()
    ]
    measured = worst_figures(each_profile)
    # The times of an overloaded setting grow with the length of the simulation, so they are not given.
    predicted = dict(prediction.figures) if prediction and prediction.margin is not None else {}
    verdicts = [check.verdict for check in summary.checks if check.target == target]
    if capacities := [each for each in summary.capacity if each.target == target]:
        verdicts += [each.verdict for each in capacities if each.verdict]
        measured["max_rps"] = min(each.max_rps or 0 for each in capacities) or None
        predicted["max_rps"] = prediction.rate_rps if prediction and (prediction.margin or 0) > 0 else None
    verdicts += ["invalid" for result in summary.results if result.target == target and not result.valid]
    return Confirmed(
        target=target,
        predicted=predicted,
        measured=measured,
        margin=finite(min(map(margin_of, ran.values(), each_profile), default=math.nan)),
        verdict=worst(verdicts) or "inconclusive",
        extrapolated=bool(prediction and prediction.extrapolated),
    )
