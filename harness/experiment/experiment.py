"""A whole run: for each profile, probe if the rate is open, then run the targets in shuffled rounds."""

import random
from collections.abc import Sequence
from typing import Protocol

from harness.analysis.peak import best_probe, probe_rps
from harness.errors import TargetError
from harness.experiment.manifest import new_manifest, profile_info
from harness.experiment.options import Options
from harness.experiment.plan_checks import check_request_budget, check_workers
from harness.experiment.planning import DEFAULT_LOAD, known_workload, workload_at
from harness.experiment.probe import probe
from harness.experiment.target import Target, is_running_already, parse_targets
from harness.experiment.trial import TrialRunner
from harness.results.folder import ResultsFolder
from harness.results.trial import Trial
from harness.traffic.catalog import load_profiles
from harness.traffic.timing import Timing
from harness.traffic.tokenizer import Tokenizer
from harness.traffic.vocabulary import Vocabulary
from harness.traffic.workload import Workload


class Progress(Protocol):
    def say(self, text: str) -> None: ...

    def begin(self, step: str, expected_s: float) -> None: ...

    def tick(self) -> None: ...

    def end(self, outcome: str) -> None: ...


class Experiment:
    def __init__(self, command: str, target_texts: Sequence[str], options: Options, progress: Progress) -> None:
        """Checks all that can be checked without sending load."""
        self._options = options
        self._progress = progress
        self._targets = parse_targets(target_texts, options.request)
        check_workers(options, self._targets)
        tokenizer = Tokenizer(options.tokenizer) if options.tokenizer else None
        self._sources = load_profiles(options.profiles, options.sources, tokenizer)
        self._known = {name: known_workload(name, each, options, self._targets) for name, each in self._sources.items()}
        check_request_budget(list(self._known.values()), options, self._targets)
        vocabulary = tokenizer.vocabulary if tokenizer else Vocabulary()
        self._runner = TrialRunner(self._targets, self._sources.values(), vocabulary, options, progress.tick)
        self._manifest = new_manifest(command, self._targets, options)

    def run(self, results: ResultsFolder) -> None:
        results.write_manifest(self._manifest)
        if remote := self._options.workers.remote:
            self._progress.say(f"waiting for {remote} to run: bench worker --master {self._options.workers.master}")
        order = random.Random(self._options.seed)
        rounds = self._options.rounds
        for name, known in self._known.items():
            workload = known or self._workload_from_probes(name, results)
            self._manifest.profiles.append(profile_info(workload))
            results.write_manifest(self._manifest)
            pace = f"{workload.rate_rps:.4g} requests/s" if workload.rate_rps else f"{workload.concurrency} in flight"
            extent = f"{workload.requests:,} requests" if workload.requests else f"{workload.timing.duration_s:.4g} s"
            self._progress.say(f"{name}: {pace}, {rounds} × {extent} for each target")
            for number in range(1, rounds + 1):
                for target in order.sample(self._targets, len(self._targets)):
                    self._trial(f"round {number}/{rounds}", target, workload, number, results)

    def _workload_from_probes(self, name: str, results: ResultsFolder) -> Workload:
        self._progress.say(f"{name}: finding peak throughput")
        baseline, *others = self._targets
        probes = self._probe(baseline, name, results)
        if not (best := best_probe(probes)):
            errors = probes[-1].records.error_message.dropna()
            raise TargetError(f"{baseline.label} completed no request in its probe: {next(iter(errors), 'none sent')}")
        for target in others:
            if not is_running_already(target):
                self._probe(target, name, results)
        rate_rps = (self._options.load or DEFAULT_LOAD) * probe_rps(best)
        return workload_at(rate_rps, name, self._sources[name], self._options, self._targets)

    def _probe(self, target: Target, name: str, results: ResultsFolder) -> list[Trial]:
        def run(concurrency: int, timing: Timing) -> Trial:
            workload = Workload(
                name=name,
                source=self._sources[name],
                overrides=self._options.lengths,
                timing=timing,
                concurrency=concurrency,
                inputs_per_request=self._options.request.inputs_per_request,
                is_probe=True,
            )
            return self._trial("probe", target, workload, 0, results)

        return probe(target, run)

    def _trial(self, step: str, target: Target, workload: Workload, number: int, results: ResultsFolder) -> Trial:
        self._progress.begin(f"{step}  {target.label}", workload.timing.warmup_s + workload.timing.duration_s)
        trial = self._runner.run(target, workload, number, results)
        if workload.is_probe:
            self._progress.end(f"{probe_rps(trial):.1f} requests/s with {workload.concurrency} in flight")
        else:
            self._progress.end(f"{len(trial.succeeded)} ok, {len(trial.measured) - len(trial.succeeded)} failed")
        if trial.info.target_went_silent and is_running_already(target):
            raise TargetError(f"{target.label} stopped answering and stayed so, which ended the run early")
        return trial
