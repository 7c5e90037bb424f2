"""One trial's facts in memory, and the metrics that follow from single requests."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from harness.results.records import TrialInfo


@dataclass(frozen=True)
class Trial:
    info: TrialInfo
    records: pd.DataFrame
    batches: pd.DataFrame | None = None
    visits: pd.DataFrame | None = None
    metrics: pd.DataFrame | None = None
    gpu: pd.DataFrame | None = None

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Every record, with its metrics. A metric that does not apply is NaN."""
        records = self.records
        tokens = records.output_tokens.fillna(records.chunks.where(records.first_output_s.notna()))
        decode_ms = (records.last_output_s - records.first_output_s) * 1000
        return records.assign(
            ok=records.error.isna(),
            tokens=tokens,
            latency_ms=(records.last_output_s - records.due_s) * 1000,
            ttft_ms=(records.first_output_s - records.due_s) * 1000,
            tpot_ms=(decode_ms / (tokens - 1)).where((records.chunks > 1) & (tokens > 1)),
            send_lag_ms=(records.sent_s - records.due_s) * 1000,
        )

    @cached_property
    def measured(self) -> pd.DataFrame:
        """Those due inside the window."""
        return self.requests[self.requests.phase == "measured"]

    @cached_property
    def succeeded(self) -> pd.DataFrame:
        return self.measured[self.measured.ok]

    @cached_property
    def completed_in_window(self) -> pd.DataFrame:
        """Whenever they were due."""
        requests = self.requests
        return requests[requests.ok & requests.last_output_s.between(0, self.info.timing.duration_s, inclusive="left")]

    @property
    def throughput_rps(self) -> float:
        return len(self.completed_in_window) / self.info.timing.duration_s
