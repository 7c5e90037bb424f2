"""Reports what `bench tune` found. Every simulated figure is labelled as simulated."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.analysis.metric import RATES, TIMES
from harness.analysis.verdicts.rules import parse_clause
from harness.report import checks
from harness.report.text import MISSING, Exhibit, Row, Table, number, percent, rate
from harness.store.manifest import Manifest, Prediction, TargetInfo
from harness.store.summary import Check, Confirmed, Summary, Tuning, in_words
from harness.values import in_series

BEYOND = "†"
MAX_ROWS = 12
MAX_RPS = "max_rps"
BEST_EFFORT = {
    "bucketed": " It has no buckets: send each range of lengths to a model of its own.",
    "adaptive": " It does not adapt its limit, so this is only the nearest fixed setting.",
}


class EquivalentConfig(NamedTuple):
    server: str
    lines: list[str]
    difference: str


def answers(summary: Summary) -> list[str]:
    assert summary.tuning
    first = summary.tuning.confirmed[0]
    tried = f"{summary.tuning.simulated:,} settings were simulated, and {len(summary.tuning.confirmed)} run live."
    if summary.tuning.unconfirmed:
        return [_as_it_is(first), _best_unconfirmed(summary.tuning.unconfirmed[0])]
    for each in summary.capacity:
        if each.at_least_rps and each.at_least_rps > (first.measured.get(MAX_RPS) or 0):
            tried += f" The load generator saturated after {each.target} held {rate(each.at_least_rps)} a second."
    return [*(_chosen(summary.tuning) if summary.tuning.best else [_nearest(first, summary)]), tried]


def _chosen(tuning: Tuning) -> list[str]:
    best = tuning.confirmed[0]
    outcome = f"met the SLO with {percent(best.margin)} to spare"
    if rate_rps := best.measured.get(MAX_RPS):
        outcome = f"held the SLO up to {rate(rate_rps)} requests a second"
    passed = sum(each.verdict == "pass" for each in tuning.confirmed)
    if passed > 1:
        outcome += f", the most of the {passed} that passed"
    elif len(tuning.confirmed) > 1:
        outcome += ", and no other was shown to"
    return [f"Use {best.target}.", f"Live, it {outcome}."]


def _nearest(nearest: Confirmed, summary: Summary) -> str:
    misses = [_miss(check) for check in summary.checks if check.verdict == "fail"]
    if not misses:
        gap = f" by {percent(-nearest.margin)}" if nearest.margin and nearest.margin < 0 else ""
        searches = [each for each in summary.capacity if each.target == nearest.target and each.verdict == "fail"]
        misses = [in_words(each.limited_by) + gap for each in searches]
    if misses:
        return f"No setting met the SLO. The nearest, {nearest.target}, missed {in_series(misses)}."
    return f"No setting was shown to meet the SLO. The nearest was {nearest.target}."


def _miss(check: Check) -> str:
    if check.value is not None and check.limit and not parse_clause(check.rule).is_met_by(check.value):
        return f"{check.rule} by {percent(abs(check.value / check.limit - 1))}"
    return in_words(check.rule)


def _as_it_is(url: Confirmed) -> str:
    if url.verdict == "pass":
        return f"As it is, {url.target} met the SLO with {percent(url.margin)} to spare."
    return f"As it is, {url.target} {'missed' if url.verdict == 'fail' else 'was not shown to meet'} the SLO."


def _best_unconfirmed(best: Prediction) -> str:
    if best.margin is None or best.margin <= 0:
        return "Unconfirmed: no batch limit or token budget is predicted to meet it."
    beyond = " That is extrapolated, to larger batches than were timed." if best.extrapolated else ""
    return f"Unconfirmed: {best.target} is predicted to meet it with {percent(best.margin)} to spare.{beyond}"


def exhibits(summary: Summary) -> list[Exhibit]:
    tuning = summary.tuning
    if not tuning:
        return []
    confirmed = _confirmed(tuning, summary)
    shown = tuning.simulated_frontier[:: len(tuning.simulated_frontier) // MAX_ROWS + 1]
    frontier = Table.of(map(_frontier_row, shown))
    marks = {BEYOND: f"{BEYOND} marks a simulated figure whose batches were larger than those in the calibration."}
    used = confirmed[0].terms_used(marks) | frontier.terms_used(marks)
    unconfirmed = Table.of(map(_unconfirmed_row, tuning.unconfirmed))
    found = [Exhibit("Simulated and measured figures", confirmed, [_cost_note(tuning), *used.values()])]
    if unconfirmed.rows:
        notes = ["None of these ran live, and the verdict does not rest on them."]
        notes += unconfirmed.terms_used(marks).values()
        found.append(Exhibit("Other settings, predicted and unconfirmed", [unconfirmed], notes))
    elif frontier.rows:
        found.append(Exhibit("The frontier of latency and throughput, simulated", [frontier], []))
    return found


def _cost_note(tuning: Tuning) -> str:
    cost = tuning.cost
    terms = [f"{value:.3g} for each {name.replace('_', ' ')}" for name, value in cost.cost_ms.items() if value > 1e-9]
    curve = f", with sequences to the power {cost.exponent:g}" if cost.exponent != 1 else ""
    basis = f"{cost.bursts} bursts" if cost.bursts else f"{cost.batches:,} batches"
    error = ""
    if cost.held_out_error is not None:
        error = f", with a median error of {cost.held_out_error:.1%} on those held out"
    return (
        f"The simulated cost, in ms: {', '.join(terms)}{curve}. It was fitted to {basis} of up to "
        f"{cost.fitted_up_to['sequences']:.0f} sequences{error}."
    )


def configs_of_best(summary: Summary, manifest: Manifest) -> list[EquivalentConfig]:
    best = summary.tuning and summary.tuning.best
    return [each for target in manifest.targets if target.label == best for each in equivalent_configs(target)]


def _side_by_side(setting: Confirmed, names: Sequence[str]) -> Row:
    row = {"setting": setting.target}
    for name in names:
        title = "highest rate" if name == MAX_RPS else name
        row[f"{title}\nsimulated"] = _marked(_figure(name, setting.predicted.get(name)), setting.extrapolated)
        row[f"{title}\nmeasured"] = _figure(name, setting.measured.get(name))
    return row | {"live": setting.verdict}


def _measured_row(setting: Confirmed, names: Sequence[str], summary: Summary) -> Row:
    rates = in_series(rate(each.rate_rps) for each in summary.results if each.target == setting.target)
    cells = {f"{name}\nmeasured": _figure(name, setting.measured.get(name)) for name in names if name != MAX_RPS}
    return {"setting": setting.target, "measured\nat req/s": rates or MISSING, **cells}


def _confirmed(tuning: Tuning, summary: Summary) -> list[Table]:
    """In a search for the highest rate, the times were simulated at one rate and measured at another."""
    names = list(dict.fromkeys(name for each in tuning.confirmed for name in each.measured))
    if MAX_RPS not in names:
        return [Table.of(_side_by_side(each, names) for each in tuning.confirmed)]
    return [
        Table.of(_side_by_side(each, [MAX_RPS]) for each in tuning.confirmed),
        Table.of(_measured_row(each, names, summary) for each in tuning.confirmed),
    ]


def _unconfirmed_row(each: Prediction) -> Row:
    row = {"setting": each.target}
    for name, value in each.figures.items():
        if name == "peak_rps":
            row["peak req/s\nsimulated"] = _marked(number(value), each.peak_extrapolated)
        elif each.margin is None:
            row[f"{name}\nsimulated"] = "overloaded"
        else:
            row[f"{name}\nsimulated"] = _marked(_figure(name, value), each.extrapolated)
    return row


def _frontier_row(each: Prediction) -> Row:
    return {
        "setting": each.target,
        "simulated\nat req/s": number(each.rate_rps),
        "simulated\np50 ms": _marked(number(each.figures.get("latency.p50")), each.extrapolated),
        "simulated\np95 ms": _marked(number(each.figures.get("latency.p95")), each.extrapolated),
        "simulated\npeak req/s": _marked(number(each.figures["peak_rps"]), each.peak_extrapolated),
    }


def _marked(figure: str, is_extrapolated: bool) -> str:
    return figure + BEYOND if is_extrapolated else figure


def _figure(name: str, value: float | None) -> str:
    if name == MAX_RPS:
        return f"{rate(value)}/s" if value else MISSING
    if name.startswith(TIMES):
        return checks.figure(value, "ms")
    return checks.figure(value, "per_s" if name.startswith(RATES) else "fraction")


def equivalent_configs(target: TargetInfo) -> Iterator[EquivalentConfig]:
    """The same setting for other servers. There is none for a user's own policy, or for an external server."""
    settings = target.settings
    mode = settings.get("mode") if target.modes else None
    if mode == "continuous":
        flags = [f"--{key.replace('_', '-')} {settings[key]}" for key in ("max_num_seqs", "max_num_batched_tokens")]
        flags.append("--enable-chunked-prefill" if settings["chunked_prefill"] else "--no-enable-chunked-prefill")
        budget = "Without chunked prefill it needs a token budget of at least max_model_len."
        yield EquivalentConfig("vLLM", [" ".join(flags)], f"{budget} It also caches prefixes.")
    if mode not in ("none", "static", "dynamic", "bucketed", "adaptive"):
        return
    size = settings.get("max_batch_size", settings.get("batch_size", 1))
    wait_ms = settings.get("max_wait_ms", settings.get("flush_after_ms", 0))
    caveat = BEST_EFFORT.get(mode, "")
    queue_size = settings["max_queue_size"]
    batching = [f"  max_queue_delay_microseconds: {round(wait_ms * 1000)}"]
    if preferred := settings.get("preferred_batch_sizes"):
        batching.append(f"  preferred_batch_size: {list(preferred)}")
    if timeout_ms := settings.get("queue_timeout_ms"):
        batching.append(f"  default_queue_policy {{ default_timeout_microseconds: {round(timeout_ms * 1000)} }}")
    yield EquivalentConfig(
        "Triton",
        [f"max_batch_size: {size}", "dynamic_batching {", *batching, "}"],
        f"Its size counts items, not requests, and it batches only inputs of one shape unless they are ragged.{caveat}",
    )
    yield EquivalentConfig(
        "TorchServe",
        [f"batchSize: {size}", f"maxBatchDelay: {max(1, round(wait_ms))}", f"jobQueueSize: {queue_size}"],
        "Its delay is in whole ms, from when a worker takes the first request, not from its arrival. "
        f"In config.properties, the queue limit is job_queue_size={queue_size}.{caveat}",
    )
    yield EquivalentConfig(
        "TF Serving",
        [
            f"max_batch_size {{ value: {size} }}",
            f"batch_timeout_micros {{ value: {round(wait_ms * 1000)} }}",
            "num_batch_threads { value: 1 }",
            f"max_enqueued_batches {{ value: {math.ceil(queue_size / size)} }}",
        ],
        f"It needs --enable_batching. Its queue limit counts batches, and allowed_batch_sizes pads a batch up.{caveat}",
    )
