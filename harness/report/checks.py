"""The figures of a check in words, and the table of checks."""

from collections.abc import Sequence

from harness.report.text import MISSING, Exhibit, Table, number
from harness.store.summary import Check, CostPoint, Summary, in_words


def is_tolerance(check: Check) -> bool:
    return check.unit in ("ratio", "points")


def is_gate(summary: Summary) -> bool:
    return any(map(is_tolerance, summary.checks))


def exhibits(checks: Sequence[Check], not_gated: Sequence[str]) -> list[Exhibit]:
    """Each check is named by its rule, after its target and profile where those differ between checks."""
    differing = [key for key in ("target", "profile") if len({getattr(check, key) for check in checks}) > 1]
    value = "change" if all(is_tolerance(check) for check in checks if check.unit) else "value"
    rows = []
    names_by_reason: dict[str, list[str]] = {}
    for check in checks:
        name = " ".join([*(getattr(check, key) for key in differing), in_words(check.rule)])
        label = f"{name} ({check.point})" if check.point else name
        before, after = sides_of(check)
        figures = {"baseline": before, "candidate": after, value: value_of(check), "interval": interval(check)}
        rows.append({"rule": label, **figures, "verdict": check.verdict})
        if check.reason:
            names_by_reason.setdefault(check.reason, []).append(name)
    reasons = [f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items()]
    return [Exhibit("Checks", [Table.of(rows)], [*reasons, *not_gated])] if checks else []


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


def sides_of(check: Check) -> tuple[str, str]:
    """The baseline's figure and the candidate's."""
    unit = {"error_rate": "fraction", "throughput": "per_s"}.get((check.metric or "").partition("[")[0], "ms")
    return figure(check.baseline_value, unit), figure(check.candidate_value, unit)


def interval(found: Check | CostPoint) -> str:
    unit = found.unit if isinstance(found, Check) else "ratio"
    low, high = figure(found.low, unit), figure(found.high, unit)
    if found.low is None:
        return MISSING if found.high is None else f"under {high}"
    if found.high is None:
        return f"over {low}"
    return f"{low.removesuffix(' ms').removesuffix(' pt').removesuffix('/s')} to {high}"
