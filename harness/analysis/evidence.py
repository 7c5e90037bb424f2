"""One target's rounds on one profile, as the tables that results, findings and charts are drawn from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from harness.analysis.digest import Digest
from harness.analysis.join import PARTS, queue_depths
from harness.analysis.timing import NotInSteps, Rebuilt, rebuild_logs

TAIL_FRACTION = 0.05


@dataclass(frozen=True)
class Evidence:
    """The rounds of one target on one profile.

    In the tables, `trial` is an index into `rounds`, and `at_s` is a time with the rounds' windows laid end to end.
    """

    rounds: Sequence[Digest]
    is_estimate: bool = False
    """Whether the rounds' batch logs were rebuilt from the times of replies."""

    @cached_property
    def rebuilt(self) -> list[Rebuilt] | NotInSteps | None:
        """The logs rebuilt from timing, or the reason why there are none. It is None if the server has its own."""
        if any(trial.batches is not None and len(trial.batches) for trial in self.rounds):
            return None
        try:
            return rebuild_logs(self.rounds)
        except NotInSteps as reason:
            return reason.with_traceback(None)

    @cached_property
    def with_log(self) -> "Evidence":
        """This evidence or, if only the timing shows its batches, the same with the rebuilt logs."""
        return Evidence([each.trial for each in self.rebuilt], True) if isinstance(self.rebuilt, list) else self

    @cached_property
    def offsets_s(self) -> list[float]:
        """The start time of each window, followed by the end time of the last one."""
        return [0.0, *np.cumsum([trial.info.timing.duration_s for trial in self.rounds]).tolist()]

    @cached_property
    def succeeded(self) -> pd.DataFrame:
        """The measured successes. `row` indexes the trial's records. Latency parts are NaN for requests not joined."""
        frames = [
            trial.succeeded[["latency_ms", "ttft_ms", "tokens", "server_queue_ms", "server_compute_ms"]]
            .join(trial.split[PARTS])
            .assign(trial=number)
            for number, trial in enumerate(self.rounds)
        ]
        return pd.concat(frames).reset_index(names="row")

    @cached_property
    def slowest(self) -> pd.DataFrame:
        """The slowest 5% of the successes."""
        return self._by_latency.iloc[: math.ceil(TAIL_FRACTION * len(self._by_latency))]

    @cached_property
    def typical(self) -> pd.DataFrame:
        """The middle half of the successes, by latency."""
        quarter = len(self._by_latency) // 4
        return self._by_latency.iloc[quarter : len(self._by_latency) - quarter]

    @cached_property
    def _by_latency(self) -> pd.DataFrame:
        """Slowest first. An estimate covers only the start of a long trial, so it ranks only those requests."""
        requests = self.joined if self.is_estimate else self.succeeded
        return requests.sort_values("latency_ms", ascending=False, kind="stable")

    @cached_property
    def queue_depths(self) -> pd.DataFrame:
        """The `depth` of the queue that each measured request found, and its due time `at_s`."""
        frames = []
        for trial, offset_s in zip(self.rounds, self.offsets_s, strict=False):
            depths = queue_depths(trial, trial.split)
            frames.append(pd.DataFrame({"depth": depths, "at_s": trial.records.due_s[depths.index] + offset_s}))
        return pd.concat(frames, ignore_index=True)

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
                frame = trial.batches.drop(columns=["requests", "model"], errors="ignore").assign(
                    at_s=at_s + offset_s,
                    members=trial.batch_sizes,
                    slots=trial.batch_sizes + trial.batches.idle_slots.fillna(0).astype(int),
                    duration_ms=(trial.batches.end_s - trial.batches.start_s) * 1000,
                )
                frames.append(frame[at_s.between(0, trial.info.timing.duration_s)])
        return pd.concat(frames, ignore_index=True) if sum(map(len, frames)) else None
