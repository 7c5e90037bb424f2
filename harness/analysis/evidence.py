"""One target's rounds on one profile, as the tables that results, findings and charts are drawn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.join import PARTS


@dataclass(frozen=True)
class Evidence:
    """The rounds of one target on one profile.

    In the tables, `trial` is an index into `rounds`, and `at_s` is a time with the rounds' windows laid end to end.
    """

    rounds: Sequence[Digest]

    @cached_property
    def offsets_s(self) -> list[float]:
        """The start time of each window, followed by the end time of the last one."""
        return [0.0, *np.cumsum([trial.info.timing.duration_s for trial in self.rounds]).tolist()]

    @cached_property
    def succeeded(self) -> pd.DataFrame:
        """The measured successes. `row` indexes the trial's records. Latency parts are NaN for requests not joined."""
        frames = [
            trial.succeeded[["latency_ms", "server_queue_ms", "server_compute_ms"]]
            .join(trial.split[PARTS])
            .assign(trial=number)
            for number, trial in enumerate(self.rounds)
        ]
        return pd.concat(frames).reset_index(names="row")

    @cached_property
    def joined(self) -> pd.DataFrame:
        is_joined = self.succeeded.compute.notna()
        return self.succeeded if is_joined.all() else self.succeeded[is_joined]

    @cached_property
    def batches(self) -> pd.DataFrame | None:
        """The batches that started inside a measured window, or None if there are none."""
        frames = []
        for trial, offset_s in zip(self.rounds, self.offsets_s, strict=False):
            if trial.batches is not None and trial.window_start_s is not None:
                at_s = trial.batches.start_s - trial.window_start_s
                frame = trial.batches.drop(columns=["requests", "model"]).assign(
                    at_s=at_s + offset_s,
                    members=trial.batch_sizes,
                    slots=trial.batch_sizes + trial.batches.idle_slots.fillna(0).astype(int),
                    duration_ms=(trial.batches.end_s - trial.batches.start_s) * 1000,
                )
                frames.append(frame[at_s.between(0, trial.info.timing.duration_s)])
        return pd.concat(frames, ignore_index=True) if sum(map(len, frames)) else None
