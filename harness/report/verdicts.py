"""The answer to what was asked, in sentences: a verdict, a capacity, or the best target."""

from collections import Counter
from collections.abc import Iterator, Sequence

from harness.report import differences, sweep, tuning
from harness.report.text import MISSING, Table, number, percent, percentile, ratio
from harness.store.records import Manifest
from harness.store.summary import (
    BUDGET,
    FINISHES,
    GENERATOR,
    MAX_RATE,
    SATURATION,
    UNFINISHED,
    Capacity,
    Check,
    Probe,
    Ranking,
    Summary,
    Verdict,
    in_words,
)
from harness.values import span


def verdict_line(summary: Summary) -> str | None:
    if not summary.verdict:
        return None
    codes = {problem.code for result in summary.results for problem in result.problems}
    is_noisy = summary.verdict != "pass" and bool(codes & {"busy_host", "another_run"})
    if summary.verdict == "fail" and (sentences := _failed_gate(summary)):
        return " ".join(["FAIL:", *sentences, *["The machine was also busy with other work."] * is_noisy])
    return _verdict_text(summary, summary.verdict) + "; the machine was busy with other work" * is_noisy


def _failed_gate(summary: Summary) -> list[str]:
    """Sentences that give the size of the change, where it arose and what differs. An SLO's failure has none."""
    failed = [check for check in summary.checks if check.verdict == "fail"]
    gated = [check for check in failed if check.unit in ("ratio", "points") and check.value is not None]
    if not gated:
        return []
    check = gated[0]
    where = f" on {check.profile}" * (len({each.profile for each in summary.checks}) > 1)
    before, after = (figure(value, _own_unit(check)) for value in (check.baseline_value, check.candidate_value))
    change = f"{check.metric}{where} changed by {figure(check.value, check.unit)}, from {before} to {after}"
    others = dict.fromkeys(in_words(each.rule) for each in failed if each.rule != check.rule)
    return [
        f"{change}, beyond the tolerance {check.rule}.",
        *differences.failure_cause(check, summary),
        *[f"Also failed: {', '.join(others)}."] * bool(others),
    ]


def _verdict_text(summary: Summary, verdict: Verdict) -> str:
    word, counts = verdict.upper(), Counter(check.verdict for check in summary.checks)
    if verdict == "invalid":
        if any(check.rule == FINISHES for check in summary.checks):
            return f"{word}: the run ended early, so nothing passes"
        return f"{word}: the measurement cannot be trusted, so nothing was proven"
    if summary.sweep:
        return f"{word}: no point met the SLO"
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
    if summary.sweep:
        return sweep.answers(summary.sweep)
    rankings = [
        each
        for ranking in summary.rankings
        for each in (ranking_sentence(ranking, summary), *_order_sentences(ranking))
    ]
    return [*map(_capacity_sentence, summary.capacity), *rankings, *map(_probe_sentence, summary.probes)]


def design_notes(summary: Summary) -> list[str]:
    """How the time was spent, and what the confidence intervals cover."""
    if not (design := summary.design) or not (summary.checks or summary.comparisons or summary.capacity):
        return []
    turns = f", in which the targets took turns over {design.slices} slices" * bool(design.slices)
    starts = f", with {design.starts} server start{'s' * (design.starts > 1)}" * bool(design.starts)
    causes = {"decided": " It stopped once the answer was known.", "budget": " It stopped at its --budget."}
    load = f"The run spent {span(design.load_s)} under load{turns}{starts}.{causes.get(design.stopped_by or '', '')}"
    return [" ".join([load] * bool(design.load_s) + design.caveats)]


def sides(manifest: Manifest) -> list[str]:
    labels = [target.label for target in manifest.targets]
    return [f"The candidate is {labels[1]}, and the baseline {labels[0]}"] if manifest.design.tolerances else []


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
            value_of(check),
            interval(check),
            check.verdict,
        ]
        for name, check in zip(check_names(checks), checks, strict=True)
    ]
    value = "change" if all(check.unit in ("ratio", "points", None) for check in checks) else "value"
    return Table(["rule", "baseline", "candidate", value, "interval", "verdict"], rows).without_empty_columns()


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
            number(point.output_tokens_per_s or None),
            *(percentile(point.latency_ms, name) for name in ("mean", "p50", "p99")),
            percentile(point.ttft_ms, "p99"),
            percentile(point.tpot_ms, "p50"),
            f"{point.requests.failed:,}",
            in_words(point.missed or "nothing"),
        ]
        for point in capacity.curve
    ]
    headers = [
        "rate\nreq/s",
        "served\nreq/s",
        "output\ntok/s",
        "latency\nmean ms",
        "latency\np50 ms",
        "latency\np99 ms",
    ]
    return Table([*headers, "TTFT\np99 ms", "TPOT\np50 ms", "failed", "missed"], rows).without_empty_columns()


def figure(value: float | None, unit: str | None) -> str:
    if value is None:
        return MISSING
    if unit in ("fraction", "points"):
        return f"{value * 100:+.2f} pt" if unit == "points" else f"{value * 100:.3g}%"
    return f"{value - 1:+.1%}" if unit == "ratio" else f"{number(value)}{' ms' if unit == 'ms' else '/s'}"


def value_of(check: Check) -> str:
    """A time has no value if its percentile falls on a failed request, which counts as slower than any other."""
    is_a_failure = check.value is None and check.verdict == "fail" and check.unit in ("ms", "ratio")
    return "failed requests" if is_a_failure else figure(check.value, check.unit)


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
        cause = "" if each.limited_by in (MAX_RATE, BUDGET) else f"; {limit} is {in_words(each.limited_by)}"
        return f"{subject}: {found}, {lowest}{cause}."
    if each.limited_by in (MAX_RATE, BUDGET):
        sentence = f"{subject} holds at least {rate}: the search ended at {each.limited_by}."
    elif each.verdict:
        sentence = f"{subject} holds the SLO up to {rate}; the limit is {in_words(each.limited_by)}."
        if each.estimated_rps and each.upper_rps:
            bracket = f"between {number(each.max_rps)} and {number(each.upper_rps)}"
            sentence += f" The true limit lies {bracket}, probably near {number(each.estimated_rps)}."
    else:
        sentence = f"{subject} reaches {SATURATION} at about {rate}."
    if each.headroom is None:
        return sentence
    launch = f"For {number(each.launch_rate_rps)} a second"
    at_least, at_most = ("at least ", "at most ") if each.at_least_rps else ("", "")
    if each.headroom >= 0:
        return f"{sentence} {launch}, that leaves {at_least}{percent(each.headroom)} headroom."
    return f"{sentence} {launch}, it takes {at_most}{each.replicas} replicas, if load splits evenly."


def ranking_sentence(each: Ranking, summary: Summary) -> str:
    margin = each.margin
    size = ""
    if margin and margin.ratio:
        bounds = f" (95% interval {ratio(margin.low)} to {ratio(margin.high)})" if margin.low and margin.high else ""
        size = f" The {each.metric} of {margin.candidate} is {ratio(margin.ratio)}× that of {margin.baseline}{bounds}."
    if each.winner:
        size = size or f" The others failed too many requests to have a {each.metric}."
        why = differences.explanation(margin, summary, is_slower=False) if margin else []
        return " ".join([f"Best on {each.profile}: {each.winner}.{size}", *why])
    if (
        len(each.groups) > 1
        and len(each.groups[0]) > 1
        and (each.reason or "").startswith(" and ".join(each.groups[0][:2]))
    ):
        return f"Joint best on {each.profile}: {each.reason}.{size}"
    return f"No clear winner on {each.profile}: {each.reason}.{size}"


def _order_sentences(each: Ranking) -> Iterator[str]:
    if len(each.order) > 2 and len(each.groups) > 1:
        order = ", then ".join(" ≈ ".join(group) for group in each.groups)
        ties = " (≈ joins targets that are within the noise)" * (len(each.groups) < len(each.order))
        yield f"By {each.metric}, from best to worst: {order}{ties}."
    metrics: dict[str, list[str]] = {}
    for metric, labels in each.leaders.items():
        metrics.setdefault(" ≈ ".join(labels), []).append(metric)
    if len(each.leaders) > 1 or each.leaders.keys() - {each.metric}:
        yield "Leaders: " + "; ".join(f"{labels} on {' and '.join(own)}" for labels, own in metrics.items()) + "."


def _probe_sentence(each: Probe) -> str:
    so_far = ", in a probe that was cut short" * each.partial
    peak = f"{number(each.peak_rps)} requests a second with {each.concurrency} in flight"
    return f"{each.target} on {each.profile} reached {peak}{so_far}."
