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
    """In its tables, `trial` is a position in `rounds`, and `at_s` a time with their windows laid end to end."""

    rounds: Sequence[Digest]

    @cached_property
    def offsets_s(self) -> list[float]:
        """Where each window starts, and the last one ends."""
        return [0.0, *np.cumsum([trial.info.timing.duration_s for trial in self.rounds]).tolist()]

    @cached_property
    def succeeded(self) -> pd.DataFrame:
        """The measured successes. `row` is that of the trial's records, and the parts are NaN where none was joined."""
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
        """Those that started inside a window. None without any."""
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
