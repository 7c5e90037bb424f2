"""Find each target's highest rate. The searches take turns in shuffled order, so that drift favours no target."""

from collections.abc import Mapping, Sequence
from typing import Self

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.result import merge
from harness.analysis.summary import conclude, describe, finished, profile_names, trials_of
from harness.analysis.verdicts.health_checks import deny_pass
from harness.analysis.verdicts.rules import clauses_of
from harness.errors import InputError
from harness.settings import Plan
from harness.store.records import Manifest
from harness.store.summary import SEARCH_RUNS, Check, CurvePoint, in_words
from harness.studies.criteria import Criteria
from harness.studies.planner import VERDICT_ROUNDS, Planner
from harness.studies.rate_search import Point, RateSearch, Step, rounded_rps
from harness.studies.study import Judgement, Observer, PlannedTrial, Script, Study

FIRST_FRACTION = 0.3
"""A search starts at this fraction of the peak throughput, or of `--max-rate`."""
SEARCH_ROUND = 1
"""Every step of a search uses this round's schedule. Confirmations use the later rounds."""


class CapacitySearch(Study):
    @classmethod
    def prepare(cls, targets: Sequence[str], plan: Plan, observer: Observer) -> Self:
        if plan.max_requests:
            raise InputError("--max-requests cannot bound a search, whose length is not known: use --max-rate")
        if plan.rate_rps and plan.max_rate_rps and plan.rate_rps > plan.max_rate_rps:
            raise InputError("--rate is the first rate to try, so it cannot be above --max-rate")
        planner = rate_search_planner(targets, plan, observer)
        first_rps = {}
        for name, profile in planner.profiles.items():
            # Under --max-rate there is no probe, since no rate bounds a closed loop.
            if rate_rps := plan.rate_rps or profile.source.own_rps or FIRST_FRACTION * (plan.max_rate_rps or 0):
                first_rps[name] = rounded_rps(min(rate_rps, plan.max_rate_rps or rate_rps))
                profile.at_rate(first_rps[name])  # raises now if such a trial would be too large
        return cls(planner.manifest, _script(planner, first_rps), planner.requirements)

    def judge(self, digests: Sequence[Digest]) -> Judgement:
        summary, evidence = judge_searches(self.manifest, digests)
        conclude(summary, self.manifest)
        return Judgement(summary, evidence)


def rate_search_planner(targets: Sequence[str], plan: Plan, observer: Observer) -> Planner:
    plan = plan.with_defaults(Plan.of(rounds=VERDICT_ROUNDS, extend=True))
    return Planner(targets, plan, observer, Criteria(plan, finds_rate=True))


def _script(planner: Planner, given_rps: Mapping[str, float]) -> Script[None]:
    for name in planner.profiles:
        first_rps = {}
        for target in planner.targets:
            first_rps[target.label] = given_rps.get(name) or rounded_rps(
                FIRST_FRACTION * (yield from planner.required_probe(target, name)).peak_rps
            )
        yield from search_profile(planner, name, first_rps)


def search_profile(planner: Planner, name: str, first_rps: Mapping[str, float]) -> Script[None]:
    """Run every target's search on one profile. `first_rps` gives each target's starting rate."""
    question, profile = planner.manifest.question, planner.profiles[name]
    clauses = clauses_of(question, name)
    confirming = f", then {question.analysis_rounds[0]} or more to confirm it" if clauses else ""
    planner.observer.say(f"{name}: searching for the highest rate, in about 8 trials for each target{confirming}")
    searches = {label: RateSearch(clauses, question) for label in first_rps}
    steps: dict[str, Step | None] = {label: Step("search", rate_rps) for label, rate_rps in first_rps.items()}
    planner.record(profile.at_rate(min(first_rps.values())))
    while any(steps.values()):
        for target in planner.shuffled_targets():
            if step := steps[target.label]:
                search, confirms = searches[target.label], step.role == "measured"
                title = f"{'confirm' if confirms else 'try'} {step.rate_rps:g}/s"
                number = SEARCH_ROUND + (search.rounds + 1 if confirms else 0)
                trial = PlannedTrial(title, target, profile.at_rate(step.rate_rps), step.role, number)
                search.add(*(yield from planner.run(trial)))
                if not confirms:
                    missed = next(point.missed for point in search.points if point.step == step)
                    planner.observer.say(f"    missed: {in_words(missed)}" if missed else "    met")
                steps[target.label] = search.next_step()


def judge_searches(manifest: Manifest, digests: Sequence[Digest]) -> Judgement:
    """Replay each search from its trials. Each result describes the trials at the rate that was found."""
    question = manifest.question
    searches = {
        (target.label, profile): RateSearch(
            clauses_of(question, profile), question, finished(trials_of(digests, target.label, profile))
        )
        for target in manifest.targets
        for profile in profile_names(manifest)
    }
    evidence = {key: Evidence(search.reported.trials) for key, search in searches.items() if search.points}
    summary = describe(manifest, digests, evidence)
    for (target, profile), search in searches.items():
        if not search.points:
            reason = "the run was stopped before its search"
            summary.checks.append(
                Check(target=target, profile=profile, rule=SEARCH_RUNS, verdict="inconclusive", reason=reason)
            )
            continue
        summary.capacity.append(capacity := search.conclusion())
        capacity.curve = list(map(_curve_point, search.points))
        if search.reported.step.role == "measured":
            summary.checks += (checks := search.reported.checks)
            for check in checks if search.next_step() else ():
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
        missed=point.missed,
    )
