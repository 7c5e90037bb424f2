"""Plays trials on the simulator, so that any study can run in virtual time, against a known truth."""

import dataclasses
import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.simulator.trial import Simulated
from harness.store.records import KIND_OF_ROLE, CostModel
from harness.studies.study import PlannedTrial

CLOSED_LOOP_REQUESTS_PER_USER, MIN_CLOSED_LOOP_REQUESTS = 20, 500
"""A simulated closed loop ends by count, and not by time."""


class SimulatedPlayer:
    def __init__(self, cost: CostModel, seed: int = 0) -> None:
        self._cost, self._seed = cost, seed
        self._played = 0

    def __call__(self, trials: Sequence[PlannedTrial]) -> list[Digest]:
        return list(map(self._play, trials))

    def _play(self, trial: PlannedTrial) -> Digest:
        workload = trial.workload
        schedule = workload.schedule(self._seed, trial.round)
        if users := workload.concurrency:
            count = workload.requests or max(MIN_CLOSED_LOOP_REQUESTS, CLOSED_LOOP_REQUESTS_PER_USER * users)
            schedule = schedule[:count]
        self._played += 1  # the trials of a round share their schedule, but each has its own noise
        noise_seed = self._seed * 1_000_000 + self._played
        digest = Simulated(trial.target.deployment, self._cost, workload, schedule, noise_seed, math.inf).trial(
            with_log=True
        )
        info = replace(
            digest.info,
            target=trial.target.label,
            role=trial.role,
            kind=KIND_OF_ROLE[trial.role],
            round=trial.round,
            seed=self._seed,
        )
        return dataclasses.replace(digest, info=info)
