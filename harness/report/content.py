"""What a report says, as plain text in tables. Each format lays it out, and escapes it, in its own way."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import asdict

from harness.results.summary import BatchStatistics, Comparison, Distribution, Result, Split, Summary

MISSING = "–"
CAUSES = {
    "send_lag": ("late sending", "the load generator sent the request late"),
    "transport": ("network, HTTP", "outside the batcher: connecting, the network, parsing and writing"),
    "fill_wait": ("filling batch", "the device sat idle while the batcher waited for more requests"),
    "busy_wait": ("device busy", "queued while the device ran other requests"),
    "compute": ("computing", "in its own batches, on useful tokens"),
    "padding": ("padding", "in its own batches, on padding and on the slots of finished requests"),
    "paused": ("paused", "started, then preempted or passed over"),
}


@dataclass(frozen=True)
class Table:
    headers: list[str]
    """A header may have two lines."""
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    """All targets on one profile."""

    profile: str
    results: list[Result]
    comparisons: list[Comparison]

    @property
    def setting(self) -> str:
        first = self.results[0]
        models = dict.fromkeys(f"{each.model} on {each.device or 'an unknown device'}" for each in self.results)
        if first.loop == "closed":
            pace = f"closed loop, {first.concurrency} in flight"
        else:
            pace = f"{first.requests.scheduled:,} requests each at {number(first.offered_rps)}/s"
        pace += f", {first.inputs_per_request} inputs in each" if first.inputs_per_request > 1 else ""
        return f"{', '.join(models)}; {pace}; {first.rounds} × {first.duration_s:.4g} s"

    @property
    def overview(self) -> Table:
        headers = ["target", "peak\nreq/s", "served\nreq/s", "latency\np50 ms", "\np90 ms", "\np99 ms", "TTFT\np50 ms"]
        headers += ["\np99 ms", "failed", "mean\nbatch", "padding", "main cause of\nthe slowest 5%"]
        return Table(headers, [_overview_row(result) for result in self.results])

    @property
    def causes(self) -> list[tuple[str, str]]:
        """The name and meaning of each main cause in the overview."""
        return list(dict.fromkeys(CAUSES[_main_part(result.tail_ms)] for result in self.results if result.tail_ms))

    @property
    def notes(self) -> list[str]:
        return [f"{result.target}: {note}" for result in self.results for note in _notes(result)]

    @property
    def tail(self) -> Table:
        rows = [
            [result.target, *map(number, [sum(parts := asdict(result.tail_ms).values()), *parts])]
            for result in self.results
            if result.tail_ms
        ]
        return Table(["target", "mean latency", *(name for name, _ in CAUSES.values())], rows)

    @property
    def times(self) -> Table:
        rows = [
            [result.target, metric, *map(number, asdict(distribution).values())]
            for metric in ("latency", "ttft", "tpot", "itl", "send_lag")
            for result in self.results
            if (distribution := getattr(result, f"{metric}_ms"))
        ]
        return Table(["target", "metric", "mean", "p50", "p90", "p95", "p99", "p99.9", "max"], rows)

    @property
    def batching(self) -> Table:
        headers = ["target", "mean size", "median size", "queue p99", "full", "padding", "token efficiency", "busy"]
        rows = [
            [
                result.target,
                *map(number, [each.mean_size, each.median_size, each.queue_depth_p99]),
                *map(percent, [each.full_fraction, each.padding_ratio, each.token_efficiency, each.busy_fraction]),
                percent(each.joined_fraction),
            ]
            for result in self.results
            if (each := result.batches)
        ]
        return Table([*headers, "joined"], rows)

    @property
    def groups(self) -> Table:
        rows = [
            [
                result.target,
                f"{group.by}: {group.name}",
                f"{group.requests.ok:,}",
                f"{group.requests.failed:,}",
                *_percentiles(group.latency_ms, "p50", "p90", "p99"),
            ]
            for result in self.results
            for group in result.groups
        ]
        return Table(["target", "group", "ok", "failed", "p50 ms", "p90 ms", "p99 ms"], rows)

    @property
    def ratios(self) -> Table:
        rows = [
            [
                each.candidate,
                each.metric,
                f"{each.ratio:.2f}×" if each.ratio else MISSING,
                f"{each.low:.2f} to {each.high:.2f}" if each.low else MISSING,
                each.outcome,
            ]
            for each in self.comparisons
        ]
        return Table(["target", "metric", "ratio", "95% interval", "outcome"], rows)


def sections(summary: Summary) -> list[Section]:
    return [
        Section(
            profile,
            [result for result in summary.results if result.profile == profile],
            [comparison for comparison in summary.comparisons if comparison.profile == profile],
        )
        for profile in dict.fromkeys(result.profile for result in summary.results)
    ]


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 0.995 or not value else f"{value:.2f}"


def percent(fraction: float | None) -> str:
    """Never rounds to 0% or 100% what is not."""
    if fraction is None:
        return MISSING
    return "<1%" if 0 < fraction <= 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def _overview_row(result: Result) -> list[str]:
    batches = result.batches or BatchStatistics()
    cause = MISSING
    if tail := result.tail_ms:
        part = _main_part(tail)
        cause = f"{CAUSES[part][0]} {percent(getattr(tail, part) / sum(asdict(tail).values()))}"
    return [
        result.target + ("" if result.valid and not result.overloaded else " !"),
        number(result.peak_rps),
        number(result.throughput_rps),
        *_percentiles(result.latency_ms, "p50", "p90", "p99"),
        *_percentiles(result.ttft_ms, "p50", "p99"),
        f"{result.requests.failed:,}",
        number(batches.mean_size),
        percent(batches.padding_ratio),
        cause,
    ]


def _percentiles(distribution: Distribution | None, *names: str) -> list[str]:
    return [number(getattr(distribution, name) if distribution else None) for name in names]


def _main_part(split: Split) -> str:
    return max(CAUSES, key=lambda part: getattr(split, part))


def _notes(result: Result) -> Iterator[str]:
    for problem in sorted(result.problems, key=lambda problem: not problem.invalidates):
        yield f"INVALID: {problem.message}" if problem.invalidates else problem.message
    if result.inputs_per_request > 1:
        yield f"{number(result.inputs_per_s)} inputs a second"
    if result.overloaded:
        yield "OVERLOADED: it shed load, timed out or fell ever further behind; lower the rate to see it keep up"
    for cause, count in result.errors.items():
        yield f"{count:,} failed with {cause}, for example: {result.error_samples[cause]}"
