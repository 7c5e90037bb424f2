"""Find each target's highest rate. The searches take turns in shuffled order, so that drift favours no target."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from msgspec.structs import replace

from harness.analysis.conversations import whole_conversations
from harness.analysis.digest import Digest, finished, rounds_in, trials_of, usable
from harness.analysis.evidence import Evidence
from harness.analysis.result import mean_lengths, merge
from harness.analysis.summary import conclude, describe, profile_names
from harness.analysis.verdicts.health_checks import deny_pass
from harness.analysis.verdicts.rules import clauses_of
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.holds import LongHolds
from harness.plan.inputs import order_of
from harness.plan.shapes import Shapes
from harness.settings import Plan
from harness.store.manifest import Manifest
from harness.store.summary import SEARCH_RUNS, UNFINISHED, Check, ConversationLoad, CurvePoint, Finding, in_words
from harness.studies.climb import sizing_trials
from harness.studies.experiment import Experiment
from harness.studies.looks import may_go_on, with_looks
from harness.studies.rate_guides import rounded_rps
from harness.studies.rate_point import Point, Step
from harness.studies.rate_search import RateSearch
from harness.studies.recovery import add_recovery, find_recovery, recovery_allowance_s, time_notice
from harness.studies.replica_needs import Held, add_replica_needs
from harness.studies.search_plan import (
    FIRST_OF_MAX_RATE,
    FIRST_OF_PEAK,
    Start,
    Starts,
    long_holds_s,
    search_design,
    search_inputs,
    start_of,
)
from harness.studies.sizing import rough_peak_rps
from harness.studies.study import Judgement, Observer, PlannedTrial, Script, Study
from harness.studies.verify import verify
from harness.traffic.mix import Mix
from harness.traffic.workload import Workload

Searches = dict[tuple[str, str], RateSearch]
"""By target and profile."""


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
        has_retries = any(each.info.patience.retries for each in digests)
        for capacity in summary.capacity if has_retries else ():
            found = _replayed(self.manifest, digests, capacity.target, capacity.profile)
            storms = add_recovery(capacity, found, self.manifest, digests)
            summary.findings = storms + [each for each in summary.findings if not _is_among(each, storms)]
        conclude(summary, self.manifest, digests)
        return Judgement(summary, evidence)


def _is_among(finding: Finding, others: Sequence[Finding]) -> bool:
    return (finding.code, finding.target, finding.profile) in {
        (each.code, each.target, each.profile) for each in others
    }


def _script(experiment: Experiment, given_rps: Mapping[str, float]) -> Script[None]:
    """Targets that cannot be up together are all sized by the first, so that each is started once."""
    starts: dict[str, dict[str, Start]] = {}
    is_together = order_of(experiment.targets, experiment.inputs.plan) == "together"
    for name in experiment.inputs.profiles:
        first = yield from start_of(experiment, experiment.targets[0], name, given_rps.get(name))
        starts[name] = {each.label: first._replace(predicted_rps=None) for each in experiment.targets}
        starts[name][experiment.targets[0].label] = first
        for target in experiment.targets[1:] if is_together else ():
            starts[name][target.label] = yield from start_of(experiment, target, name, given_rps.get(name))
    allowance_s = recovery_allowance_s(experiment, starts)
    searches = yield from search(experiment, starts, allowance_s)
    if not allowance_s:
        return
    # A storm may leave work behind, so none is raised until every capacity has been measured.
    waiting = [(target, name) for target in experiment.targets for name in starts]
    for number, (target, name) in enumerate(waiting):
        share_s = min(experiment.left_s, allowance_s) / (len(waiting) - number)
        spent_s, label = experiment.spent_s, target.label
        yield from find_recovery(experiment, target, name, starts[name][label], searches[label, name], share_s)
        allowance_s -= experiment.spent_s - spent_s


def search(experiment: Experiment, starts: Starts, recovery_s: float = 0) -> Script[Searches]:
    """A default budget grows by `recovery_s`, which the searches leave unspent. Of the user's own, they come first."""
    inputs, targets = experiment.inputs, experiment.targets
    design = search_design(inputs, targets, starts, experiment.spent_s)
    reserved_s = 0.0
    if design.budget_s and not inputs.plan.budget_s:
        reserved_s = recovery_s
        design = replace(design, budget_s=design.budget_s + reserved_s)
    experiment.adopt(design, soonest_s=long_holds_s(inputs, starts) if all(design.predicted_rps.values()) else 0)
    if recovery_s:
        experiment.observer.say(time_notice(recovery_s))
    searches: Searches = {}
    for number, name in enumerate(inputs.profiles):
        confirming = ", and then confirming it" * bool(clauses_of(experiment.manifest.question, name))
        experiment.observer.say(f"{name}: searching for the highest rate{confirming}")
        share_s = (experiment.left_s - reserved_s) / (len(inputs.profiles) - number) / len(targets)
        for together in [[each] for each in targets] if design.order == "one_at_a_time" else [targets]:
            searches |= yield from _search_in_turns(experiment, name, together, starts[name], share_s)
    return searches


def _search_in_turns(
    experiment: Experiment, name: str, targets: Sequence[Target], starts: Mapping[str, Start], share_s: float
) -> Script[Searches]:
    manifest, profile = experiment.manifest, experiment.inputs.profiles[name]
    clauses = clauses_of(manifest.question, name)
    searches = {each.label: RateSearch(clauses, manifest, sizing_trials(experiment, each, name)) for each in targets}
    steps: dict[str, Step | None] = {}
    left_s = {}
    for target in targets:
        spent_s = experiment.spent_s
        if not (rate_rps := starts[target.label].rate_rps):
            peak_rps = yield from rough_peak_rps(experiment, target, name)
            rate_rps = rounded_rps(FIRST_OF_PEAK * peak_rps / profile.mean_turns)
        steps[target.label] = Step("search", rate_rps)
        left_s[target.label] = share_s - (experiment.spent_s - spent_s)
        if all(each.name != name for each in experiment.manifest.profiles):
            experiment.record(profile.at_rate(rate_rps))
    while any(steps.values()):
        for target in experiment.shuffled(targets):
            if not (step := steps[target.label]):
                continue
            own = searches[target.label]
            planned = _planned(experiment, target, name, own, step, starts[target.label].holds, left_s[target.label])
            [trial] = yield from experiment.play(planned)
            own.add(trial)
            left_s[target.label] -= trial.info.load_s or 0
            if step.role == "search":
                missed = next(point.missed for point in own.tries.points if point.step == step)
                experiment.observer.say(f"    missed: {in_words(missed)}" if missed else "    met")
            steps[target.label] = own.next_step(left_s[target.label])
            if not steps[target.label]:
                yield from verify(experiment, planned, own.tries.reported.trials[-1])
    for own in searches.values():
        experiment.stop("budget" if own.next_step() else "decided")
    return {(label, name): own for label, own in searches.items()}


def _planned(
    experiment: Experiment,
    target: Target,
    name: str,
    own: RateSearch,
    step: Step,
    holds: LongHolds | None,
    left_s: float,
) -> PlannedTrial:
    """A confirmation of long requests goes on unbroken for as long as the search would stay at its rate."""
    title = f"{'try' if step.role == 'search' else 'confirm'} {step.rate_rps:g}/s"
    workload, number = experiment.inputs.profiles[name].at_rate(step.rate_rps), len(own.tries.in_order) + 1
    if not holds:
        return PlannedTrial(title, target, workload, step.role, number)
    holds = _for_its_blend(holds, workload)
    workload = holds.fitted(workload, is_search=step.role == "search")
    trial = PlannedTrial(title, target, workload, step.role, number, seed=holds.typical_seed(workload, number))
    if step.role == "search" or not may_go_on(workload, experiment):
        return trial

    def is_answered(hold: Digest) -> bool:
        return not hold.is_valid or own.after(hold).next_step(left_s - hold.info.timing.load_s) != step

    return with_looks(
        trial,
        experiment.design,
        rounds_played=rounds_in(own.holds_at(step)),
        left_s=left_s,
        latency_s=holds.latency_s(workload),
        is_answered=is_answered,
    )


def _for_its_blend(holds: LongHolds, workload: Workload) -> LongHolds:
    """Raising one tenant changes the mean lengths, by which a hold is sized."""
    mix = workload.source
    if not (isinstance(mix, Mix) and mix.raised and workload.rate_rps and holds.speed.streams):
        return holds
    rates_rps = mix.rates_rps(workload.rate_rps)
    members = [each._replace(rate_rps=rate_rps) for each, rate_rps in zip(mix.members, rates_rps, strict=True)]
    blend = Shapes.of(dataclasses.replace(workload, source=dataclasses.replace(mix, members=members)))
    shapes = dataclasses.replace(
        holds.speed.shapes, mean_prompt_tokens=blend.mean_prompt_tokens, mean_output_tokens=blend.mean_output_tokens
    )
    return dataclasses.replace(holds, speed=dataclasses.replace(holds.speed, shapes=shapes))


def judge_searches(manifest: Manifest, digests: Sequence[Digest]) -> Judgement:
    """Replay each search from its trials. Each result describes the trials at the rate that was found."""
    searches = {
        (target.label, profile): _replayed(manifest, digests, target.label, profile)
        for target in manifest.targets
        for profile in profile_names(manifest)
    }
    evidence = {key: Evidence(usable(own.tries.reported.trials)) for key, own in searches.items() if own.tries.points}
    summary = describe(manifest, digests, evidence)
    for (target, profile), own in searches.items():
        if not own.tries.points:
            reason = "the run was stopped before its search"
            summary.checks.append(
                Check(target=target, profile=profile, rule=SEARCH_RUNS, verdict="inconclusive", reason=reason)
            )
            continue
        summary.capacity.append(capacity := own.conclusion(was_interrupted=bool(manifest.ended_early)))
        capacity.curve = list(map(_curve_point, own.tries.points))
        capacity.tenant = own.tries.reported.trials[0].info.raised_tenant
        capacity.predicted_rps = manifest.design.predicted_rps.get(profile, {}).get(target)
        if capacity.max_rps or capacity.at_least_rps:
            capacity.conversations = _conversation_load(own.tries.reported)
        capacity.mean_prompt_tokens, capacity.mean_output_tokens = mean_lengths(own.tries.reported.trials)
        [result] = (each for each in summary.results if (each.target, each.profile) == (target, profile))
        trials, clauses = finished(trials_of(digests, target, profile)), clauses_of(manifest.question, profile)
        add_replica_needs(capacity, Held(result, own.tries.reported.trials, trials, clauses))
        if own.tries.reported.step.role == "measured":
            summary.checks += (checks := own.tries.reported.checks)
            for check in checks if capacity.limited_by == UNFINISHED else ():
                deny_pass(check, "the search was stopped before its end")
    return Judgement(summary, evidence)


def _replayed(manifest: Manifest, digests: Sequence[Digest], target: str, profile: str) -> RateSearch:
    return RateSearch(clauses_of(manifest.question, profile), manifest, finished(trials_of(digests, target, profile)))


def _conversation_load(point: Point) -> ConversationLoad | None:
    """The users at once follow from Little's law: each stays for the whole life of a conversation."""
    if recorded := point.trials[0].info.recorded_sessions:
        rate_rps = point.step.rate_rps
        return ConversationLoad(requests_per_s=rate_rps * recorded.mean_turns, users=rate_rps * recorded.mean_life_s)
    if not all(trial.measured.turn.any() for trial in point.trials):
        return None
    played = [whole_conversations(each.requests, each.info.timing.duration_s) for each in point.trials]
    conversations = [each.groupby("conversation") for each in played]
    turns = np.concatenate([each.size() for each in conversations])
    lives_s = np.concatenate([each.ended_s.max() - each.due_s.min() for each in conversations])
    rate_rps = point.step.rate_rps
    return ConversationLoad(requests_per_s=rate_rps * float(turns.mean()), users=rate_rps * float(lives_s.mean()))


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
        tenants=result.tenants,
        figures={check.metric: check.value for check in point.checks if check.metric},
    )
