"""A server's steps as the client saw them: when each ended, and which requests got output from it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from harness.analysis.digest import Digest

Times = NDArray[np.float64]
Indexes = NDArray[np.intp]

MIN_STEP_S = 0.0015
"""Shorter steps are lost in the jitter of sockets and timers."""
MIN_CAPPED_STEPS = 5
MIN_CAPPED_FRACTION = 0.6
TOO_SHORT = "its steps, if it has any, are too short to resolve from the client: they must take about 2 ms or more"
TOO_FEW = "too few requests were in flight together to show batching: raise the rate or --duration"
LOCKSTEP = "the requests were sent in step, so their replies would line up without batching: use Poisson arrivals"


class NotInSteps(Exception):
    """The timing does not show batches. The message is a clause that gives the reason."""


class Device(NamedTuple):
    """One replica in one trial. A single server has all of the trial's records."""

    trial: Digest
    records: pd.DataFrame


@dataclass(frozen=True)
class Steps:
    ends_s: Times
    rows: Indexes
    steps: Indexes
    """The record row and the step of each output, sorted by row and then by step."""
    until_s: float = math.inf
    """The outputs from this time on were left out."""


def usual_size(sizes: Indexes) -> int | None:
    """The size that most of these steps have, if any. For steps that left requests waiting, it is the limit."""
    counts = np.bincount(sizes, minlength=1)
    return int(counts.argmax()) if counts.max() >= max(MIN_CAPPED_STEPS, MIN_CAPPED_FRACTION * len(sizes)) else None
