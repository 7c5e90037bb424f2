"""The answer to what was asked, in sentences: a verdict, a capacity, or the best target."""

from collections import Counter
from collections.abc import Sequence

from harness.report import tuning
from harness.report.text import MISSING, Table, number, percent, percentile, ratio
from harness.store.records import Manifest
from harness.store.summary import (
    FINISHES,
    GENERATOR,
    MAX_RATE,
    SATURATION,
    UNFINISHED,
    Capacity,
    Check,
    Ranking,
    Summary,
    Verdict,
    in_words,
)


def verdict_line(summary: Summary) -> str | None:
    if not summary.verdict:
        return None
    codes = {problem.code for result in summary.results for problem in result.problems}
    is_noisy = summary.verdict != "pass" and bool(codes & {"busy_host", "another_run"})
    return _verdict_text(summary, summary.verdict) + "; the machine was busy with other work" * is_noisy


def _verdict_text(summary: Summary, verdict: Verdict) -> str:
    word, counts = verdict.upper(), Counter(check.verdict for check in summary.checks)
    if verdict == "invalid":
        if any(check.rule == FINISHES for check in summary.checks):
            return f"{word}: the run ended early, so nothing passes"
        return f"{word}: the measurement cannot be trusted, so nothing was proven"
    if summary.tuning:
        return f"{word}: {'a' if summary.tuning.best else 'no'} setting was shown live to meet the SLO"
    if summary.capacity:
        found = sum(bool(each.max_rps) for each in summary.capacity)
        return f"{word}: {found} of {len(summary.capacity)} searches confirmed a rate that meets the SLO"
    if verdict == "pass":
        return f"{word}: " + (f"all {counts['pass']} checks hold" if counts["pass"] > 1 else "the check holds")
    rules = dict.fromkeys(in_words(check.rule) for check in summary.checks if check.verdict == verdict)
    return f"{word}: {', '.join(rules)} ({counts[verdict]} of {len(summary.checks)} checks)"


def answers(summary: Summary) -> list[str]:
    """A sentence for each capacity, and for each profile's best target."""
    if summary.tuning:
        return [tuning.answer(summary)]
    return [*map(_capacity_sentence, summary.capacity), *map(_ranking_sentence, summary.rankings)]


def sides(manifest: Manifest) -> list[str]:
    labels = [target.label for target in manifest.targets]
    return [f"The candidate is {labels[1]}, and the baseline {labels[0]}"] if manifest.question.has_tolerances else []


def plain_answers(summary: Summary) -> list[str]:
    """A sentence for each result, for runs in which nothing was judged or compared."""
    sentences = []
    for each in summary.results:
        figures = [
            f"{name} {value} ms" for name in ("p50", "p99") if (value := percentile(each.latency_ms, name)) != MISSING
        ]
        served = f"{each.target} served {number(each.throughput_rps)} requests a second on {each.profile}."
        failed = f"{each.requests.failed:,} of {each.requests.scheduled:,} requests failed."
        latency = f"Latency: {', '.join(figures)}. " if figures else ""
        sentences.append(f"{served} {latency}{failed}")
    return sentences


def checks_table(checks: Sequence[Check]) -> Table:
    rows = [
        [
            name,
            figure(check.baseline_value, _own_unit(check)),
            figure(check.candidate_value, _own_unit(check)),
            figure(check.value, check.unit),
            interval(check),
            check.verdict,
        ]
        for name, check in zip(check_names(checks), checks, strict=True)
    ]
    value = "change" if all(check.unit in ("ratio", "points", None) for check in checks) else "value"
    typical = ["baseline's\ntypical round", "candidate's\ntypical round"]
    return Table(["rule", *typical, value, "interval", "verdict"], rows).without_empty_columns()


def check_reasons(summary: Summary) -> list[str]:
    checks = summary.checks
    names: dict[str, list[str]] = {}
    for name, check in zip(check_names(checks), checks, strict=True):
        if check.reason:
            names.setdefault(check.reason, []).append(name)
    return [f"{', '.join(each)}: {reason}" for reason, each in names.items()] + summary.not_gated


def check_names(checks: Sequence[Check]) -> list[str]:
    """Name each check by its rule, prefixed with its target and profile where those differ between checks."""
    differing = [key for key in ("target", "profile") if len({getattr(check, key) for check in checks}) > 1]
    return [" ".join([*(getattr(check, key) for key in differing), in_words(check.rule)]) for check in checks]


def curve_table(capacity: Capacity) -> Table:
    rows = [
        [
            f"{point.rate_rps:g}" + (f" × {point.rounds} rounds" if point.stage == "confirmation" else ""),
            number(point.throughput_rps),
            *(percentile(point.latency_ms, name) for name in ("mean", "p50", "p99")),
            percentile(point.ttft_ms, "p99"),
            f"{point.requests.failed:,}",
            in_words(point.missed or "nothing"),
        ]
        for point in capacity.curve
    ]
    headers = ["rate\nreq/s", "served\nreq/s", "latency\nmean ms", "latency\np50 ms", "latency\np99 ms", "TTFT\np99 ms"]
    return Table([*headers, "failed", "missed"], rows).without_empty_columns()


def figure(value: float | None, unit: str | None) -> str:
    if value is None:
        return MISSING
    if unit in ("fraction", "points"):
        return f"{value * 100:+.2f} pt" if unit == "points" else f"{value * 100:.3g}%"
    return f"{value - 1:+.1%}" if unit == "ratio" else f"{number(value)}{' ms' if unit == 'ms' else '/s'}"


def interval(check: Check) -> str:
    low, high = figure(check.low, check.unit), figure(check.high, check.unit)
    if MISSING in (low, high):
        return MISSING if low == high else f"over {low}" if high == MISSING else f"under {high}"
    return f"{low.removesuffix(' ms').removesuffix(' pt').removesuffix('/s')} to {high}"


def _own_unit(check: Check) -> str:
    return {"error_rate": "fraction", "throughput": "per_s"}.get((check.metric or "").partition("[")[0], "ms")


def _capacity_sentence(each: Capacity) -> str:
    subject, rate = f"{each.target} on {each.profile}", f"{number(each.max_rps or each.at_least_rps)} requests a second"
    if each.limited_by == GENERATOR:
        reached = f"It holds at least {rate}" if each.at_least_rps else "No rate was confirmed"
        return f"{subject}: the load generator saturated first, so capacity is unknown. {reached}: add --workers."
    if each.limited_by == UNFINISHED:
        met = [point.rate_rps for point in each.curve if not point.missed]
        so_far = f" The highest met so far, but not confirmed, was {max(met):g} a second." if met else ""
        return f"{subject}: the search was stopped before its end.{so_far}"
    if not each.max_rps:
        tried = [point for point in each.curve if point.stage == "confirmation"] or each.curve
        lowest = f"down to {tried[0].rate_rps:g} a second"
        found = (
            "no rate was confirmed" if tried is not each.curve or each.verdict == "inconclusive" else "no rate was met"
        )
        limit = "in doubt" if each.verdict == "inconclusive" and tried is not each.curve else "the limit"
        cause = "" if each.limited_by == MAX_RATE else f"; {limit} is {in_words(each.limited_by)}"
        return f"{subject}: {found}, {lowest}{cause}."
    if each.limited_by == MAX_RATE:
        sentence = f"{subject} holds at least {rate}: the search ended at {MAX_RATE}."
    elif each.verdict:
        sentence = f"{subject} holds the SLO up to {rate}; the limit is {in_words(each.limited_by)}."
    else:
        sentence = f"{subject} reaches {SATURATION} at about {rate}."
    if each.headroom is None:
        return sentence
    launch = f"For {number(each.launch_rate_rps)} a second"
    at_least, at_most = ("at least ", "at most ") if each.at_least_rps else ("", "")
    if each.headroom >= 0:
        return f"{sentence} {launch}, that leaves {at_least}{percent(each.headroom)} headroom."
    return f"{sentence} {launch}, it takes {at_most}{each.replicas} replicas, if load splits evenly."


def _ranking_sentence(each: Ranking) -> str:
    margin = each.margin
    size = ""
    if margin and margin.ratio:
        bounds = f" (95% interval {ratio(margin.low)} to {ratio(margin.high)})" if margin.low and margin.high else ""
        size = f" The {each.metric} of {margin.candidate} is {ratio(margin.ratio)}× that of {margin.baseline}{bounds}."
    if each.winner:
        size = size or f" The others failed too many requests to have a {each.metric}."
        return f"Best on {each.profile}: {each.winner}.{size}"
    return f"No clear winner on {each.profile}: {each.reason}.{size}"
