"""A run's targets, profiles and question, and the probes and rounds that every command is made of."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from harness.analysis.peak import best_probe, is_settled, probe_rps
from harness.endpoints.target import ReferenceTarget, Target, is_running_already, parse_targets
from harness.errors import TargetError
from harness.options import Options, options_from
from harness.runner.live import TrialRunner
from harness.runner.progress import Progress
from harness.settings import Settings, as_arguments, overlaid
from harness.store.folder import ResultsFolder
from harness.store.trial import Trial
from harness.studies.criteria import Criteria, groups_of
from harness.studies.manifest import new_manifest, profile_info
from harness.studies.workloads import (
    DEFAULT_LOAD,
    GATE_LOAD,
    check_request_budget,
    check_source,
    check_workers,
    known_workload,
    workload_at,
)
from harness.traffic.catalog import load_profiles
from harness.traffic.rows import Vocabulary
from harness.traffic.timing import Timing
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.workload import Workload

VERDICT_ROUNDS = 5
PLAIN_ROUNDS = {"compare": 3, "run": 1}
TUNING_ROUNDS = 3


class Experiment:
    def __init__(
        self,
        command: str,
        target_texts: Sequence[str],
        settings: Settings,
        progress: Progress,
        paces: Mapping[str, Settings] | None = None,
    ) -> None:
        """Checks all that it can without a target. `paces` holds, by profile, what `settings` may leave open."""
        self.progress = progress
        self.criteria = Criteria(command, settings)
        rounds = VERDICT_ROUNDS if self.criteria.clauses else PLAIN_ROUNDS.get(command, VERDICT_ROUNDS)
        defaults = Settings(rounds=TUNING_ROUNDS if command == "tune" else rounds, extend=command not in PLAIN_ROUNDS)
        self.options = self._options_for(overlaid(defaults, settings))
        self.targets = parse_targets(target_texts, self.options.request)
        check_workers(self.options, self.targets)
        tokenizer = Tokenizer(self.options.tokenizer) if self.options.tokenizer else None
        self._vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
        self.sources = load_profiles(self.options.profiles, self.options.sources, tokenizer)
        groups = {name: groups_of(source, self.options) for name, source in self.sources.items()}
        question = self.criteria.question(groups, self.options, self.targets)
        self.manifest = new_manifest(
            command, [*target_texts, *as_arguments(settings)], self.targets, self.options, question
        )
        self.known: dict[str, Workload | None] = {}
        """None for a profile whose rate waits on a probe or a search."""
        for name, source in self.sources.items():
            options = self._options_for(overlaid(defaults | (paces or {}).get(name, {}), settings))
            check_source(name, source, options)
            self.known[name] = None if command == "capacity" else known_workload(name, source, options, self.targets)
        check_request_budget(list(self.known.values()), self.options, self.targets)
        self._order = random.Random(self.options.seed)
        self._best_probes: dict[tuple[str, str], Trial | None] = {}

    def reach_targets(self) -> None:
        self._runner = TrialRunner(self.targets, self.sources.values(), self._vocabulary, self.options, self.progress)

    def begin(self, results: ResultsFolder) -> None:
        self._results = results
        results.write_manifest(self.manifest)
        if remote := self.options.workers.remote:
            self.progress.say(f"waiting for {remote} to run: bench worker --master {self.options.workers.master}")

    def run_rounds(self, results: ResultsFolder) -> None:
        """All of `compare` and `run`."""
        self.begin(results)
        for name in self.sources:
            for _ in self.rounds([self.settle(name)], range(1, self.options.rounds + 1)):
                pass

    def rounds(self, workloads: Sequence[Workload], numbers: range) -> Iterator[list[Trial]]:
        """Runs each workload against every target, in shuffled order, for each number, as they are asked for."""
        self.progress.expect([*workloads] * len(numbers) * len(self.targets))
        for number in numbers:
            for workload in workloads:
                step = f"{'peak' if workload.is_probe else 'round'} {number}/{numbers[-1]}"
                yield [self.trial(step, target, workload, number) for target in self.shuffled()]

    def settle(self, name: str) -> Workload:
        workload = self.known[name] or self._workload_from_probes(name)
        self.record(workload)
        pace = f"{workload.rate_rps:.4g} requests/s" if workload.rate_rps else f"{workload.concurrency} in flight"
        extent = f"{workload.requests:,} requests" if workload.requests else f"{workload.timing.duration_s:.4g} s"
        self.progress.say(f"{name}: {pace}, {self.options.rounds} × {extent} for each target")
        return workload

    def record(self, workload: Workload) -> None:
        self.manifest.profiles.append(profile_info(workload, self.options))
        self._results.write_manifest(self.manifest)

    def shuffled(self) -> list[Target]:
        return self._order.sample(self.targets, len(self.targets))

    def workload_at(self, rate_rps: float, name: str) -> Workload:
        return workload_at(rate_rps, name, self.sources[name], self.options, self.targets)

    def saturating(self, name: str, concurrency: int, timing: Timing) -> Workload:
        return Workload(
            name=name,
            source=self.sources[name],
            overrides=self.options.lengths,
            timing=timing,
            concurrency=concurrency,
            inputs_per_request=self.options.request.inputs_per_request,
            is_probe=True,
        )

    def probe(self, target: Target, name: str, must_answer: bool = False) -> Trial | None:
        """The best of its probes, which run once. None if it completed no request."""
        if (target.label, name) not in self._best_probes:
            trials = probe(
                target, lambda users, timing: self.trial("probe", target, self.saturating(name, users, timing), 0)
            )
            self._best_probes[target.label, name] = best_probe(trials)
            if must_answer and not best_probe(trials):
                error = next(iter(trials[-1].records.error_message.dropna()), "none sent")
                raise TargetError(f"{target.label} completed no request in its probe: {error}")
        return self._best_probes[target.label, name]

    def trial(
        self, step: str, target: Target, workload: Workload, number: int, kind: Literal["round", "search"] = "round"
    ) -> Trial:
        self.progress.begin(f"{step}  {target.label}", workload)
        trial = self._runner.run(target, workload, "probe" if workload.is_probe else kind, number, self._results)
        if workload.is_probe:
            self.progress.end(f"{probe_rps(trial):.1f} requests/s with {workload.concurrency} in flight")
        else:
            self.progress.end(f"{len(trial.succeeded)} ok, {len(trial.measured) - len(trial.succeeded)} failed")
            self.criteria.check_against(trial, self.manifest)
            self._results.write_manifest(self.manifest)
        if trial.info.target_went_silent and is_running_already(target):
            raise TargetError(f"{target.label} stopped answering and stayed so, which ended the run early")
        return trial

    def _options_for(self, settings: Settings) -> Options:
        options = options_from(settings)
        return replace(
            options, wanted_requests=max(options.wanted_requests, self.criteria.wanted_requests(options.rounds))
        )

    def _workload_from_probes(self, name: str) -> Workload:
        self.progress.say(f"{name}: finding peak throughput")
        baseline, *others = self.targets
        best = self.probe(baseline, name, must_answer=True)
        assert best
        for target in others if self.manifest.command != "tune" else ():
            if not is_running_already(target):
                self.probe(target, name)
        load = self.options.load or (GATE_LOAD if self.manifest.command == "gate" else DEFAULT_LOAD)
        return self.workload_at(load * probe_rps(best), name)


WINDOWS_S = (3, 9, 27, 81)
EXTERNAL_CONCURRENCIES = (4, 16, 64, 256, 1024)
MAX_CONCURRENCY = 2048
WORTHWHILE_GAIN = 1.1


def probe(target: Target, run: Callable[[int, Timing], Trial]) -> list[Trial]:
    """`run` makes one probe trial at a concurrency. The peak is that of `best_probe` among those returned."""
    if isinstance(target, ReferenceTarget):
        # One batch on the device and a whole one waiting.
        slots = sum(deployment.new_policy().max_batch_size for deployment in target.setup.models.values())
        concurrencies: tuple[int, ...] = (min(max(8, 2 * slots), MAX_CONCURRENCY),)
    else:
        concurrencies = EXTERNAL_CONCURRENCIES
    trials: list[Trial] = []
    windows_s = list(WINDOWS_S)
    for concurrency in concurrencies:
        before = best_probe(trials)
        while True:
            trials.append(trial := run(concurrency, Timing(windows_s[0] / 4, windows_s[0], 0)))
            if is_settled(trial) or _only_fails(trial) or len(windows_s) == 1:
                break
            windows_s.pop(0)
        if not is_settled(trial) or (before and probe_rps(trial) < WORTHWHILE_GAIN * probe_rps(before)):
            break
    return trials


def _only_fails(trial: Trial) -> bool:
    ended = trial.requests[trial.requests.ended_s < trial.info.timing.duration_s]
    return len(ended) > 0 and not ended.ok.any()
