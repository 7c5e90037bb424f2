"""`bench gate`: shuffled pairs of trials, and once more as many for the metrics that they left open."""

from collections.abc import Sequence

from harness.analysis.comparison import THROUGHPUT
from harness.analysis.validity import died
from harness.analysis.verdicts.gate import gate_checks, should_extend
from harness.errors import InputError
from harness.experiment.experiment import Experiment
from harness.experiment.manifest import profile_info
from harness.experiment.plan.settings import Settings, as_arguments, overlaid
from harness.experiment.progress import Progress
from harness.experiment.servers.target import is_running_already
from harness.experiment.stored.gate import StoredGate, adopt
from harness.experiment.stored.side import Stored, read_stored
from harness.results.folder import ResultsFolder
from harness.results.records import Manifest
from harness.results.trial import Trial
from harness.traffic.catalog import built_in_profiles
from harness.traffic.workload import Workload


def prepare_gate(texts: Sequence[str], settings: Settings, progress: Progress) -> "Gate | StoredGate":
    baseline, candidate = sides = [read_stored(text) for text in texts]
    return (
        StoredGate(texts, baseline, candidate, settings)
        if baseline and candidate
        else Gate(texts, sides, settings, progress)
    )


class Gate:
    def __init__(
        self, texts: Sequence[str], sides: Sequence[Stored | None], settings: Settings, progress: Progress
    ) -> None:
        """At most one side is stored, and the other then repeats its workload."""
        self._stored = stored = sides[0] or sides[1]
        self._trials: list[Trial] = []
        live = [text for text, side in zip(texts, sides, strict=True) if not side]
        if stored:
            self._experiment = experiment = Experiment(
                "gate", live, _repeating(stored, settings), progress, stored.paces()
            )
            stored.require_profiles(experiment.sources)
            stored.require_workload(
                {name: profile_info(each, experiment.options) for name, each in experiment.known.items() if each}
            )
            self._trials = adopt(sides, self._manifest, experiment.criteria)
            self._manifest.arguments = ["gate", *texts, *as_arguments(settings)]
            # As the stored side has them, so that this folder can be the next gate's baseline.
            self._manifest.settings |= {key: stored.manifest.settings.get(key) for key in ("load", "duration_s")}
        else:
            self._experiment = Experiment("gate", live, settings, progress)
        self._settle_throughput(may_saturate="load" in settings)
        self._experiment.reach_targets()

    @property
    def _manifest(self) -> Manifest:
        return self._experiment.manifest

    def run(self, results: ResultsFolder) -> None:
        experiment = self._experiment
        experiment.begin(results)
        for trial in self._trials:
            results.copy_in(trial)
        first, *extended = self._manifest.question.looks
        plans = []
        for name in experiment.sources:
            workloads = [experiment.settle(name), *([self._saturating(name)] if self._saturates(name) else [])]
            plans += workloads
            if len(workloads) > 1:
                experiment.progress.say(f"{name}: and as many at saturation, to gate throughput")
            if not self._pairs(workloads, range(1, first + 1)):
                return
        if extended and should_extend(checks := gate_checks(self._manifest, self._trials)):
            undecided = {
                (check.profile, check.metric == str(THROUGHPUT) and not experiment.options.concurrency)
                for check in checks
                if check.verdict == "inconclusive"
            }
            experiment.progress.say(f"inconclusive after {first} rounds: extending once, to {extended[0]}")
            self._pairs(
                [each for each in plans if (each.name, each.is_probe) in undecided], range(first + 1, extended[0] + 1)
            )

    def _pairs(self, workloads: Sequence[Workload], numbers: range) -> bool:
        """False if a target died, which settles the gate."""
        for pair in self._experiment.rounds(workloads, numbers):
            self._trials += pair
            if any(map(died, pair)):
                return False
        return True

    def _settle_throughput(self, may_saturate: bool) -> None:
        """In an open loop it takes saturating trials, which not every gate may have."""
        experiment = self._experiment
        criteria, options, rules = experiment.criteria, experiment.options, self._manifest.question.rules
        for name in filter(self._saturates, experiment.sources):
            assert criteria.throughput
            has_url = any(map(is_running_already, experiment.targets))
            if options.max_requests:
                criteria.drop(criteria.throughput, rules[name], "--max-requests cannot bound a saturating trial")
            elif has_url and criteria.is_default(criteria.throughput) and not may_saturate:
                criteria.drop(criteria.throughput, rules[name], "a URL is not loaded to saturation unasked")

    def _saturates(self, name: str) -> bool:
        tolerance, known = self._experiment.criteria.throughput, self._experiment.known[name]
        is_gated = tolerance is not None and tolerance.text in self._manifest.question.rules[name].tolerances
        return is_gated and not (known and known.concurrency)

    def _saturating(self, name: str) -> Workload:
        """The same closed loop for both sides, with enough users for either."""
        experiment = self._experiment
        if self._stored:
            probes = self._stored.saturating(name)
        else:
            found = [
                experiment.probe(each, name, must_answer=each is experiment.targets[0]) for each in experiment.targets
            ]
            probes = list(filter(None, found))
        timing = max((each.info.timing for each in probes), key=lambda timing: timing.duration_s)
        return experiment.saturating(name, max(each.info.concurrency or 1 for each in probes), timing)


def _repeating(stored: Stored, settings: Settings) -> Settings:
    if "profile" not in settings and (files := stored.profiles.keys() - built_in_profiles().keys()):
        raise InputError(f"{stored.name} ran {min(files)}, from a file: give it with --profile")
    given = settings | {"extend": False}
    if given.pop("load", None) not in (None, stored.manifest.settings.get("load")):
        raise InputError(f"{stored.name} has its own rate, which the other side repeats: leave out --load")
    stored.require_rounds(max(2, given.get("rounds", 0)))
    return overlaid(stored.settings(), given)
