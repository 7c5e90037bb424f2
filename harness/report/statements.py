"""What a run found, as a list of sentences: a capacity, the best target, a cost curve or a plain result."""

from collections.abc import Iterator, Sequence

from harness.report import cache, curves, differences, replica_needs, sweep, tuning
from harness.report.text import MISSING, Detail, number, percentile, rate, ratio
from harness.store.summary import (
    BUDGET,
    GENERATOR,
    MAX_RATE,
    SATURATION,
    UNFINISHED,
    Capacity,
    CurvePoint,
    Ranking,
    Summary,
    in_words,
)
from harness.values import in_series


def of_summary(summary: Summary) -> list[str]:
    if summary.tuning:
        return tuning.answers(summary)
    if summary.sweep:
        return sweep.answers(summary.sweep)
    sentences: list[str] = []
    if curves.stand_alone(summary):
        wholes = [each for each in summary.curves if each.replica is None]
        sentences.append(" ".join(curves.description(each, curves.replicas_of(each, summary)) for each in wholes))
        for curve in wholes:
            sentences += curves.replica_sentences(curve, curves.replicas_of(curve, summary))
            sentences += curves.change_sentences(summary, curve.profile, curve.target)
    for capacity in summary.capacity:
        sentences += of_capacity(capacity)
    for loss in summary.one_lost:
        sentences += replica_needs.of_loss(loss, f"{loss.target} on {loss.profile}" if summary.results[1:] else "it")
    for ranking in summary.rankings:
        sentences += of_ranking(ranking, summary)
    for probe in summary.probes:
        so_far = ", in a probe that was cut short" if probe.partial else ""
        peak = f"{number(probe.peak_rps)} requests a second with {probe.concurrency} in flight"
        sentences.append(f"{probe.target} on {probe.profile} reached {peak}{so_far}.")
    return sentences


def of_results(summary: Summary) -> list[str]:
    """For runs in which nothing was judged or compared."""
    sentences = []
    for each in summary.results:
        sentences.append(f"{each.target} served {number(each.throughput_rps)} requests a second on {each.profile}.")
        times = {name: percentile(each.latency_ms, name) for name in ("p50", "p99")}
        figures = ", ".join(f"{name} {time} ms" for name, time in times.items() if time != MISSING)
        throttled = f", and {each.requests.throttled:,} were throttled as intended" if each.requests.throttled else ""
        failed = f"{each.requests.faults:,} of {each.requests.scheduled:,} requests failed{throttled}."
        sentences.append(f"Latency: {figures}. {failed}" if figures else failed)
    if len(summary.results) > 1:  # The table has them all.
        sentences[1:] = map(Detail, sentences[1:])
    return sentences


def was_met(point: CurvePoint) -> bool:
    return not point.missed and not point.unproven


def lengths_of(searches: Sequence[Capacity]) -> str:
    """The mean lengths in brackets, after a space. They are ranges if the searches differ, and empty if unknown."""
    sides = {
        "prompt": [each.mean_prompt_tokens for each in searches],
        "output": [each.mean_output_tokens for each in searches],
    }
    parts = []
    for side, means in sides.items():
        if known := [round(mean) for mean in means if mean]:
            ends = sorted({min(known), max(known)})
            parts.append(f"{' to '.join(f'{end:,}' for end in ends)} {side}")
    return f" (mean of {' and '.join(parts)} tokens)" if parts else ""


def of_capacity(each: Capacity) -> Iterator[str]:
    subject = f"{each.target} on {each.profile}{lengths_of([each])}"
    found = f"{rate(each.max_rps or each.at_least_rps)} requests a second"
    if load := each.conversations:
        turns = f"{number(load.requests_per_s)} turns a second, from {number(load.users)} users at once"
        found = f"{rate(each.max_rps or each.at_least_rps)} conversations a second ({turns})"
    if (each.fleet_size or 0) > 1:
        found += f" on {each.fleet_size} replicas"
    if each.tenant:
        found += f" from {each.tenant}, beside the other tenants at their own rates"
    if each.limited_by == GENERATOR:
        yield f"{subject}: the load generator saturated first, so capacity is unknown."
        held = f"It holds at least {found}" if each.at_least_rps else "No rate was confirmed"
        yield f"{held}: add --workers."
        return
    if each.limited_by == UNFINISHED:
        yield f"{subject}: the search was stopped before its end."
        if met_rps := [point.rate_rps for point in each.curve if was_met(point)]:
            yield f"The highest met so far, but not confirmed, was {max(met_rps):g} a second."
        return
    if not each.max_rps:
        confirmations = [point for point in each.curve if point.stage == "confirmation"]
        is_inconclusive = each.verdict == "inconclusive"
        found = "no rate was confirmed" if confirmations or is_inconclusive else "no rate was met"
        limit = "in doubt" if confirmations and is_inconclusive else "the limit"
        cause = "" if each.limited_by in (MAX_RATE, BUDGET) else f"; {limit} is {in_words(each.limited_by)}"
        yield f"{subject}: {found}, down to {(confirmations or each.curve)[0].rate_rps:g} a second{cause}."
        return
    if each.limited_by in (MAX_RATE, BUDGET):
        yield f"{subject} holds at least {found}: the search ended at {each.limited_by}."
    elif each.verdict:
        yield f"{subject} holds the SLO up to {found}; the limit is {in_words(each.limited_by)}."
        if each.estimated_rps and each.upper_rps:
            bracket = f"between {rate(each.max_rps)} and {rate(each.upper_rps)}"
            yield f"The true limit lies {bracket}, probably near {rate(each.estimated_rps)}."
        if each.predicted_rps:
            yield Detail(f"A limit of {rate(each.predicted_rps)} was predicted before the search.")
    else:
        yield f"{subject} reaches {SATURATION} at about {found}."
    yield from replica_needs.of_capacity(each)


def of_ranking(each: Ranking, summary: Summary) -> Iterator[str]:
    if each.winner:
        yield f"Best on {each.profile}: {each.winner}."
    else:
        yield f"{'Joint best' if each.is_shared else 'No clear winner'} on {each.profile}: {each.reason}."
    margin = each.margin
    if margin and margin.ratio:
        bounds = f" (95% interval {ratio(margin.low)} to {ratio(margin.high)})" if margin.low and margin.high else ""
        yield f"The {each.metric} of {margin.candidate} is {ratio(margin.ratio)}× that of {margin.baseline}{bounds}."
    elif each.winner:
        yield f"The others failed too many requests to have a {each.metric}."
    if each.metric.startswith("ttft"):
        yield "TTFT decides, as the leaders are within the noise on whole replies."
    if each.winner and margin:
        yield from cache.cause_sentences(margin, summary)
        # Curves are compared with the first one, so they explain only a margin between that target and another.
        first = next((curve.target for curve in curves.on_profile(summary, each.profile)), None)
        if first in each.order[:2]:
            other = each.order[1] if first == each.winner else each.winner
            yield from map(Detail, curves.change_sentences(summary, each.profile, other))
        yield from differences.part_sentences(margin, summary, is_slower=False)
        yield from map(Detail, differences.settings_sentences(margin.changed_settings))
    if len(each.order) > 2 and len(each.groups) > 1:
        order = ", then ".join(" ≈ ".join(group) for group in each.groups)
        ties = " (≈ joins targets that are within the noise)" if len(each.groups) < len(each.order) else ""
        yield f"By {each.metric}, from best to worst: {order}{ties}."
    metrics: dict[str, list[str]] = {}
    for metric, labels in each.leaders.items():
        metrics.setdefault(" ≈ ".join(labels), []).append(metric)
    if each.leaders.keys() - {each.metric}:
        leaders = "; ".join(f"{labels} on {in_series(own)}" for labels, own in metrics.items())
        yield f"Leaders: {leaders}." if len(metrics) > 1 else Detail(f"Leaders: {leaders}.")
