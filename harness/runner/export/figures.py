"""A summary as named figures. Each has the name, unit and value that it has in `summary.json`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from harness.store.result import Distribution, Group, Result
from harness.store.summary import Summary, Verdict

STATS = ("mean", "p50", "p90", "p95", "p99", "p999", "max")
RATES = ("offered_rps", "throughput_rps", "goodput_rps", "output_tokens_per_s")
TIMES = ("latency_ms", "ttft_ms", "tpot_ms")

Labels = Mapping[str, str]


class Figure(NamedTuple):
    name: str
    labels: Labels
    value: float
    is_counter: bool = False


def of_summary(summary: Summary, verdict: Verdict | None) -> Iterator[Figure]:
    """What the summary leaves as None is not sent."""
    yield Figure("verdict", {"verdict": verdict or "none"}, 1)
    for result in summary.results:
        yield from _of_result(result)
    for check in summary.checks:
        labels = _fields(check, "target", "profile", "rule", "metric", "unit", "verdict")
        yield Figure("check", labels, 1)
        yield from _numbers("check", labels, check, "value", "low", "high", "limit")
    for comparison in summary.comparisons:
        labels = _fields(comparison, "baseline", "candidate", "profile", "metric", "outcome")
        yield from _numbers("comparison", labels, comparison, "ratio", "low", "high")
    for capacity in summary.capacity:
        labels = _fields(capacity, "target", "profile", "tenant", "limited_by")
        labels["counts"] = "conversations" if capacity.conversations else "requests"
        yield from _numbers("capacity", labels, capacity, "max_rps", "at_least_rps", "upper_rps", "recovers_at_rps")
    for curve in summary.curves:
        labels = _fields(curve, "target", "profile", "replica")
        yield from _numbers("curve", labels, curve, "prefill_ms_per_token", "max_batch")
        for size, step_ms in (curve.step_ms or {}).items():
            yield Figure("curve_step_ms", {**labels, "batch_size": str(size)}, step_ms)


def of_distribution(name: str, labels: Labels, distribution: Distribution | None) -> Iterator[Figure]:
    for stat in STATS if distribution else ():
        value = getattr(distribution, stat)
        if value is not None:
            yield Figure(name, {**labels, "stat": stat}, value)


def _of_result(result: Result) -> Iterator[Figure]:
    """A report marks the figures of a result that is invalid, partial or overloaded. Here, their labels do."""
    labels = _fields(result, "target", "profile", "valid", "partial", "overloaded")
    yield from _of_requests("result", labels, result)
    yield from _numbers("result", labels, result, "error_rate")
    yield from of_distribution("result_itl_ms", labels, result.itl_ms)
    if result.batches:
        batch_labels = labels | _fields(result.batches, "source")
        yield from _numbers("result_batches", batch_labels, result.batches, "mean_size")
    if result.replies and result.replies.method:
        reply_labels = labels | _fields(result.replies, "method", "is_proven")
        yield from _numbers("result_replies", reply_labels, result.replies, "checked", "wrong")
    for tenant in result.tenants:
        yield from _of_requests("tenant", labels | {"tenant": tenant.name}, tenant)


def _of_requests(prefix: str, labels: Labels, served: Result | Group) -> Iterator[Figure]:
    yield Figure(f"{prefix}_requests", {**labels, "outcome": "ok"}, served.requests.ok)
    yield Figure(f"{prefix}_requests", {**labels, "outcome": "failed"}, served.requests.faults)
    yield Figure(f"{prefix}_requests", {**labels, "outcome": "throttled"}, served.requests.throttled)
    yield from _numbers(prefix, labels, served, *RATES)
    for name in TIMES:
        yield from of_distribution(f"{prefix}_{name}", labels, getattr(served, name))


def _numbers(prefix: str, labels: Labels, source: object, *names: str) -> Iterator[Figure]:
    for name in names:
        value = getattr(source, name)
        if value is not None:
            yield Figure(f"{prefix}_{name}", labels, value)


def _fields(source: object, *names: str) -> dict[str, str]:
    labels = {}
    for name in names:
        value = getattr(source, name)
        if isinstance(value, bool):
            labels[name] = "true" if value else "false"
        elif value:
            labels[name] = value
    return labels
