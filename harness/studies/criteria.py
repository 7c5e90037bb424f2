"""What a run is to judge: which rules apply to which profile, and how many requests they need."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from harness.analysis.digest import Digest
from harness.analysis.groups import By, phase_names
from harness.analysis.metric import STREAM_TIMES, TIMES, Metric
from harness.analysis.verdicts.rules import MAX_RULES, Clause, Tolerance, parse_clause, parse_tolerance
from harness.endpoints.target import Target
from harness.errors import InputError, unknown
from harness.settings import Plan
from harness.store.records import Manifest, Question, Rules
from harness.traffic.arrivals import Arrivals
from harness.traffic.profile import Profile
from harness.traffic.trace import Trace

ERROR_TOLERANCE = "error_rate=1%"
SAMPLES_BEYOND = 20
"""The number of requests wanted above each percentile."""
SEARCH_REQUESTS = 1000
ERRORS_EXPECTED = 10

Groups = dict[By, list[str] | None]
"""The group names of each kind. None means that only the target knows them."""


class Criteria:
    """The SLO clauses and tolerances of a run. A default that cannot apply is dropped, and any other is refused."""

    def __init__(self, plan: Plan, default_tolerances: Sequence[str] = (), finds_rate: bool = False) -> None:
        self._plan, self.finds_rate = plan, finds_rate
        slos, given = list(dict.fromkeys(plan.slos)), list(dict.fromkeys(plan.tolerances))
        if len(slos) + len(given) > MAX_RULES:
            raise InputError(f"there are more clauses and tolerances than the limit of {MAX_RULES}")
        self.clauses = list(map(parse_clause, slos))
        self.tolerances = list(map(parse_tolerance, given or default_tolerances))
        self._defaults = [] if given else list(self.tolerances)
        metrics = [each.metric for each in self.tolerances]
        if twice := next((metric for metric in metrics if metrics.count(metric) > 1), None):
            raise InputError(f"{twice} has two tolerances: keep one")
        if metrics and Metric("error_rate") not in metrics:
            self.tolerances.append(parse_tolerance(ERROR_TOLERANCE))
        for clause in self.clauses:
            if finds_rate and clause.metric.higher_is_better:
                raise InputError(f"capacity finds the rate itself, so leave out {clause.text!r}: see --launch-rate")

    @property
    def wanted_requests(self) -> int:
        """The requests that the rules need over all rounds.

        A gate, and each step of a search, computes percentiles from single trials, so each trial must have enough.
        """
        for_each_trial = _requests_for([*self.tolerances, *(self.clauses if self.finds_rate else ())])
        for_each_trial = max(for_each_trial, SEARCH_REQUESTS if self.finds_rate else 0)
        errors = [ERRORS_EXPECTED / each.limit for each in self._rules if each.metric.name == "error_rate"]
        return math.ceil(max([self._plan.rounds * for_each_trial, _requests_for(self.clauses), *errors]))

    def question(self, groups: Mapping[str, Groups], targets: Sequence[Target]) -> Question:
        """Assign the rules to profiles. `groups` has the request groups of each profile."""
        plan = self._plan
        for clause in self.clauses:
            if clause.metric.name in TIMES and clause.limit > plan.timeout_s * 1000:
                raise InputError(f"requests time out before the limit of {clause.text!r}: raise --timeout")
        for rule in self._rules:
            if (group := rule.metric.group) and not any(_applies(rule, each) for each in groups.values()):
                known = {name for each in groups.values() for name in each[group[0]] or ()}
                fault = unknown(group[0], group[1], known) if known else f"no profile has a {group[0]}"
                raise InputError(f"{rule.text!r}: {fault}")

        def texts(rules: Iterable[Clause | Tolerance], own: Groups) -> list[str]:
            return [rule.text for rule in rules if _applies(rule, own)]

        question = Question(
            rules={
                name: Rules(texts(self.clauses, own), texts(self.tolerances, own), texts(self._defaults, own))
                for name, own in groups.items()
            },
            analysis_rounds=plan.analysis_rounds,
            finds_rate=self.finds_rate,
            on_inconclusive=plan.on_inconclusive,
            max_rate_rps=plan.max_rate_rps,
            launch_rate_rps=plan.launch_rate_rps,
        )
        for rule in self._rules:
            for target in targets:
                if rule.metric.name in STREAM_TIMES and target.spec.stream is False and rule not in self._defaults:
                    self.drop(rule, Rules(), f"{target.label} is not streamed")
        return question

    def check_against(self, trial: Digest, manifest: Manifest) -> None:
        """Drop or refuse the rules that a trial shows cannot apply, such as a TTFT on a server that does not stream."""
        rules, label = manifest.question.rules[trial.info.profile], trial.info.target
        for rule in self._rules:
            metric = rule.metric
            # If the baseline has the metric and the candidate has lost it, the rule stays, and cannot pass.
            is_kept = rule in self._defaults and label != manifest.targets[0].label
            if rule.text in (*rules.slos, *rules.tolerances) and not is_kept:
                if metric.is_lacking_in(trial):
                    self.drop(rule, rules, f"the replies of {label} have no {metric.name}")
                elif (
                    metric.group
                    and metric.group[0] == "model"
                    and metric.group[1] not in re.split(r" \+ | \(", trial.info.model)
                ):
                    self.drop(rule, rules, f"{label} was asked for {trial.info.model}")

    def drop(self, rule: Clause | Tolerance, rules: Rules, cause: str) -> None:
        if rule not in self._defaults:
            raise InputError(f"{rule.text!r} cannot be judged, as {cause}: leave it out")
        rules.tolerances = [text for text in rules.tolerances if text != rule.text]
        rules.dropped[rule.text] = cause

    @property
    def throughput(self) -> Tolerance | None:
        return next((each for each in self.tolerances if each.metric == Metric("throughput")), None)

    def is_default(self, tolerance: Tolerance) -> bool:
        return tolerance in self._defaults

    @property
    def _rules(self) -> list[Clause | Tolerance]:
        return [*self.clauses, *self.tolerances]


def _requests_for(rules: Iterable[Clause | Tolerance]) -> float:
    return max((round(SAMPLES_BEYOND * 100 / (100 - (each.metric.percent or 0))) for each in rules), default=0)


def groups_of(source: Profile | Trace, plan: Plan) -> Groups:
    models = [each.model for each in source.classes if each.model]
    arrivals = source.settings if isinstance(source, Profile) and not plan.concurrency else Arrivals()
    return {
        "model": models if len(models) == len(source.classes) else None,
        "length": [each.name for each in source.classes],
        "phase": phase_names(arrivals.spikes, arrivals.stages),
        "turn": None if plan.turns or (isinstance(source, Profile) and source.settings.turns) else [],
    }


def _applies(rule: Clause | Tolerance, groups: Groups) -> bool:
    return not (group := rule.metric.group) or (names := groups[group[0]]) is None or group[1] in names
