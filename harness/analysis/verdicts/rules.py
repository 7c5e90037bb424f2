"""SLO clauses, such as `ttft.p99<500ms`, and a gate's tolerances, such as `latency.p99=25%`."""

import re
from dataclasses import dataclass
from typing import cast, get_args

from harness.analysis.groups import By
from harness.analysis.metric import COST, RATES, TIMES, Metric
from harness.errors import InputError, unknown
from harness.store.manifest import Question
from harness.store.summary import WRONG_RATE

MAX_RULES = 100
LOWEST_WRONG_PERCENT = 0.1
"""It takes 4,600 checked requests to prove."""
_NUMBER = r"([0-9]{1,12}(?:\.[0-9]{0,12})?|\.[0-9]{1,12})"
_METRIC = r"\s*(\w+)(?:\.([\w.]+))?\s*(?:\[\s*(\w+)\s*=([^\]]+)\])?\s*"
_TIME_UNITS_MS = {"us": 0.001, "ms": 1, "s": 1000, "m": 60_000}


@dataclass(frozen=True)
class Clause:
    text: str
    metric: Metric
    limit: float
    """In milliseconds, as a fraction, or per second. It is a lower bound for a rate, and otherwise an upper bound."""

    def is_met_by(self, value: float) -> bool:
        return value >= self.limit if self.metric.higher_is_better else value <= self.limit


@dataclass(frozen=True)
class Tolerance:
    text: str
    metric: Metric
    limit: float
    """The limit on the ratio of candidate to baseline or, for the error rate, on its increase."""


def parse_clause(text: str) -> Clause:
    try:
        if not (found := re.fullmatch(rf"{_METRIC}([<>])=?\s*{_NUMBER}\s*([^\s0-9.]*)\s*", text)):
            raise InputError("it needs a metric, < or >, and a limit")
        metric = _metric(*found.groups()[:4])
        relation, number, unit = found.groups()[4:]
        if metric == COST:
            raise InputError("cost is a ratio to a baseline, so it takes a --tolerance of bench gate")
        if (relation == ">") != metric.higher_is_better:
            raise InputError(f"{metric.name} takes {'<' if relation == '>' else '>'}")
        units = _units_of(metric)
        if unit.lower() not in units:
            raise InputError(f"its limit needs the unit {' or '.join(filter(None, units))}")
        limit = round(float(number) * units[unit.lower()], 15)
        if not limit:
            raise InputError("no run can prove a limit of 0")
        if metric.name == "error_rate" and limit >= 1:
            raise InputError("every run meets it")
    except InputError as error:
        examples = "'ttft.p99<500ms', 'latency.mean[length=short]<1s', 'error_rate<1%' or 'throughput>100'"
        raise InputError(f"--slo {text!r}: {error}. Write it like {examples}") from None
    return Clause(text.strip(), metric, limit)


def _units_of(metric: Metric) -> dict[str, float]:
    """The units that a limit may be written in, each with its factor."""
    if metric.name in TIMES:
        return _TIME_UNITS_MS
    return {"": 1, "/s": 1} if metric.name in RATES else {"%": 0.01}


def clauses_of(question: Question, profile: str) -> list[Clause]:
    return list(map(parse_clause, question.slos.get(profile, [])))


def clauses_by_profile(question: Question) -> dict[str, list[Clause]]:
    return {profile: clauses_of(question, profile) for profile in question.slos}


def parse_tolerance(text: str) -> Tolerance:
    try:
        if not (found := re.fullmatch(rf"{_METRIC}=\s*{_NUMBER}\s*(%?)\s*", text)):
            raise InputError("it needs a metric, = and a percentage")
        metric = _metric(*found.groups()[:4])
        fraction = float(found[5]) / 100
        if not found[6]:
            raise InputError("it needs the unit %")
        if metric.higher_is_better and metric != Metric("throughput"):
            raise InputError("the only rate that a gate takes is the whole throughput")
        if not fraction:
            raise InputError("no run can prove a tolerance of 0")
        if metric.name not in (*TIMES, COST.name) and fraction >= 1:
            raise InputError("every run meets it")
    except InputError as error:
        examples = "'cost=5%', 'latency.p99=25%', 'throughput=10%' or 'error_rate=0.5%'"
        raise InputError(f"--tolerance {text!r}: {error}. Write it like {examples}") from None
    ratio = 1 - fraction if metric.higher_is_better else 1 + fraction
    return Tolerance(text.strip(), metric, fraction if metric.name == "error_rate" else ratio)


def is_on_wrong_rate(text: str) -> bool:
    return bool(re.match(rf"\s*{WRONG_RATE}\b", text, re.IGNORECASE))


def wrong_rate_limit(text: str) -> float:
    """Read `wrong_rate<1%`, or a gate's `wrong_rate=1%`, as a fraction."""
    found = re.fullmatch(rf"\s*{WRONG_RATE}\s*(?:<=?|=)\s*{_NUMBER}\s*%\s*", text, re.IGNORECASE)
    if not found:
        raise InputError(
            f"{text!r} is no rule on wrong replies, which covers all requests: write it like wrong_rate<1%"
        )
    if not LOWEST_WRONG_PERCENT <= float(found[1]) < 100:
        raise InputError(f"{text!r} cannot be judged: give a limit of at least {LOWEST_WRONG_PERCENT}%, and under 100%")
    return round(float(found[1]) / 100, 15)


def _metric(name: str, statistic: str | None, by: str | None, group: str | None) -> Metric:
    name = name.lower()
    known = (*TIMES, *RATES, "error_rate", COST.name)
    if name not in known:
        raise unknown("metric", name, [*known, WRONG_RATE])
    if by and by not in get_args(By):
        raise unknown("kind of group", by, get_args(By))
    scope = (cast(By, by), group.strip()) if by and group else None
    if name not in TIMES:
        if name in RATES and by == "phase":
            raise InputError("a rate cannot be limited to a phase")
        if name == COST.name and by:
            raise InputError("cost cannot be limited to a group")
        if statistic:
            raise InputError(f"{name} takes no .{statistic}")
        return Metric(name, None, scope)
    statistic = (statistic or "").lower()
    if statistic == "mean":
        return Metric(name, None, scope)
    found = re.fullmatch(r"p([0-9]{1,2}(?:\.[0-9]{1,3})?)", statistic.replace("p999", "p99.9"))
    if not found or not float(found[1]):
        raise InputError(f"{name} needs .mean or a percentile from .p1 to .p99.999")
    return Metric(name, float(found[1]), scope)
