"""What a run is to judge: which rules apply to which profile, and how many requests they need."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from harness.analysis.digest import Digest
from harness.analysis.groups import By, phase_names
from harness.analysis.metric import STREAM_TIMES, TIMES
from harness.analysis.verdicts.rules import (
    MAX_RULES,
    Clause,
    Tolerance,
    is_on_wrong_rate,
    parse_clause,
    parse_tolerance,
    wrong_rate_limit,
)
from harness.endpoints.target import Target
from harness.errors import InputError, unknown
from harness.settings import Plan
from harness.store.manifest import MAX_DISTANCE, Question
from harness.traffic.arrivals import Arrivals
from harness.traffic.catalog import tenants_in_profiles
from harness.traffic.mix import files_of
from harness.traffic.profile import Profile
from harness.traffic.rows import tenants_of
from harness.traffic.trace import Trace
from harness.values import limits_in

SAMPLES_BEYOND = 20
"""The number of requests wanted above each percentile."""
SEARCH_REQUESTS = 1000
ERRORS_EXPECTED = 10

Groups = dict[By, list[str] | None]
"""The group names of each kind. None means that only the target knows them."""


@dataclass(frozen=True)
class Criteria:
    """The SLO clauses and the tolerances that the user gave. One that cannot apply is refused."""

    plan: Plan
    clauses: list[Clause]
    tolerances: list[Tolerance]
    groups: Mapping[str, Groups]
    """The request groups of each profile."""
    finds_rate: bool

    @classmethod
    def of(cls, plan: Plan, groups: Mapping[str, Groups], finds_rate: bool = False) -> "Criteria":
        slos = dict.fromkeys(plan.slos)
        tolerances = dict.fromkeys(plan.tolerances)
        if len(slos) + len(tolerances) > MAX_RULES:
            raise InputError(f"there are more clauses and tolerances than the limit of {MAX_RULES}")
        criteria = cls(plan, list(map(parse_clause, slos)), list(map(parse_tolerance, tolerances)), groups, finds_rate)
        metrics = [each.metric for each in criteria.tolerances]
        if twice := next((metric for metric in metrics if metrics.count(metric) > 1), None):
            raise InputError(f"{twice} has two tolerances: keep one")
        for clause in criteria.clauses:
            if finds_rate and clause.metric.higher_is_better:
                raise InputError(f"capacity finds the rate itself, so leave out {clause.text!r}: see --launch-rate")
            if clause.metric.name in TIMES and clause.limit > plan.timeout_s * 1000:
                raise InputError(f"requests time out before the limit of {clause.text!r}: raise --timeout")
        for rule in criteria._rules:
            if rule.metric.group and not any(_applies(rule, each) for each in groups.values()):
                by, group = rule.metric.group
                known = {name for each in groups.values() for name in each[by] or ()}
                fault = unknown(by, group, known) if known else f"no profile has a {by}"
                raise InputError(f"{rule.text!r}: {fault}")
        return criteria

    @property
    def wanted_requests(self) -> int:
        """The requests that the rules need over all rounds. Each step of a search is one trial, and needs them all."""
        for_each_trial = max(_requests_for(self.clauses), SEARCH_REQUESTS) if self.finds_rate else 0
        errors = [ERRORS_EXPECTED / each.limit for each in self._rules if each.metric.name == "error_rate"]
        return math.ceil(max([self.plan.rounds * for_each_trial, _requests_for(self._rules), *errors]))

    @property
    def question(self) -> Question:
        return Question(
            slos={
                name: [each.text for each in self.clauses if _applies(each, own)] for name, own in self.groups.items()
            },
            finds_rate=self.finds_rate,
            slo_window_s=self.plan.slo_window_s,
            on_inconclusive=self.plan.on_inconclusive,
            max_rate_rps=self.plan.max_rate_rps,
            launch_rate_rps=self.plan.launch_rate_rps,
            verifies=bool(self.plan.verify),
            wrong_rate=self.plan.wrong_rate,
            max_distance=self.plan.max_distance or MAX_DISTANCE,
        )

    def tolerances_of(self, profile: str) -> list[Tolerance]:
        return [each for each in self.tolerances if _applies(each, self.groups[profile])]

    def check_streaming(self, targets: Sequence[Target]) -> None:
        for rule in self._rules:
            for target in targets:
                if rule.metric.name in STREAM_TIMES and target.spec.stream is False:
                    _refuse(rule, f"{target.label} is not streamed")

    def check_against(self, trial: Digest) -> None:
        """Refuse a rule that a hold shows cannot apply, such as a TTFT on a server that does not stream."""
        info = trial.info
        if not info.gives_results:
            return
        for rule in self._rules:
            metric = rule.metric
            if not _applies(rule, self.groups[info.profile]):
                continue
            if metric.is_lacking_in(trial):
                _refuse(rule, f"the replies of {info.target} have no {metric.name}")
            if metric.group and metric.group[0] == "model" and metric.group[1] not in re.split(r" \+ | \(", info.model):
                _refuse(rule, f"{info.target} was asked for {info.model}")

    @property
    def _rules(self) -> list[Clause | Tolerance]:
        return [*self.clauses, *self.tolerances]


def _refuse(rule: Clause | Tolerance, cause: str) -> NoReturn:
    raise InputError(f"{rule.text!r} cannot be judged, as {cause}: leave it out")


def _requests_for(rules: Iterable[Clause | Tolerance]) -> float:
    return max((round(SAMPLES_BEYOND * 100 / (100 - (each.metric.percent or 0))) for each in rules), default=0)


def groups_of(source: Profile | Trace, plan: Plan) -> Groups:
    models = [each.model for each in source.classes if each.model]
    arrivals = source.settings if isinstance(source, Profile) and not plan.concurrency else Arrivals()
    files = files_of(source)
    has_turns = plan.turns or any(
        each.sessions or (isinstance(each, Profile) and each.settings.turns) for each in files
    )
    return {
        "model": models if len(models) == len(source.classes) else None,
        "length": [each.name for each in source.classes],
        "phase": phase_names(arrivals.spikes, arrivals.stages),
        "turn": None if has_turns else [],
        "tenant": [each.name for each in tenants_of(source.classes)],
    }


def _applies(rule: Clause | Tolerance, groups: Groups) -> bool:
    if not rule.metric.group:
        return True
    by, name = rule.metric.group
    names = groups[by]
    return names is None or name in names


def with_tenant_rules(plan: Plan) -> Plan:
    """The rules in a profile's `[[tenants]]` count as if they had been given with --slo."""
    clauses = [clause for tenant in tenants_in_profiles(plan.profiles) for clause in tenant.clauses]
    return replace(plan, slos=(*plan.slos, *clauses))


def with_rule_on_replies(plan: Plan) -> Plan:
    """A rule on `wrong_rate` is judged from checked requests, and not from the traffic like all others."""
    rules = list(dict.fromkeys(filter(is_on_wrong_rate, [*plan.slos, *plan.tolerances])))
    if len(rules) > 1:
        raise InputError(f"{' and '.join(map(repr, rules))} both limit the wrong replies: keep one")
    for rule in rules:
        wrong_rate_limit(rule)
    verifies = bool(plan.verify or rules or plan.max_distance)
    if verifies and plan.verify is False:
        raise InputError(f"{rules[0] if rules else '--verify-limit'} needs checked replies: leave out --no-verify")
    if verifies and plan.max_requests:
        raise InputError("--max-requests cannot bound the check of replies, which sends some again: leave it out")
    if verifies and plan.max_rate_rps:
        raise InputError("--max-rate cannot bound the check of replies, which is a closed loop: check with bench run")
    return replace(
        plan,
        slos=tuple(each for each in plan.slos if each not in rules),
        tolerances=tuple(each for each in plan.tolerances if each not in rules),
        wrong_rate=rules[0].strip() if rules else None,
        verify=verifies or plan.verify,
    )


def with_room_for_limits(plan: Plan) -> Plan:
    """The default timeout rises if requests would time out before the limit of a clause, or before users give up."""
    limits_s = [each.limit / 1000 for each in map(parse_clause, plan.slos) if each.metric.name in TIMES]
    if plan.give_up_after:
        limits_s += limits_in("--give-up-after", plan.give_up_after).values()
    longest_s = max(limits_s, default=0)
    return replace(plan, timeout_s=plan.timeout_for(longest_s)) if longest_s > plan.timeout_s else plan
