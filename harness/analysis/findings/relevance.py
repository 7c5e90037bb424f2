"""Which findings would help this run if they were acted on. The others are true, and stay in `summary.json`."""

from collections.abc import Sequence

from harness.analysis.findings import OF_A_FLEET, RULES
from harness.analysis.findings.tail import OWN_WORK, SECOND_PART, WAITS
from harness.store.summary import SATURATION, Check, Finding, Summary

OF_REPLIES = ("degenerate_replies", "wrong_replies")
FAULTS = {
    *OF_REPLIES,
    *(rule.__name__ for rule in OF_A_FLEET),
    *("abandoned_work", "retry_storm", "noisy_tenant", "overload", "buffering_proxy", "warm_prefix_cache"),
}
"""Something is broken, or the figures are not what they seem. These matter whatever the verdict."""
OF_FAILURES = {"overload", "retry_storm", "abandoned_work", "noisy_tenant", "failing_replica", "lost_replica"}
"""These make requests fail, and not only wait."""
OF_GAPS = {"tpot", "itl"}
OF_QUEUES = {"latency", "ttft", "throughput", "goodput", "output_tokens_per_s", "error_rate"}
IMPROVES = {
    "kv_pressure": OF_QUEUES | OF_GAPS,
    "cache_misses": OF_QUEUES | OF_GAPS,
    "prefill_stall": {"itl"},  # Chunks spread a stall over more steps, which leaves a reply's mean gap as it was.
    "long_requests": {"latency"},
}
"""The metrics that a finding's advice improves, if they are not `OF_QUEUES`."""


def helpful(summary: Summary) -> list[Finding]:
    """The most important comes first."""
    codes = [*OF_REPLIES, *(rule.__name__ for rule in RULES)]
    chosen = [each for each in summary.findings if _is_helpful(each, summary)]
    return sorted(chosen, key=lambda finding: codes.index(finding.code))


def explains(finding: Finding, check: Check) -> bool:
    """Whether acting on the finding would bring this check nearer to a pass."""
    if (finding.target, finding.profile) != (check.target, check.profile):
        return False
    metric = metric_name(check.metric or "throughput")
    if finding.code == "drift":
        return _drifted_past(finding, check)
    if finding.code == "warm_prefix_cache" or _helps_another_tenant(finding, check):
        return False
    if is_about_failures(check):
        return finding.code in OF_FAILURES
    if finding.code in FAULTS:
        return True
    if _blames_the_work(finding):
        return metric in OF_GAPS if finding.code == "largest_part" else metric == "latency"
    if finding.code == "largest_part" and _named_wait(finding) == "paused":  # A pause comes after the first token.
        return metric in {"latency", *OF_GAPS}
    return metric in IMPROVES.get(finding.code, OF_QUEUES)


def is_about_failures(check: Check) -> bool:
    """A time has no value if its percentile falls on a failed request."""
    return metric_name(check.metric or "") == "error_rate" or (check.unit == "ms" and check.value is None)


def _helps_another_tenant(finding: Finding, check: Check) -> bool:
    tenant = (check.metric or "").partition("[tenant=")[2].removesuffix("]")
    return bool(tenant and finding.tenant) and tenant != finding.tenant


def metric_name(rule: str) -> str:
    """The metric of a rule or of a check, without its statistic, group or limit."""
    for separator in ".[<>=":
        rule = rule.partition(separator)[0]
    return rule.strip().lower()


def _is_helpful(finding: Finding, summary: Summary) -> bool:
    if finding.code in FAULTS:
        return True
    if _is_in_the_baseline_too(finding, summary):
        return False
    missed = [each for each in summary.checks if each.verdict == "fail"]
    if missed:
        return any(explains(finding, check) for check in missed)
    if finding.code == "drift":
        return True
    if _blames_the_work(finding):
        return False
    if summary.capacity and not summary.tuning:
        return _limiting_metric(finding, summary) in IMPROVES.get(finding.code, OF_QUEUES)
    if summary.checks:
        return any(explains(finding, check) for check in _in_doubt(summary.checks))
    return "latency" in IMPROVES.get(finding.code, OF_QUEUES)


def _in_doubt(checks: Sequence[Check]) -> list[Check]:
    """The undecided checks of times whose estimates are over their limits. The others only lack evidence."""
    undecided = [each for each in checks if each.verdict == "inconclusive" and each.unit == "ms"]
    return [each for each in undecided if each.value and each.limit and each.value > each.limit]


def _is_in_the_baseline_too(finding: Finding, summary: Summary) -> bool:
    """A gate asks about the change, so only what the candidate alone has can help."""
    candidates = {each.target for each in summary.checks if each.unit in ("ratio", "points")}
    if not candidates:
        return False
    alike = [each for each in summary.findings if (each.code, each.profile) == (finding.code, finding.profile)]
    return any(each.target not in candidates for each in alike)


def _limiting_metric(finding: Finding, summary: Summary) -> str | None:
    for search in summary.capacity:
        if (search.target, search.profile) == (finding.target, finding.profile):
            return "throughput" if search.limited_by == SATURATION else metric_name(search.limited_by)
    return None


def _blames_the_work(finding: Finding) -> bool:
    """Whether it says only that the slowest requests spent their time on their own work, as on any healthy server."""
    if finding.code != "largest_part":
        return finding.code == "long_requests"
    return _named_wait(finding) is None


def _named_wait(finding: Finding) -> str | None:
    """The part of the slowest requests' time that `largest_part` gives advice on, unless it is their own work."""
    parts_ms = {name.removesuffix("_ms"): value for name, value in finding.evidence.items()}
    parts = sorted(parts_ms, key=parts_ms.__getitem__, reverse=True)
    if parts and parts[0] not in OWN_WORK:
        return parts[0]
    for part in parts[1:2]:
        if part in WAITS and parts_ms[part] >= SECOND_PART * sum(parts_ms.values()):
            return part
    return None


def _drifted_past(finding: Finding, check: Check) -> bool:
    """A rise explains a miss only if it is a rise of that metric, and the clause would have been met without it."""
    if check.unit not in ("ms", "fraction") or not check.limit:
        return False
    risen = [key.removesuffix("_first") for key in finding.evidence if key.endswith("_first")]
    for name in risen:
        if metric_name(name) != metric_name(check.metric or ""):
            continue
        first, last = finding.evidence[f"{name}_first"], finding.evidence[f"{name}_last"]
        without_the_rise = (check.value or last) * first / last
        if max(first, without_the_rise) <= check.limit:
            return True
    return False
