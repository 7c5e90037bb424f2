"""Who slowed whom: each moment of a tenant's slowest requests is charged to the tenants whose work ran then.

It says whose work the requests waited for, and not what would be left without that work. Behind a queue that is less
than the whole harm, since the tenant's own requests in the queue would not have piled up either.
"""

import math
from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.evidence import TAIL_FRACTION, Evidence
from harness.analysis.retries import earlier_attempts
from harness.analysis.step_shares import DECODE, PREFILL, StepShares
from harness.store.records import CANCELLED
from harness.store.result import Delay

Timed = Literal["ttft", "tpot", "latency"]
MAX_CHARGED = 200
"""If a tenant's slowest 5% are more, an evenly spaced sample of them is charged."""
MIN_REQUESTS = 10


def delays_by_tenant(evidence: Evidence) -> dict[str, list[Delay]]:
    """It is empty unless a batch log, or an estimate of one, stands for the whole of every round."""
    logged = evidence.with_log
    tenants = [each.name for each in logged.rounds[0].info.tenants]
    has_logs = all(trial.window_start_s is not None and len(trial.batch_sizes) for trial in logged.rounds)
    if len(tenants) < 2 or not has_logs or not logged.is_explained:
        return {}
    shares = [StepShares(trial, tenants, logged.is_estimate) for trial in logged.rounds]
    users = pd.concat([_users(own).assign(trial=number) for number, own in enumerate(shares)]).reset_index(names="row")
    return {name: list(_delays(name, tenants, users, shares, logged.is_estimate)) for name in tenants}


def _users(shares: StepShares) -> pd.DataFrame:
    """The measured requests that the log covers, with each metric. One that failed counts for as long as it waited."""
    trial = shares.trial
    users = trial.measured[~trial.measured.is_meant_refusal & (trial.measured.error != CANCELLED)]
    for gap in trial.info.telemetry_gaps:
        ended_before = shares.ended_s[users.index] <= (-np.inf if gap.after_s is None else gap.after_s)
        began_s = shares.arrived_s[users.index] - users.retrying_ms.to_numpy() / 1000
        users = users[ended_before | (began_s >= (np.inf if gap.before_s is None else gap.before_s))]
    failed_ms = ((users.ended_s - users.due_s) * 1000).where(~users.ok)
    is_streamed = users.first_output_s.notna().any()
    return users[["id", "tenant", "attempt"]].assign(
        ttft=users.ttft_ms.fillna(failed_ms) if is_streamed else np.nan,
        tpot=users.tpot_ms.where(users.ok),
        latency=failed_ms.fillna(users.latency_ms),
    )


def _delays(
    victim: str, tenants: list[str], users: pd.DataFrame, shares: list[StepShares], is_estimate: bool
) -> Iterator[Delay]:
    own = users[users.tenant == victim]
    slowest = {metric: _slowest(own, metric) for metric in get_args(Timed) if own[metric].count() >= MIN_REQUESTS}
    if not slowest:
        return
    charged_ms = {metric: np.zeros((2, len(tenants), 2)) for metric in slowest}
    for number, own_shares in enumerate(shares):
        by_metric = {metric: each[each.trial == number].set_index("row") for metric, each in slowest.items()}
        charges = _Charges(own_shares, tenants.index(victim), pd.concat(by_metric.values()))
        for metric, requests in by_metric.items():
            for row, value_ms in zip(requests.index, requests[metric], strict=True):
                charged_ms[metric] += charges.of_user(row, metric, value_ms)
    for metric, requests in slowest.items():
        in_steps, queued = charged_ms[metric] / max(requests[metric].sum(), charged_ms[metric].sum(), 1e-9)
        for number, name in enumerate(tenants):
            yield Delay(
                metric=metric,
                slowest_ms=float(requests[metric].mean()),
                tenant=name,
                prefill_fraction=round(float((in_steps + queued)[number, PREFILL]), 4),
                decode_fraction=round(float((in_steps + queued)[number, DECODE]), 4),
                queued_fraction=round(float(queued[number].sum()), 4),
                source="timing" if is_estimate else "batch_log",
            )


def _slowest(users: pd.DataFrame, metric: Timed) -> pd.DataFrame:
    slowest = users.nlargest(math.ceil(TAIL_FRACTION * users[metric].count()), metric)
    return slowest.iloc[:: math.ceil(len(slowest) / MAX_CHARGED)]


class _Charges:
    """The charges of some users of one tenant in one trial.

    Each is in ms, indexed by whether the request was queued, by tenant, and by `PREFILL` or `DECODE`.
    """

    def __init__(self, shares: StepShares, tenant: int, users: pd.DataFrame) -> None:
        trial = shares.trial
        assert trial.batches is not None
        self._shares = shares
        self._inside = shares.inside(tenant)
        self._steps_of_worker = trial.batches.groupby("worker").indices
        self._user_of_earlier = earlier_attempts(trial, users).user
        is_charged = trial.records.index.isin([*users.index, *self._user_of_earlier.index])
        pieces = [np.array([steps, rows])[:, is_charged[rows]] for steps, rows in trial.batch_members()]
        self._own_steps, self._own_rows = np.concatenate([np.zeros((2, 0), np.int64), *pieces], axis=1)

    def of_user(self, row: int, metric: Timed, value_ms: float) -> NDArray[np.float64]:
        shares = self._shares
        first_s = shares.first_output_s[row]
        ended_s = shares.ended_s[row]
        if metric == "tpot":
            return self._of_span(row, first_s, ended_s) * value_ms / max(1000 * (ended_s - first_s), 1e-9)
        until_s = np.fmin(first_s, ended_s) if metric == "ttft" else ended_s
        charged_ms = self._of_span(row, shares.arrived_s[row], until_s)
        for earlier in self._user_of_earlier.index[self._user_of_earlier == row]:
            charged_ms += self._of_span(earlier, shares.arrived_s[earlier], shares.ended_s[earlier])
        return charged_ms

    def _of_span(self, row: int, from_s: float, to_s: float) -> NDArray[np.float64]:
        shares = self._shares
        steps = np.asarray(self._steps_of_worker.get(shares.workers[row], []), np.int64)
        steps = steps[(shares.ends_s[steps] > from_s) & (shares.starts_s[steps] < to_s)]
        overlaps_ms = 1000 * (np.minimum(shares.ends_s[steps], to_s) - np.maximum(shares.starts_s[steps], from_s))
        # No scheduler could have put it in the step that was under way when it arrived.
        is_under_way = shares.starts_s[steps] < shares.arrived_s[row]
        is_queued = ~is_under_way & ~np.isin(steps, self._own_steps[self._own_rows == row])
        in_steps_ms = np.tensordot(overlaps_ms * ~is_queued, self._inside[steps], 1)
        queued_ms = np.tensordot(overlaps_ms * is_queued, shares.outside[steps], 1)
        return np.array([in_steps_ms, queued_ms])
