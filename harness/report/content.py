"""What a report says, as plain text in tables. Each format lays it out, and escapes it, in its own way."""

import shlex
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import asdict

from harness.report import cache, replicas, tenants
from harness.report.causes import CAUSES, REPORTED_CAUSES, AnySplit, known_parts, main_cause, names_of, tail_split
from harness.report.checks import is_tolerance
from harness.report.notes import coded_notes, once_each
from harness.report.text import (
    ESTIMATED,
    FEW,
    FEW_BEYOND,
    MISSING,
    Exhibit,
    Row,
    Table,
    failure_cells,
    number,
    percent,
    percentile,
    percentile_cells,
    printable,
    ratio,
)
from harness.store.manifest import Manifest
from harness.store.result import BatchStatistics, Counts, PartialSplit, Result
from harness.store.summary import Comparison, Summary

NOTABLE_GAP = 0.1
"""By chance or by its spikes, a short schedule can offer this much more or less than the rate that was asked."""
TERMS = {
    "peak": "requests a second with the queue kept full",
    "TTFT": "time to first token",
    "TPOT": "time per output token, after the first",
    "p99": "99% of the successful requests were at least this fast",
    "goodput": "the requests a second that met every limit of the SLO",
    "attempts": "the mean for each user, whose latency covers them all",
    "throttled": "refused with a 429, as its tenant is meant to be",
    "mean batch": "requests served by each step of the model",
    "slowness": "a replica's time for the same work at the same load, as a multiple of the others'",
    "padding": "share of the computed tokens that served no request",
    **cache.TERMS,
    "!": "overloaded or invalid",
    ESTIMATED: "estimated from the times of replies",
    FEW: f"fewer than {FEW_BEYOND} samples lie beyond this percentile",
    MISSING: "not measured, too few requests, or not exposed by the server",
}
MAX_TRIGGERS, MAX_SPIKES, MAX_SWEEP_SECTIONS = 8, 50, 12
CAUSE = "main cause of\nthe slowest 5%"
MEASURED_PARTS = ("send_lag", "retrying")
"""The client times these itself, so they are exact even in an estimated split."""


@dataclass(frozen=True)
class Section:
    """All targets on one profile."""

    profile: str
    results: list[Result]
    comparisons: list[Comparison]
    is_ranked: bool

    @property
    def setting(self) -> str:
        models = dict.fromkeys(map(model_on_device, self.results))
        return f"{', '.join(models)}; {self.load}"

    @property
    def load(self) -> str:
        first = self.results[0]
        if first.loop == "closed":
            pace = f"closed loop, {first.concurrency} in flight"
        elif len({each.rate_rps for each in self.results}) > 1:
            return "each target at the rate found for it"
        else:
            counts = _span(each.requests.scheduled for each in self.results)
            apiece = " each" if len(self.results) > 1 else ""
            pace = f"{counts} requests{apiece} at {number(first.offered_rps)}/s"
            counts_all_requests = not (first.conversations or first.tenants)
            if first.rate_rps and counts_all_requests and abs(first.offered_rps / first.rate_rps - 1) > NOTABLE_GAP:
                pace += f" ({number(first.rate_rps)}/s asked)"
        pace += f", {first.inputs_per_request} inputs in each" if first.inputs_per_request > 1 else ""
        windows = _span(float(f"{each.duration_s:.4g}") for each in self.results)
        extent = f"{_span(each.rounds for each in self.results)} × {windows} s measured"
        if any(each.partial for each in self.results):
            extent = f"{_span(round(each.rounds * each.duration_s, 1) for each in self.results)} s in all"
        return f"{pace}; {extent}"

    @property
    def exhibits(self) -> list[Exhibit]:
        tables = [self.overview, self.turns, self.cache]
        if self.is_ranked:
            tables.append(self.brief_ratios)
        overall = Exhibit(f"{self.profile}: {self.setting}", tables, self.notes)
        return [overall, *tenants.exhibits(self.results), *replicas.exhibits(self.results)]

    @property
    def overview(self) -> Table:
        return Table.of(map(overview_row, self.results))

    @property
    def notes(self) -> list[str]:
        return once_each((result.target, code, note) for result in self.results for code, note in coded_notes(result))

    @property
    def tail(self) -> Table:
        rows = []
        for result in self.results:
            if split := result.tail_ms or result.estimated_tail_ms:
                rows.append(self._split_row(result.target, split))
            for tenant in result.tenants:
                if split := tenant.tail_ms or tenant.estimated_tail_ms:
                    rows.append(self._split_row(tenants.label(result, tenant, self.results), split))
            for replica in replicas.shown(result):
                if split := replica.tail_ms or replica.estimated_tail_ms:
                    rows.append(self._split_row(replicas.label(result, replica, self.results), split))
        return Table.of(rows)

    def _split_row(self, label: str, split: AnySplit) -> Row:
        names, parts = names_of(split), asdict(split)
        if not any(result.retries for result in self.results):
            del parts["retrying"]
        row = {"target": label, "mean latency": number(sum(known_parts(split).values()))}
        for part, value in parts.items():
            is_estimate = isinstance(split, PartialSplit) and value is not None and part not in MEASURED_PARTS
            row[names[part][0]] = ESTIMATED + number(value) if is_estimate else number(value)
        return row

    @property
    def reported_tail(self) -> Table:
        return Table.of(
            self._split_row(result.target, result.reported_tail_ms)
            for result in self.results
            if result.reported_tail_ms and not result.tail_ms
        )

    @property
    def sizes(self) -> Table:
        """The batch sizes that the server's metrics counted. A batch log has too many distinct sizes for a table."""
        rows = [
            [result.target, str(size), f"{count:,}", percent(count / sum(each.size_counts.values()))]
            for result in self.results
            if (each := result.batches) and each.source == "metrics" and each.size_counts
            for size, count in each.size_counts.items()
        ]
        return Table(["target", "batch size", "batches", "share"], rows)

    @property
    def times(self) -> Table:
        names = ("mean", "p50", "p90", "p95", "p99", "p999", "max")
        rows = [
            [result.target, metric, *(percentile(distribution, name) for name in names)]
            for metric in ("latency", "ttft", "tpot", "itl", "send_lag")
            for result in self.results
            if (distribution := getattr(result, f"{metric}_ms"))
        ]
        return Table(["target", "metric", "mean", "p50", "p90", "p95", "p99", "p99.9", "max"], rows)

    @property
    def parts_shown(self) -> list[tuple[str, tuple[str, str]]]:
        """Each part that makes up at least 1% of some latency, with its name and meaning."""
        shown: dict[tuple[str, str], str] = {}
        for result in self.results:
            for split in filter(None, (result.typical_ms or result.estimated_typical_ms, tail_split(result))):
                parts, names = known_parts(split), names_of(split)
                total = sum(parts.values())
                shown |= {names[part]: part for part, value in parts.items() if value and value >= 0.01 * total}
        in_order = dict.fromkeys([*CAUSES.values(), *REPORTED_CAUSES.values()])
        return [(shown[names], names) for names in in_order if names in shown]

    @property
    def batching(self) -> Table:
        known = [(result.target, each) for result in self.results if (each := result.batches) and each.mean_size]
        return Table.of(_batching_row(target, batches) for target, batches in known)

    @property
    def triggers(self) -> Table:
        counts = {}
        for result in self.results:
            if result.batches and result.batches.triggers:
                counts[result.target] = Counter(result.batches.triggers)
                if len(result.batches.triggers) > 1:
                    del counts[result.target]["continue"]  # These are the later decode steps of a static batch.
        names = [name for name, _ in sum(counts.values(), Counter()).most_common(MAX_TRIGGERS)]
        rows = [[target, *(percent(own[name] / own.total()) for name in names)] for target, own in counts.items()]
        return Table(["target", *map(printable, names)], rows)

    @property
    def spikes(self) -> Table:
        rows = []
        for result in self.results:
            rounds = sorted({spike.round for spike in result.spikes})
            for each in result.spikes[:MAX_SPIKES]:
                when = str(rounds.index(each.round) + 1), f"{each.start_s:g}"
                recovery = f"> {each.watched_s:.2f}" if each.recovery_s is None else f"{each.recovery_s:.2f}"
                rows.append([result.target, *when, number(each.worst_latency_ms), f"{each.failed:,}", recovery])
        return Table(["target", "round", "start, s", "worst latency, ms", "failed", "recovery, s"], rows)

    @property
    def windows(self) -> Table:
        return Table.of(
            {"target": result.target, "from, s": f"{each.start_s:,.0f}"}
            | _counts(each.requests)
            | percentile_cells("latency", each.latency_ms, "p50", "p99")
            | percentile_cells("TTFT", each.ttft_ms, "p50", "p99")
            | {"KV use": percent(each.kv_used_fraction)}
            | {"server\nMiB": number(each.server_memory_bytes and each.server_memory_bytes / 2**20)}
            | {"missed": ", ".join(each.missed) or MISSING}
            for result in self.results
            for each in result.windows
        )

    @property
    def groups(self) -> Table:
        return Table.of(
            {"target": result.target, "group": f"{each.by}: {each.name}"}
            | _counts(each.requests)
            | {f"{name} ms": percentile(each.latency_ms, name) for name in ("p50", "p90", "p95", "p99")}
            for result in self.results
            for each in result.groups
            if each.by != "turn"
        )

    @property
    def turns(self) -> Table:
        return Table.of(
            {"target": result.target, "turn": each.name}
            | _counts(each.requests)
            | {"prompt\ntokens": number(each.prompt_tokens), "cached": percent(each.cached_fraction)}
            | percentile_cells("TTFT", each.ttft_ms, "p50", "p90")
            | percentile_cells("latency", each.latency_ms, "p50", "p90")
            for result in self.results
            for each in result.groups
            if each.by == "turn"
        )

    @property
    def cache(self) -> Table:
        return cache.table(self.results)

    @property
    def ratios(self) -> Table:
        rows = []
        for each in self.comparisons:
            value = f"{ratio(each.ratio)}×" if each.ratio else MISSING
            rows.append([each.candidate, each.metric, value, _interval(each) or MISSING, each.outcome])
        return Table(["target", "metric", "ratio", "95% interval", "outcome"], rows)

    @property
    def brief_ratios(self) -> Table:
        """The main ratios to the baseline, with one row per target."""
        metrics = ("latency.p50", "latency.p95", "throughput", "ttft.mean")
        found = {(each.candidate, each.metric): ratio_text(each) for each in self.comparisons}
        return Table.of(
            {f"over\n{self.results[0].target[:24]}": target}
            | {f"{metric}\nratio (95% interval)": found.get((target, metric), MISSING) for metric in metrics}
            for target in dict.fromkeys(each.candidate for each in self.comparisons if each.metric in metrics)
        )


def _span(values: Iterable[float]) -> str:
    ordered = sorted(set(values))
    return " to ".join(f"{value:,.10g}" for value in dict.fromkeys([ordered[0], ordered[-1]]))


def _interval(each: Comparison) -> str | None:
    return f"{ratio(each.low)} to {ratio(each.high)}" if each.low and each.high else None


def ratio_text(each: Comparison) -> str:
    return f"{ratio(each.ratio)}× ({_interval(each) or 'unknown'})" if each.ratio else f"{each.outcome}: failures"


def sections(summary: Summary) -> list[Section]:
    """A large sweep has sections only for its most useful points. A gated metric has only its check."""
    checked = {(each.profile, each.metric) for each in summary.checks if is_tolerance(each)}
    comparisons = [each for each in summary.comparisons if (each.profile, each.metric) not in checked]
    profiles = list(dict.fromkeys(result.profile for result in summary.results))
    if summary.sweep:
        ranked = sorted(summary.sweep, key=lambda each: (not each.is_best, not each.on_frontier))
        kept = list(dict.fromkeys(each.profile for each in ranked if each.profile in profiles))[:MAX_SWEEP_SECTIONS]
        profiles = [each for each in profiles if each in kept]
    return [
        Section(
            profile,
            [result for result in summary.results if result.profile == profile],
            [comparison for comparison in comparisons if comparison.profile == profile],
            any(ranking.profile == profile for ranking in summary.rankings),
        )
        for profile in profiles
    ]


def command_line(manifest: Manifest) -> str:
    return shlex.join(["bench", *manifest.arguments])


def model_on_device(result: Result) -> str:
    attention = f" with {result.attention} attention" if result.attention else ""
    place = result.device or result.server
    return f"{result.model} on {place}{attention}" if place else f"{result.model}{attention}"


def overview_row(result: Result) -> Row:
    batches = result.batches or BatchStatistics()
    size = batches.mean_size or (result.timing.mean_size if result.timing else None)
    size_mark = ESTIMATED if size and (batches.source == "timing" or not batches.mean_size) else ""
    cause = main_cause(result)
    cause_mark = ESTIMATED if isinstance(tail_split(result), PartialSplit) else ""
    return {
        "target": result.target + ("" if result.valid and not result.overloaded else " !"),
        "peak\nreq/s": number(result.peak_rps),
        "served\nreq/s": number(result.throughput_rps),
        "output\ntok/s": number(result.output_tokens_per_s or None),
        **percentile_cells("latency", result.latency_ms, "p50", "p95", "p99"),
        **percentile_cells("TTFT", result.ttft_ms, "p50", "p99"),
        **percentile_cells("TPOT", result.tpot_ms, "p50"),
        **tenants.attempt_cells(result.retries),
        **failure_cells(result.requests),
        "mean\nbatch": size_mark + number(size),
        "padding": percent(batches.padding_ratio),
        CAUSE: f"{cause.name} {cause_mark}{percent(cause.fraction)}" if cause else MISSING,
    }


def _batching_row(target: str, batches: BatchStatistics) -> Row:
    is_estimate = batches.source == "timing"
    figures = {
        "mean\nsize": number(batches.mean_size),
        "median\nsize": number(batches.median_size),
        "queue p99,\nrequests": number(batches.queue_depth_p99),
        "full": percent(batches.full_fraction),
        "preferred\nsize": percent(batches.preferred_fraction),
        "single": percent(batches.single_fraction),
        "padding": percent(batches.padding_ratio),
        "token\nefficiency": percent(batches.token_efficiency),
        "device\nutilisation": percent(batches.busy_fraction),
        "KV use,\nat most": percent(batches.kv_used_max_fraction),
        "requests\njoined": MISSING if is_estimate else percent(batches.joined_fraction),
        "CUDA graph\npadding": percent(batches.graph_padding_ratio),
        "step time\non the GPU": percent(batches.device_time_fraction),
    }
    if is_estimate:
        figures = {header: cell if cell == MISSING else ESTIMATED + cell for header, cell in figures.items()}
    return {"target": target} | figures


def _counts(requests: Counts) -> Row:
    return {"ok": f"{requests.ok:,}"} | failure_cells(requests)
