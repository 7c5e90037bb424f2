"""The figures of a check in words, and the table of checks."""

import math
from collections.abc import Mapping, Sequence

from harness.report.text import MISSING, Exhibit, Row, Table, number
from harness.store.summary import STAYS_UP, Check, CostPoint, Summary, Verdict, in_words

HOW_TOLERANCES_PASS = "A tolerance passes only if the whole interval of its change is within it."
SPELLINGS = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL"}


def is_tolerance(check: Check) -> bool:
    return check.unit in ("ratio", "points")


def is_gate(summary: Summary) -> bool:
    return any(map(is_tolerance, summary.checks))


def deciding(summary: Summary, verdict: Verdict | None) -> Check | None:
    """The check that the headline, the cause and the next step all speak of."""
    found = [each for each in summary.checks if each.verdict == verdict]
    if not found:
        return None
    if verdict == "inconclusive":
        return max(found, key=_distance_from_an_answer)
    if verdict == "fail":
        crashes = [each for each in found if each.rule == STAYS_UP]
        tolerances = [each for each in found if is_tolerance(each) and each.value is not None]
        return next(iter(crashes + tolerances), None) or max(found, key=share_of_limit)
    return found[0]


def _distance_from_an_answer(check: Check) -> tuple[bool, bool, float]:
    """A pass needs every check, so what settles the furthest one settles them all."""
    if check.rounds and check.needed_rounds:
        return not check.can_pass, False, check.needed_rounds / check.rounds
    return not check.can_pass, True, 0


def share_of_limit(check: Check) -> float:
    """How much of what its rule allows the figure takes: over 1 is a miss. A health check has 0."""
    if not check.limit:
        return 0
    if check.value is None:
        return math.inf if check.verdict == "fail" else 0
    if check.unit == "ratio":
        return (check.value - 1) / (check.limit - 1)
    if check.unit == "per_s":
        return check.limit / check.value if check.value else math.inf
    return check.value / check.limit


def worth_listing(checks: Sequence[Check]) -> list[Check]:
    """A failure ends a run, and the checks that it left unmeasured would only bury it."""
    if all(check.verdict != "fail" for check in checks):
        return list(checks)
    return [check for check in checks if check.verdict == "fail" or check.value is not None]


def subject_of(check: Check) -> str:
    """A bare `latency.p50=10%` would read as a measurement."""
    if is_tolerance(check):
        return f"the tolerance {check.rule}"
    return check.rule if check.metric else f'"{in_words(check.rule)}"'


def clause_cells(figures: Mapping[str, float | None]) -> Row:
    """A column for each metric of an SLO, headed as `percentile_cells` heads its own."""
    row = {}
    for metric, value in figures.items():
        whole, _, group = metric.partition("[")
        name, _, statistic = whole.partition(".")
        upper = SPELLINGS.get(name, name)
        if group:
            upper += f" of {group.partition('=')[2].removesuffix(']')}"
        if statistic:
            row[f"{upper}\n{statistic} ms"] = number(value)
        elif name == "error_rate":
            row[upper] = figure(value, "fraction")
        else:
            row[f"{upper}\na second"] = number(value)
    return row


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
    if any(map(is_tolerance, checks)):
        reasons.insert(0, HOW_TOLERANCES_PASS)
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
