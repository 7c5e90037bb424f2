"""One trial's facts in memory, and the metrics that follow from single requests."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from harness.store.histogram import Histogram
from harness.store.records import RETRIED, TrialInfo, Window
from harness.store.tables import MEMBERS, StoredLists
from harness.store.token_metrics import TokenMetrics, token_metrics

MEMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Trial:
    info: TrialInfo
    records: pd.DataFrame
    batches: pd.DataFrame | None = None
    visits: pd.DataFrame | None = None
    metrics: pd.DataFrame | None = None
    gpu: pd.DataFrame | None = None
    stored_gaps: StoredLists | None = None
    stored_members: StoredLists | None = None
    """In a long trial, these stand for `records.itl_ms` and `batches.requests`. The methods below read either."""
    tenants: frozenset[str] | None = None
    """If set, `requests` and all that follows from it has only these tenants' rows. `records` stays whole."""

    def seen_by(self, tenants: Iterable[str] | None) -> Self:
        """The trial as these tenants met it. None stands for everyone."""
        return self if tenants is None else replace(self, tenants=frozenset(tenants))

    @cached_property
    def requests(self) -> pd.DataFrame:
        """Every record, with its metrics. A metric that does not apply is NaN."""
        records = self.records
        if not self.info.uses_telemetry:
            records = records.assign(server_queue_ms=np.nan, server_compute_ms=np.nan, cached_tokens=np.nan)
        extras = records.reindex(columns=["tenant", "attempt", "retrying_s"])
        retrying_s = extras.retrying_s.astype(float).fillna(0)
        throttled = [each.name for each in self.info.tenants if each.is_throttled]
        was_limited = self._flag("hit_quota") | (records.error == "http_429")
        requests = records.assign(
            ok=records.error.isna(),
            tokens=self._token_metrics.tokens,
            latency_ms=(records.last_output_s - records.due_s) * 1000,
            ttft_ms=(records.first_output_s - records.due_s) * 1000,
            tpot_ms=self._token_metrics.tpot_ms,
            is_buffered=self._token_metrics.is_buffered,
            retrying_ms=retrying_s * 1000,
            send_lag_ms=(records.sent_s - records.due_s - retrying_s) * 1000,
            tenant=extras.tenant,
            attempt=extras.attempt,
            is_meant_refusal=was_limited & extras.tenant.isin(throttled),
            is_length_forced=self._flag("is_length_forced"),
            hit_quota=self._flag("hit_quota"),
        )
        return requests if self.tenants is None else requests[requests.tenant.isin(self.tenants)]

    def _flag(self, name: str) -> "pd.Series[bool]":
        return self.records.reindex(columns=[name])[name].eq(True)

    @property
    def withheld(self) -> frozenset[str]:
        """The metrics that apply, but that the replies do not show closely enough. They are NaN, and cannot pass."""
        return self._token_metrics.withheld

    @cached_property
    def _token_metrics(self) -> TokenMetrics:
        records = self.records
        decode_ms = (records.last_output_s - records.first_output_s) * 1000
        has_several = records.choices.fillna(1) > 1
        if has_several.any():
            decode_ms[has_several] = pd.Series(
                {row: gaps_ms.sum() for row, gaps_ms in self.gaps_of(records.index[has_several])}
            )
        return token_metrics(records, decode_ms)

    @cached_property
    def measured(self) -> pd.DataFrame:
        """The requests that were due inside the measured window."""
        rows = np.flatnonzero(self.requests.phase == "measured")
        is_one_stretch = len(rows) and rows[-1] - rows[0] < len(rows)  # Contiguous rows can be sliced without a copy.
        return self.requests.iloc[rows[0] : rows[-1] + 1] if is_one_stretch else self.requests.iloc[rows]

    @cached_property
    def attempts_due_s(self) -> "pd.Series[float]":
        """The due time of each attempt that was itself due inside the window, whenever its user was."""
        requests = self.requests
        due_s = requests.due_s + requests.retrying_ms / 1000
        is_one_of_several = (requests.phase == RETRIED) | (requests.retrying_ms > 0)
        is_inside = due_s.between(0, self.info.timing.duration_s, inclusive="left")
        return due_s[is_inside.where(is_one_of_several, requests.phase == "measured")]

    @cached_property
    def succeeded(self) -> pd.DataFrame:
        return self.measured if self.measured.ok.all() else self.measured[self.measured.ok]

    @cached_property
    def completed_in_window(self) -> pd.DataFrame:
        """The successes that completed inside the window, whenever they were due."""
        requests = self.requests
        if self.info.slices and self.info.rate_rps:  # Each slice is drained, and their times overlap.
            inside = (requests.phase == "measured").to_numpy()
        else:
            windows = self.info.slices or [Window(0, self.info.timing.duration_s)]
            edges_s = [edge_s for each in windows for edge_s in (each.start_s, each.end_s)]
            inside = np.searchsorted(edges_s, requests.last_output_s, "right") % 2 == 1
        columns = ["due_s", "last_output_s", "tokens", "length_class", "model", "turn", "tenant"]
        return requests.loc[requests.ok & inside, columns]

    def gaps_of(self, rows: pd.Index) -> Iterator[tuple[int, NDArray[np.float64]]]:
        """Yield each of these records' rows with the gaps between its outputs, in ms. They may come in any order."""
        if not self.stored_gaps:
            yield from zip(rows, map(np.asarray, self.records.itl_ms[rows]), strict=True)
            return
        for found, lists in self.stored_gaps.pieces(self.records.index.isin(rows)):
            gaps_ms = np.asarray(lists.flatten())
            ends = np.asarray(lists.offsets) - lists.offsets[0].as_py()
            yield from zip(found.tolist(), np.split(gaps_ms, ends[1:-1]), strict=True)

    def gap_histogram(self, rows: pd.Index) -> Histogram:
        return self.itl_histogram if rows.equals(self.succeeded.index) else self._count_gaps(rows)

    @cached_property
    def itl_histogram(self) -> Histogram:
        """The gaps of the measured successes."""
        return self._count_gaps(self.succeeded.index)

    def _count_gaps(self, rows: pd.Index) -> Histogram:
        if not self.stored_gaps:
            return Histogram(np.concatenate([[], *self.records.itl_ms[rows]]))
        pieces = self.stored_gaps.pieces(self.records.index.isin(rows))
        return Histogram.merged(Histogram(np.asarray(lists.flatten())) for _, lists in pieces)

    @property
    def throughput_rps(self) -> float:
        return len(self.completed_in_window) / self.info.measured_s

    @cached_property
    def request_visits(self) -> pd.DataFrame:
        """Each record's visit in the batch log. The row is NaN if the request has no visit, or more than one."""
        assert self.visits is not None
        rows = self._rows_of(pa.array(self.visits.id))
        visits = self.visits.reindex(columns=["worker", "arrived_s", "last_output_s", "outcome", "replica"])
        visits = visits.set_axis(rows)
        return visits[~visits.index.duplicated(keep=False)].reindex(self.records.index)

    @cached_property
    def window_start_s(self) -> float | None:
        """The start of the measured window on the server's clock. It is late by the fastest request's transit time."""
        if self.visits is None:
            return None
        rows = self._rows_of(pa.array(self.visits.id))
        offsets_s = self.visits.arrived_s.to_numpy()[rows >= 0] - self.records.sent_s.to_numpy()[rows[rows >= 0]]
        return float(offsets_s.min()) if len(offsets_s) else None

    @cached_property
    def batch_sizes(self) -> NDArray[np.int32]:
        if self.stored_members:
            return np.concatenate([lists.value_lengths() for _, lists in self.stored_members.pieces()])
        return np.asarray(pyarrow.compute.list_value_length(self._members))

    def batch_members(
        self, first: int = 0, end: int | None = None
    ) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """Yield the distinct pairs of a batch row and a record row, over a range of batches.

        A decoder has one pair for each token, so they are yielded in chunks.
        """
        for numbers, rows in self._member_pieces(first, len(self.batch_sizes) if end is None else end):
            pairs = np.sort((numbers << 32 | rows)[rows >= 0])
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]
            yield pairs >> 32, pairs & 0xFFFFFFFF

    def _member_pieces(self, first: int, end: int) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int32]]]:
        if self.stored_members:
            wanted = np.zeros(len(self.batch_sizes), bool)
            wanted[first:end] = True
            for numbers, lists in self.stored_members.pieces(wanted):
                names = lists.flatten().dictionary_encode()
                rows = [self._row_of_id.get(name, -1) for name in names.dictionary.to_pylist()]
                yield numbers.repeat(self.batch_sizes[numbers]), np.array(rows, np.int32).take(names.indices)
            return
        edges = np.r_[0, self.batch_sizes.cumsum()]
        while first < end:
            last = min(end, max(first + 1, int(np.searchsorted(edges, edges[first] + MEMBERS_AT_ONCE))))
            numbers = np.repeat(np.arange(first, last), self.batch_sizes[first:last])
            yield numbers, self._member_rows[edges[first] : edges[last]]
            first = last

    @cached_property
    def _row_of_id(self) -> dict[str, int]:
        return dict(zip(self.records.id, self.records.index, strict=True))

    @property
    def _members(self) -> pa.Array:
        assert self.batches is not None
        return pa.array(self.batches.requests, MEMBERS)

    @cached_property
    def _member_rows(self) -> NDArray[np.int32]:
        names = self._members.flatten()
        return self._rows_of(names.dictionary).take(np.asarray(names.indices, np.int32))

    def _rows_of(self, ids: pa.Array) -> NDArray[np.int32]:
        """Return the record row of each id, or -1 for an id that is not among the records."""
        known = pa.array(self.records.id).cast(ids.type)
        return np.asarray(pyarrow.compute.index_in(ids, value_set=known).fill_null(-1))
