"""What a report says about a sweep: its one table, its best points, and the caveats of its points."""

from collections.abc import Sequence

from harness.analysis.verdicts.sweep_points import lengths_of
from harness.report import content
from harness.report.text import FEW, MISSING, Table, money, number, percent, percentile, setting_text
from harness.store.summary import Summary, SweepPoint

AXES = {"prompt_tokens": "prompt\ntokens", "output_tokens": "reply\ntokens", "concurrency": "users", "rate": "rate"}
STATUSES = {"skipped": "skipped: past overload", "not_run": "not run", "partial": "cut short"}
TERMS = {
    "tok/s per user": "how fast one user's tokens arrive: 1 / TPOT",
    **{name: content.TERMS[name] for name in ("TTFT", "TPOT")},
    "frontier": "no other point of the same lengths is faster both in total and for each user",
    FEW: content.TERMS[FEW],
}
MAX_NAMED = 3


def table(points: Sequence[SweepPoint]) -> Table:
    headers = [
        *("target", *AXES.values(), "served\nreq/s", "output\ntok/s", "tok/s\nper user"),
        *("TTFT\np50 ms", "TTFT\np95 ms", "TPOT\np50 ms", "latency\np50 ms", "latency\np95 ms", "failed"),
        *("cost per\n1M tok", "cost per\n1k req", "note"),
    ]
    rows = [
        [
            each.target,
            *(setting_text(each.point.get(key, MISSING)) for key in AXES),
            *map(number, [each.throughput_rps, each.output_tokens_per_s, each.tokens_per_s_per_user]),
            *(percentile(each.ttft_ms, name) for name in ("p50", "p95")),
            percentile(each.tpot_ms, "p50"),
            percentile(each.latency_ms, "p50"),
            MISSING if each.tpot_ms else percentile(each.latency_ms, "p95"),
            percent(each.error_rate) if any(other.error_rate for other in points) else MISSING,
            money(each.cost.per_million_output_tokens if each.cost else None),
            money(each.cost.per_thousand_requests if each.cost else None),
            _note(each),
        ]
        for each in points
    ]
    whole = Table(headers, rows).without_empty_columns()
    if len({each.target for each in points}) > 1:
        return whole
    return Table(whole.headers[1:], [row[1:] for row in whole.rows])


def setting(summary: Summary) -> str:
    targets = dict.fromkeys(f"{each.target}: {content.model_on_device(each)}" for each in summary.results)
    return "; ".join(targets) or "The sweep"


def answers(points: Sequence[SweepPoint]) -> list[str]:
    """For each combination of lengths, the best point under the SLO or, without one, the highest throughput."""
    sentences, has_slo = [], any(each.meets_slo is not None for each in points)
    for lengths in dict.fromkeys(lengths_of(each.point) for each in points):
        own = [each for each in points if lengths_of(each.point) == lengths]
        if has_slo and not any(each.is_best for each in own):
            sizes = " and ".join(f"{n} {side}" for n, side in zip(lengths, ("prompt", "output"), strict=True) if n)
            sentences.append(f"No point{f' with {sizes} tokens' * bool(sizes)} met the SLO.")
        elif chosen := [each for each in own if (each.is_best if has_slo else each.on_frontier)]:
            best = max(chosen, key=lambda each: each.output_tokens_per_s or each.throughput_rps or 0)
            lead = "Best under the SLO" if has_slo else "Highest throughput"
            sentences.append(f"{lead}: {best.target} at {best.profile}, with {_speed(best)}.")
    if any(each.is_best for each in points):
        sentences.append("That rests on the measured figures, with no interval: confirm it with bench run --slo.")
    if skipped := sum(each.status == "skipped" for each in points):
        sentences.append(f"Skipped {skipped} of {len(points)} points, as a lower pace had overloaded their target.")
    if any(each.status in ("not_run", "partial") for each in points):
        sentences.append("To measure the rest, repeat the command with this results folder as --out.")
    return sentences


def notes(summary: Summary) -> list[str]:
    """Each kind of problem or error once for each target, with the points that had it."""
    found: dict[tuple[str, str], tuple[str, list[str]]] = {}
    for result in summary.results:
        texts = {each.code: "INVALID: " * each.invalidates + each.message for each in result.problems}
        texts |= {cause: f"failed with {cause}: {text}" for cause, text in result.error_samples.items()}
        for code, text in texts.items():
            found.setdefault((result.target, code), (text, []))[1].append(result.profile)
    return [
        f"{target} at {first}: {text}" + f" (also at {_some(others)})" * bool(others)
        for (target, _), (text, (first, *others)) in found.items()
    ]


def _some(names: Sequence[str]) -> str:
    return "; ".join(names) if len(names) <= MAX_NAMED else f"{len(names)} more points"


def _speed(point: SweepPoint) -> str:
    if not (point.output_tokens_per_s and point.tokens_per_s_per_user):
        return f"{number(point.throughput_rps)} requests a second"
    return f"{number(point.output_tokens_per_s)} tokens a second, and {number(point.tokens_per_s_per_user)} per user"


def _note(point: SweepPoint) -> str:
    if point.status != "measured":
        return STATUSES.get(point.status, point.status)
    if point.is_best or point.meets_slo is False:
        return "best" if point.is_best else "misses SLO"
    return "frontier" if point.on_frontier else MISSING
