"""Keeps targets up between trials, and decides when one must stop or pause to make room for another."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from msgspec.structs import asdict, replace

from harness.analysis.abandonment import hang_ups
from harness.analysis.digest import Digest
from harness.endpoints.readiness import Waiting
from harness.endpoints.session import Session
from harness.endpoints.target import Target
from harness.generator.jobs import TRIAL_COMMAND
from harness.processes import Child, confined_to, started
from harness.runner.idle import IdleWait, Leftovers, leftovers_in
from harness.store.folder import TrialFolder
from harness.store.records import CHECKING, RequestRecord
from harness.studies.study import PlannedTrial, Requirements
from harness.traffic.rows import Vocabulary, tenants_of
from harness.traffic.tenant import Tenant
from harness.values import in_series


@dataclass
class WarmTarget:
    """A target's session, and the generator process that loads it."""

    target: Target
    start: int
    server_log: Path
    tenants: Sequence[Tenant] = ()
    session: Session = field(init=False)
    idle: IdleWait = field(init=False)
    was_busy: bool = False
    """Whether a wait for it to be idle has failed since its last trial ended."""
    generator: Child | None = None
    is_paused: bool = False
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    sent_prompts: set[tuple[str, int, int]] = field(default_factory=set)
    """The prompts that the server was sent word for word, by profile, class and item."""
    _server_stack: ExitStack = field(default_factory=ExitStack)
    _generator_stack: ExitStack = field(default_factory=ExitStack)

    def start_generator(self, folder: Path) -> Child:
        if not self.generator:
            with confined_to(self.target.cores.generator):
                variables = self.target.spec.without_ports().endpoint(self.tenants).secrets_as_environment()
                starting = started(TRIAL_COMMAND, folder / "generator.log", variables)
                self.generator = self._generator_stack.enter_context(starting)
        return self.generator

    def note_repeats(self, trial: PlannedTrial, seed: int, requests: int) -> int | None:
        """Return the number of the first of the trial's requests that a prefix cache could have answered."""
        counts = [each.verbatim_prompts for each in trial.classes]
        if not any(counts):
            return None
        repeats = []
        for number, row in enumerate(trial.workload.schedule(seed, trial.round)[:requests]):
            count = counts[row["length_class"]]
            if count:
                prompt = trial.workload.name, int(row["length_class"]), int(row["item"]) % count
                if prompt in self.sent_prompts:
                    repeats.append(number)
                self.sent_prompts.add(prompt)
        return min(repeats, default=None)

    def stop_generator(self) -> None:
        self.generator = None
        self._generator_stack.close()

    def open(self, requirements: Requirements, waiting: Waiting) -> None:
        opening = self.target.open(requirements.classes, requirements.plan, self.server_log, waiting)
        self.session = self._server_stack.enter_context(opening)
        self.idle = IdleWait(self.target.label, self.session, waiting)

    def after_slice(self, records: Sequence[RequestRecord]) -> None:
        """Wait until the server has finished with the requests of a slice or burst that were left."""
        if self.target.cancels_on_disconnect or not any(record.error for record in records):
            return
        leftovers = leftovers_in(pd.DataFrame(map(asdict, records)))
        if leftovers:
            self.idle.expect(leftovers)
            self.was_busy |= not self.idle.wait()

    def close(self) -> None:
        with self._server_stack:
            self.stop_generator()


class Sessions:
    def __init__(self, requirements: Requirements, waiting: Waiting) -> None:
        self._requirements, self._waiting = requirements, waiting
        self._warm: dict[str, WarmTarget] = {}
        """The least recently used comes first."""
        self._starts: Counter[str] = Counter()
        self._tried: set[tuple[str, str]] = set()
        self._vocabulary = requirements.vocabulary
        self._tenants = tenants_of(requirements.classes)

    def check_targets(self) -> None:
        """Check every URL, key, model and device now, so that a mistake is known before any load is sent."""
        plan, targets, classes, _ = self._requirements
        for target in targets:
            target.check(classes, plan)
        sent_by_url: dict[str, set[tuple[str, int, int]]] = {}
        for target in targets:
            if not target.is_started:
                self._warm[target.label] = warm = WarmTarget(target, 0, Path(os.devnull), self._tenants)
                warm.sent_prompts = sent_by_url.setdefault(target.spec.url, set())
                self._open(warm)
            elif len(targets) > 1:
                target.check_that_it_starts()
        if plan.judges_default_lengths and not all(each.sends_first_request for each in targets):
            self._open_briefly([each for each in targets if each.is_started and each.sends_first_request])

    def _open_briefly(self, targets: Sequence[Target]) -> None:
        """Only a server that is up tells whether it generates, and a built-in mode might be loaded before its turn."""
        plan, _, classes, _ = self._requirements
        for target in targets:
            with TemporaryDirectory() as folder, target.open(classes, plan, Path(folder, "server.log"), self._waiting):
                pass

    def await_idle(self) -> None:
        """Wait for every server that was left with work, since it may share a device with the next trial's."""
        for warm in list(self._warm.values()):
            is_idle = warm.idle.wait()
            if not is_idle and warm.target.is_started:
                self.stop(warm)
            else:
                warm.was_busy = not is_idle

    def acquire(self, target: Target, folder: Path, restart: bool) -> WarmTarget:
        """Return the target ready for load. If it has to be started, its logs go into `folder`."""
        known = self._warm.get(target.label)
        if known and target.is_started and (restart or known.target != target or known.session.exit_code is not None):
            self.stop(known)
        elif known and (lost := known.session.ended_replicas):
            self._waiting.say(f"{in_series(lost)} of {target.label} ended, so its fleet is started again")
            self.stop(known)
        self._make_room_for(target)
        warm = self._warm.pop(target.label, None)
        if warm:
            self._warm[target.label] = warm
            warm.start_generator(folder)
            if warm.is_paused:
                target.resume(warm.session)
                warm.is_paused = False
            return warm
        self._starts[target.label] += 1
        warm = WarmTarget(target, self._starts[target.label], folder / "server.log", self._tenants)
        self._warm[target.label] = warm
        warm.start_generator(folder)  # first, so that it imports Locust while the server loads its model
        self._open(warm)
        return warm

    def _open(self, warm: WarmTarget) -> None:
        """All external servers get prompts of the same size, so that one that adds tokens is seen to be slower."""
        warm.open(self._requirements, self._waiting)
        if warm.target.sends_first_request:
            if not self._vocabulary.is_final:
                counted = warm.session.count_tokens(self._requirements.plan)
                self._vocabulary = counted or replace(self._vocabulary, is_final=True)
            warm.vocabulary = self._vocabulary
        elif self._requirements.vocabulary.added_tokens is None:
            warm.vocabulary = self._requirements.vocabulary

    def try_extremes(self, warm: WarmTarget, trial: PlannedTrial) -> None:
        """This is done once for each target and profile, before their first trial."""
        key = (trial.target.label, trial.workload.name)
        if key not in self._tried:
            self._tried.add(key)
            warm.session.try_extremes(trial.workload, trial.round, warm.vocabulary, self._requirements.plan)
            if warm.idle.has_gauges and not warm.idle.has_other_clients:  # A long stream was left before its end.
                warm.idle.expect(Leftovers())
                warm.was_busy |= not warm.idle.wait()

    def release(self, warm: WarmTarget, trial: Digest, folder: TrialFolder) -> None:
        """After a trial, stop whatever could carry its effects into the next one."""
        generator_log = warm.generator.log_path if warm.generator else None
        was_lost = trial.info.expected_requests is None
        # A server may still be working on requests that timed out or were abandoned.
        leftovers = leftovers_in(trial.records) or (Leftovers() if was_lost else None)
        is_used_up = self._requirements.plan.fresh and trial.info.role not in ("bursts", *CHECKING)
        is_busy = leftovers is not None and not warm.target.cancels_on_disconnect
        was_waited_for = bool(trial.info.slices) and not was_lost
        if leftovers and is_busy and not was_waited_for:
            warm.idle.expect(leftovers)
        _note_state_of_server(warm, trial, folder)
        logs = [generator_log] if was_lost else []
        if warm.target.is_started and trial.crashed:
            logs.append(warm.server_log)
        if warm.target.is_started and (is_used_up or trial.crashed or (is_busy and not warm.idle.has_gauges)):
            self.stop(warm)
        elif was_lost or trial.info.workers:
            warm.stop_generator()
        for log in logs:
            if log and log.parent != folder.path:
                with suppress(OSError):
                    shutil.copy(log, folder.path)
        if warm.generator and leftovers and trial.batches is not None and len(trial.batches):
            time.sleep((trial.batches.end_s - trial.batches.start_s).median())  # The step under way must end first.

    def stop(self, warm: WarmTarget) -> None:
        self._warm.pop(warm.target.label).close()

    def close(self) -> None:
        with ExitStack() as stack:
            while self._warm:
                stack.callback(self._warm.popitem()[1].close)

    def _make_room_for(self, target: Target) -> None:
        is_fresh = self._requirements.plan.fresh
        others = [each for each in self._warm.values() if each.target != target]
        running = [each for each in others if each.target.is_started and not each.is_paused]
        max_up = 1 if is_fresh else min([target.max_up, *(each.target.max_up for each in running)])
        while target.is_started and len(running) >= max_up:
            oldest = running.pop(0)
            if oldest.target.can_pause and not is_fresh and oldest.session.exit_code is None:
                oldest.target.pause(oldest.session)
                oldest.is_paused = True
            else:
                self.stop(oldest)


def _note_state_of_server(warm: WarmTarget, trial: Digest, folder: TrialFolder) -> None:
    """Other waits are put off until a trial follows. This one shows whether the work after hang-ups was ours."""
    info, idle = trial.info, warm.idle
    info.began_busy, warm.was_busy = warm.was_busy, False
    is_cut_short = trial.crashed or info.partial
    if info.scrapes and idle.has_gauges and len(hang_ups(trial)) and not is_cut_short:
        idle.wait()
        info.has_other_clients = idle.has_other_clients
    if info.began_busy or info.has_other_clients:
        # The gaps of the trial in memory are on another clock than those in its folder.
        stored = folder.read_info()
        folder.write_info(replace(stored, began_busy=info.began_busy, has_other_clients=info.has_other_clients))
