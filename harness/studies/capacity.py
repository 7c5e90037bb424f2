"""`bench capacity`: each target's search, a step at a time and in shuffled turns, so that drift favours none."""

from collections.abc import Mapping, Sequence

from harness.analysis.peak import probe_rps
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.runner.progress import Progress
from harness.settings import Settings
from harness.store.folder import ResultsFolder
from harness.studies.planner import Experiment
from harness.studies.rate_search import Search, Step, rounded_rps

FIRST_FRACTION = 0.3
SEARCH_ROUND = 1
"""Every step of a search has this round's schedule. Confirmations take the later ones."""


class CapacitySearch:
    def __init__(self, texts: Sequence[str], settings: Settings, progress: Progress) -> None:
        if "max_requests" in settings:
            raise InputError("--max-requests cannot bound a search, whose length is not known: use --max-rate")
        self._experiment = experiment = Experiment("capacity", texts, settings, progress)
        rate_rps, most_rps = experiment.options.rate_rps, experiment.manifest.question.max_rate_rps
        if rate_rps and most_rps and rate_rps > most_rps:
            raise InputError("--rate is the first rate to try, so it cannot be above --max-rate")
        self._first_rps: dict[str, float] = {}
        for name, source in experiment.sources.items():
            # A probe is a closed loop, which no rate bounds.
            if first_rps := rate_rps or source.own_rps or FIRST_FRACTION * (most_rps or 0):
                self._first_rps[name] = rounded_rps(min(first_rps, most_rps or first_rps))
                experiment.workload_at(self._first_rps[name], name)
        experiment.reach_targets()

    def run(self, results: ResultsFolder) -> None:
        experiment = self._experiment
        experiment.begin(results)
        for name in experiment.sources:
            search_profile(
                experiment, name, {each.label: self._first_rate_rps(each, name) for each in experiment.targets}
            )

    def _first_rate_rps(self, target: Target, name: str) -> float:
        if name in self._first_rps:
            return self._first_rps[name]
        best = self._experiment.probe(target, name, must_answer=True)
        assert best
        return rounded_rps(FIRST_FRACTION * probe_rps(best))


def search_profile(experiment: Experiment, name: str, first_rps: Mapping[str, float]) -> None:
    question = experiment.manifest.question
    clauses = clauses_by_profile(question)[name]
    confirming = f", then {question.looks[0]} or more to confirm it" if clauses else ""
    experiment.progress.say(f"{name}: searching for the highest rate, in about 8 trials for each target{confirming}")
    searches = {label: Search(clauses, question) for label in first_rps}
    steps: dict[str, Step | None] = {label: Step("search", rate_rps) for label, rate_rps in first_rps.items()}
    experiment.record(experiment.workload_at(min(first_rps.values()), name))
    while any(steps.values()):
        for target in experiment.shuffled():
            if step := steps[target.label]:
                search, workload = searches[target.label], experiment.workload_at(step.rate_rps, name)
                number = SEARCH_ROUND + (search.rounds + 1 if step.kind == "round" else 0)
                what = f"{'confirm' if step.kind == 'round' else 'try'} {step.rate_rps:g}/s"
                search.add(experiment.trial(what, target, workload, number, step.kind))
                if step.kind == "search":
                    missed = next(point.missed for point in search.points if point.step == step)
                    experiment.progress.say(f"    missed: {missed}" if missed else "    met")
                steps[target.label] = search.next_step()
