"""Find each target's highest rate. The searches take turns in shuffled order, so that drift favours no target."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

from harness.analysis.digest import Digest, finished, trials_of, usable
from harness.analysis.evidence import Evidence
from harness.analysis.result import merge
from harness.analysis.summary import conclude, describe, profile_names
from harness.analysis.verdicts.health_checks import deny_pass
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.parse import parse_targets
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.inputs import TRIAL_TIME_PER_WINDOW, Inputs, Pacing, order_of, read_inputs
from harness.settings import Plan
from harness.store.records import Design, Manifest
from harness.store.summary import SEARCH_RUNS, UNFINISHED, Check, CurvePoint, in_words
from harness.studies.experiment import Experiment
from harness.studies.rate_point import Point, Step
from harness.studies.rate_search import RateSearch, rounded_rps
from harness.studies.sizing import rough_peak_rps
from harness.studies.study import Judgement, Observer, PlannedTrial, Script, Study

FIRST_OF_PEAK, FIRST_OF_MAX_RATE = 0.5, 0.3
"""A search starts at this fraction of the peak throughput, or of `--max-rate`."""
LOOKS = (5, 8, 12, 20)
WINDOWS_PER_SEARCH = 21
"""The default budget of one search holds this many trials of the shortest default length."""


class CapacitySearch(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        if plan.max_requests:
            raise InputError("--max-requests cannot bound a search, whose length is not known: use --max-rate")
        if plan.rate_rps and plan.max_rate_rps and plan.rate_rps > plan.max_rate_rps:
            raise InputError("--rate is the first rate to try, so it cannot be above --max-rate")
        experiment = Experiment(search_inputs(targets, plan, len(targets)), observer)
        first_rps = {}
        for name, profile in experiment.inputs.profiles.items():
            # Under --max-rate there is no probe, since no rate bounds a closed loop.
            if rate_rps := plan.rate_rps or profile.source.own_rps or FIRST_OF_MAX_RATE * (plan.max_rate_rps or 0):
                first_rps[name] = rounded_rps(min(rate_rps, plan.max_rate_rps or rate_rps))
                profile.at_rate(first_rps[name])  # raises now if such a trial would be too large
        return cls(experiment.manifest, _script(experiment, first_rps), experiment.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        summary, evidence = judge_searches(self.manifest, digests)
        conclude(summary, self.manifest)
        return Judgement(summary, evidence)


def search_inputs(texts: Sequence[str], plan: Plan, searches: int) -> Inputs:
    """`searches` is the number of targets that will be searched on each profile."""
    window_s = max(each.shortest_default_window_s for each in parse_targets(texts, plan))
    windows = WINDOWS_PER_SEARCH * searches
    pacing = Pacing(LOOKS[0], math.ceil(windows * window_s * TRIAL_TIME_PER_WINDOW), windows // len(texts))
    return read_inputs(texts, plan, pacing, finds_rate=True)


def search_design(inputs: Inputs, targets: Sequence[Target]) -> Design:
    """The looks are those of each confirmation. The default budget grows to hold the user's own window."""
    order = order_of(targets, inputs.plan)
    if inputs.max_rounds:
        looks = (*(each for each in LOOKS if each < inputs.max_rounds), inputs.max_rounds)
        return Design(order=order, looks=looks, budget_s=inputs.plan.budget_s)
    holds_s = sum(each.timing_at(each.source.own_rps).load_s for each in inputs.profiles.values())
    needed_s = inputs.pacing.holds * len(inputs.targets) * holds_s
    budget_s = inputs.plan.budget_s or max(inputs.default_budget_s, needed_s)
    return Design(order=order, looks=LOOKS, limit="budget", budget_s=budget_s)


def _script(experiment: Experiment, given_rps: Mapping[str, float]) -> Script[None]:
    experiment.adopt(search_design(experiment.inputs, experiment.targets))
    for name in experiment.inputs.profiles:
        yield from search_profile(
            experiment, name, dict.fromkeys((each.label for each in experiment.targets), given_rps.get(name))
        )


def search_profile(experiment: Experiment, name: str, first_rps: Mapping[str, float | None]) -> Script[None]:
    """Run every target's search on one profile. A target with no first rate is probed for one."""
    confirming = ", and then confirming it" * bool(clauses_of(experiment.manifest.question, name))
    experiment.observer.say(f"{name}: searching for the highest rate{confirming}")
    profiles_left = len(experiment.inputs.profiles) - list(experiment.inputs.profiles).index(name)
    share_s = experiment.left_s / profiles_left / len(experiment.targets)
    for together in (
        [[each] for each in experiment.targets] if experiment.design.order == "one_at_a_time" else [experiment.targets]
    ):
        yield from _search_in_turns(experiment, name, together, first_rps, share_s)


def _search_in_turns(
    experiment: Experiment, name: str, targets: Sequence[Target], first_rps: Mapping[str, float | None], share_s: float
) -> Script[None]:
    question, profile = experiment.manifest.question, experiment.inputs.profiles[name]
    searches = {each.label: RateSearch(clauses_of(question, name), experiment.manifest) for each in targets}
    steps: dict[str, Step | None] = {}
    left_s = {}
    for target in targets:
        spent_s = experiment.spent_s
        rate_rps = first_rps[target.label] or rounded_rps(
            FIRST_OF_PEAK * (yield from rough_peak_rps(experiment, target, name))
        )
        steps[target.label], left_s[target.label] = (
            Step("search", rate_rps),
            share_s - (experiment.spent_s - spent_s),
        )
        if all(each.name != name for each in experiment.manifest.profiles):
            experiment.record(profile.at_rate(rate_rps))
    while any(steps.values()):
        for target in experiment.shuffled(targets):
            if not (step := steps[target.label]):
                continue
            search, confirms = searches[target.label], step.role == "measured"
            title = f"{'confirm' if confirms else 'try'} {step.rate_rps:g}/s"
            [trial] = yield from experiment.play(
                PlannedTrial(title, target, profile.at_rate(step.rate_rps), step.role, len(search.trials) + 1)
            )
            search.add(trial)
            left_s[target.label] -= trial.info.load_s or 0
            if not confirms:
                missed = next(point.missed for point in search.points if point.step == step)
                experiment.observer.say(f"    missed: {in_words(missed)}" if missed else "    met")
            steps[target.label] = search.next_step(left_s[target.label])
    for search in searches.values():
        experiment.stop("budget" if search.next_step() else "decided")


def judge_searches(manifest: Manifest, digests: Sequence[Digest]) -> Judgement:
    """Replay each search from its trials. Each result describes the trials at the rate that was found."""
    question = manifest.question
    searches = {
        (target.label, profile): RateSearch(
            clauses_of(question, profile), manifest, finished(trials_of(digests, target.label, profile))
        )
        for target in manifest.targets
        for profile in profile_names(manifest)
    }
    evidence = {key: Evidence(usable(search.reported.trials)) for key, search in searches.items() if search.points}
    summary = describe(manifest, digests, evidence)
    for (target, profile), search in searches.items():
        if not search.points:
            reason = "the run was stopped before its search"
            summary.checks.append(
                Check(target=target, profile=profile, rule=SEARCH_RUNS, verdict="inconclusive", reason=reason)
            )
            continue
        summary.capacity.append(capacity := search.conclusion(was_interrupted=bool(manifest.ended_early)))
        capacity.curve = list(map(_curve_point, search.points))
        if search.reported.step.role == "measured":
            summary.checks += (checks := search.reported.checks)
            for check in checks if capacity.limited_by == UNFINISHED else ():
                deny_pass(check, "the search was stopped before its end")
    return Judgement(summary, evidence)


def _curve_point(point: Point) -> CurvePoint:
    result = merge(Evidence(point.trials), [])
    return CurvePoint(
        stage="search" if point.step.role == "search" else "confirmation",
        rate_rps=point.step.rate_rps,
        rounds=result.rounds,
        throughput_rps=result.throughput_rps,
        requests=result.requests,
        latency_ms=result.latency_ms,
        ttft_ms=result.ttft_ms,
        tpot_ms=result.tpot_ms,
        itl_ms=result.itl_ms,
        output_tokens_per_s=result.output_tokens_per_s,
        missed=None if point.is_unproven else point.missed,
        unproven=point.missed if point.is_unproven else None,
    )
