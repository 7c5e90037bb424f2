"""Divides each step of a batch log among the tenants whose prefills and decodes it ran.

    a step = what a step of its size usually takes + the excess, which its prefills caused

The excess is divided by prompt tokens. Who is charged for the usual part depends on the request that looks at it. If
the request is in the step, its own tenant pays what its members would have taken alone, since a step has a fixed cost
that no neighbour adds to. If it was left out, the step is charged to those who took the tokens, or held the slots.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.timing.prefills import Chunks, Prompts, find_chunks
from harness.store.trial import Trial

PREFILL = 0
DECODE = 1
Shares = NDArray[np.float64]
"""Indexed by step, tenant, and `PREFILL` or `DECODE`."""


class StepShares:
    """Times are on the server's clock. Arrays by request are indexed by record row."""

    def __init__(self, trial: Trial, tenants: Sequence[str], is_estimate: bool) -> None:
        assert trial.batches is not None
        self.trial = trial
        self._batches = trial.batches
        self._is_estimate = is_estimate
        self._tenant_count = len(tenants)
        self._tenant_of_row = pd.Index(tenants).get_indexer(pd.Index(trial.requests.tenant))
        self.starts_s = trial.batches.start_s.to_numpy()
        self.ends_s = trial.batches.end_s.to_numpy()
        records = trial.requests
        visits = trial.request_visits
        offsets_s = (visits.last_output_s - records.last_output_s).where(records.ok).fillna(trial.window_start_s or 0)
        self.arrived_s = visits.arrived_s.fillna(records.sent_s + offsets_s).to_numpy(float)
        self.first_output_s = (records.first_output_s + offsets_s).to_numpy(float)
        self.ended_s = (records.last_output_s.where(records.ok, records.ended_s) + offsets_s).to_numpy(float)
        self._first_steps, self._step_counts = self._find_first_steps()
        first_workers = trial.batches.worker.to_numpy()[self._first_steps]
        self.workers = np.where(self._step_counts > 0, first_workers, visits.worker.fillna(0))
        self._members, self._prompt_work = self._count_members()

    def inside(self, tenant: int) -> Shares:
        """The fractions of each step, for a request of this tenant that was in it."""
        own = self._members[:, tenant].sum(axis=1)
        own_part = np.where(own > 0, self._usual_s(own) / self._usual_s(self._sizes), 0).clip(max=1)
        own_members = np.zeros_like(self._members)
        own_members[:, tenant] = self._members[:, tenant]
        usual = _scaled(own_members, own_part) + _scaled(self._members - own_members, 1 - own_part)
        return self._with_excess(usual)

    @cached_property
    def outside(self) -> Shares:
        """The fractions of each step, for a request that was left out of it."""
        is_full = self.trial.batch_sizes >= self._batches.max_size.to_numpy(float)
        took_the_tokens = self._has_prefill & ~is_full
        holders = np.where(took_the_tokens[:, None, None], self._prompt_work, self._members)
        return self._with_excess(_scaled(holders, 1))

    def _with_excess(self, usual: Shares) -> Shares:
        return _scaled(usual, 1 - self._excess) + _scaled(self._prompt_work, self._excess)

    @cached_property
    def _excess(self) -> NDArray[np.float64]:
        durations_s = np.maximum(self.ends_s - self.starts_s, 1e-9)
        return np.where(self._has_prefill, 1 - self._usual_s(self._sizes) / durations_s, 0).clip(0)

    @cached_property
    def _sizes(self) -> NDArray[np.float64]:
        return np.asarray(self._members.sum(axis=(1, 2)))

    @cached_property
    def _has_prefill(self) -> NDArray[np.bool_]:
        return np.asarray(self._prompt_work.any(axis=(1, 2)))

    def _usual_s(self, sizes: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.interp(sizes, self._usual_by_size_s.index, self._usual_by_size_s))

    @cached_property
    def _usual_by_size_s(self) -> "pd.Series[float]":
        """A size that ran only a few times may have been slow by chance, so each is a median with its neighbours."""
        is_plain = ~self._has_prefill & (self._sizes > 0)
        is_timed = is_plain if is_plain.any() else np.ones_like(is_plain)
        medians_s = pd.Series((self.ends_s - self.starts_s)[is_timed]).groupby(self._sizes[is_timed]).median()
        return medians_s.rolling(3, center=True).median().fillna(medians_s).clip(lower=1e-9)

    def _find_first_steps(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each request's first step, and how many it was in."""
        count = len(self.trial.records)
        first_steps = np.full(count, len(self.starts_s) - 1)
        step_counts = np.zeros(count, np.int64)
        for steps, rows in self.trial.batch_members():
            np.minimum.at(first_steps, rows, steps)
            step_counts += np.bincount(rows, minlength=count)
        return first_steps, step_counts

    def _count_members(self) -> tuple[Shares, Shares]:
        """The requests in each step, and weights for the work on their prompts."""
        members = np.zeros((len(self.starts_s), self._tenant_count, 2))
        pieces = [np.zeros((2, 0), np.int64)]
        for steps, rows in self.trial.batch_members():
            is_prefill = self._is_prefill(steps, rows)
            np.add.at(members[:, :, DECODE], (steps[~is_prefill], self._tenant_of_row[rows[~is_prefill]]), 1)
            pieces.append(np.array([steps[is_prefill], rows[is_prefill]]))
        steps, rows = np.concatenate(pieces, axis=1)
        np.add.at(members[:, :, PREFILL], (steps, self._tenant_of_row[rows]), 1)
        chunks = self._chunks(steps, rows, members[:, :, DECODE].sum(axis=1))
        prompt_work = np.zeros_like(members)
        np.add.at(prompt_work[:, :, PREFILL], (chunks.steps, self._tenant_of_row[chunks.rows]), chunks.sizes)
        return members, prompt_work

    def _chunks(self, steps: NDArray[np.int64], rows: NDArray[np.int64], decoding: NDArray[np.float64]) -> Chunks:
        """A log says which steps a prefill was in, but not how it was cut: evenly, here."""
        records = self.trial.requests
        prompts = records.prompt_tokens.fillna(records.requested_prompt_tokens).astype(float).fillna(1)
        tokens = np.asarray(prompts - records.cached_tokens.astype(float).fillna(0), np.float64).clip(1)
        if not (self._is_estimate and decoding.any()):
            return Chunks(steps, rows, tokens[rows] / np.bincount(rows)[rows])
        until_s = np.fmin(self.first_output_s, self.ended_s)
        seen = Prompts(tokens, self.arrived_s, until_s, has_output=~np.isnan(self.first_output_s))
        return find_chunks(self.starts_s, self.ends_s, decoding, seen)

    def _is_prefill(self, steps: NDArray[np.int64], rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """A stream is in prefill until its first output. A whole reply is, in all but the steps of its later tokens."""
        first_steps = self._first_steps[rows]
        first_output_s = self.first_output_s[rows]
        by_time = (self.starts_s[steps] + self.ends_s[steps]) / 2 < first_output_s
        by_count = self._positions[steps] - self._positions[first_steps] <= self._later_chunks[rows]
        may_have_prompt = self._batches.prompt_tokens.to_numpy(float)[steps] != 0
        is_before_output = np.where(np.isnan(first_output_s), by_count, by_time)
        return np.asarray((steps == first_steps) | (may_have_prompt & is_before_output))

    @cached_property
    def _positions(self) -> NDArray[np.int64]:
        """Each step's number among those of its worker."""
        return np.asarray(self._batches.groupby("worker").cumcount())

    @cached_property
    def _later_chunks(self) -> NDArray[np.float64]:
        """The steps of each prefill after its first. A stream that failed without output never left its prefill."""
        records = self.trial.requests
        if_failed = np.inf if records.first_output_s.notna().any() else 0
        return np.where(records.ok, self._step_counts - records.tokens.astype(float).fillna(np.inf), if_failed)


def _scaled(weights: Shares, totals: NDArray[np.float64] | float) -> Shares:
    """Scale each step's weights to its total. A step with no weight stays at 0."""
    sums = weights.sum(axis=(1, 2))
    factors = totals / np.where(sums > 0, sums, np.inf)
    return np.asarray(weights * factors[:, None, None])
