"""Whether failures gather on one replica."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.fleet.placed import PlacedRound
from harness.analysis.fleet.presence import Span
from harness.analysis.overload import SHEDDING_CAUSES
from harness.stats.intervals import Risks, proportion
from harness.store.records import CANCELLED
from harness.store.result import Replica

RISKS = Risks(0.001, 0.001)
MIN_FAILURES = 5
MORE_FAILURES = 3
"""A failing replica has this multiple of the others' error rate."""
BLOCKS, MIN_SHEDDING_BLOCKS = 8, 7
"""Any replica near its limit sheds load in bursts, by chance. One that is at fault does so nearly all the time."""


class Failing(NamedTuple):
    replica: Replica
    failed: int
    attempts: int
    cause: str
    others_failed: int
    others_attempts: int


def most_failing(rounds: Sequence[PlacedRound], replicas: Sequence[Replica]) -> Failing | None:
    """It counts attempts, since a retry elsewhere hides a failure. Those of a replica's absence are left out."""
    attempts = pd.concat([_attempts(each, replicas) for each in rounds], ignore_index=True)
    rates = attempts.has_failed.groupby(attempts.replica).mean()
    if len(rates) < 2:
        return None
    replica = next(each for each in replicas if each.name == rates.idxmax())
    is_own = attempts.replica == replica.name
    own = attempts[is_own]
    others = attempts[~is_own]
    failed = int(own.has_failed.sum())
    others_failed = int(others.has_failed.sum())
    if failed < MIN_FAILURES or not _fails_more(attempts, replica.name):
        return None
    # Were all replicas alike, its share of the failures would be its share of the attempts.
    if proportion(failed, failed + others_failed, RISKS).low <= is_own.mean():
        return None
    cause = str(own.error[own.has_failed].mode().iloc[0])
    blocks = attempts.groupby(np.arange(len(attempts)) * BLOCKS // len(attempts))
    if cause in SHEDDING_CAUSES and sum(_fails_more(each, replica.name) for _, each in blocks) < MIN_SHEDDING_BLOCKS:
        return None
    return Failing(replica, failed, len(own), cause, others_failed, len(others))


def _fails_more(attempts: pd.DataFrame, name: str) -> bool:
    is_own = attempts.replica == name
    return bool(attempts.has_failed[is_own].mean() > MORE_FAILURES * attempts.has_failed[~is_own].mean())


def _attempts(placed: PlacedRound, replicas: Sequence[Replica]) -> pd.DataFrame:
    """Those that were due in the window, in the order of sending."""
    attempts = placed.placed[placed.placed.index.isin(placed.trial.attempts_due_s.index)].sort_values("sent_s")
    for replica in replicas:
        for absence in (each for each in replica.absences if each.round == placed.trial.info.round):
            from_s = -math.inf if absence.from_s is None else absence.from_s
            until_s = math.inf if absence.until_s is None else absence.until_s
            is_absent = Span(replica.name, from_s, until_s).covers(attempts) & (attempts.replica == replica.name)
            attempts = attempts[~is_absent]
    is_no_fault = attempts.ok | attempts.hit_quota | attempts.is_meant_refusal | (attempts.error == CANCELLED)
    return attempts[["replica", "error"]].assign(has_failed=~is_no_fault)
