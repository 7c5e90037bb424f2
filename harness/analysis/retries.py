"""What became of the users who gave up or tried again."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from harness.stats.intervals import finite
from harness.store.records import GAVE_UP, RETRIED, first_attempt_id
from harness.store.result import Retries
from harness.store.trial import Trial

FIRST_STREAMS = 5
"""A trial begins on an idle server, so the short gaps of its first streams are the server's fastest pace."""
MIN_GAPS = 4
FAST_FRACTION = 0.1
MOSTLY_IN_TIME = 0.8
NEARLY_IDLE_IN_FLIGHT = 3


def retries_of(trials: Sequence[Trial]) -> Retries | None:
    users = pd.concat(trial.measured[["ok", "error", "attempt", "retrying_ms"]] for trial in trials)
    if not trials[0].info.patience or users.empty:
        return None
    attempts = users.attempt.fillna(1)
    earlier_errors = pd.concat(earlier_attempts(trial, trial.measured).error for trial in trials)
    return Retries(
        attempts_per_request=float(attempts.mean()),
        retried=int((attempts > 1).sum()),
        saved=int((users.ok & (attempts > 1)).sum()),
        gave_up=int((users.error == GAVE_UP).sum()),
        earlier_errors={str(cause): count for cause, count in earlier_errors.value_counts().items()},
        mean_retrying_ms=finite(users.retrying_ms[users.ok].mean()),
    )


def earlier_attempts(trial: Trial, users: pd.DataFrame) -> pd.DataFrame:
    """The attempts that came before these last ones. `user` is the row of the last."""
    earlier = trial.requests[trial.requests.phase == RETRIED]
    retried = users[users.attempt > 1]
    row_of_user = dict(zip(map(first_attempt_id, retried.id), retried.index, strict=True))
    user_rows = np.array([row_of_user.get(first_attempt_id(each), -1) for each in earlier.id], int)
    return earlier.assign(user=user_rows)[user_rows >= 0]


def is_limit_too_short(trial: Trial) -> bool:
    """Whether most of the users who gave up would have done so on an idle server too. They then show no overload."""
    gave_up = trial.measured[trial.measured.error == GAVE_UP]
    if gave_up.empty:
        return False
    was_streaming = gave_up.first_output_s.notna()
    too_long = _too_long_to_stream(trial, gave_up[was_streaming]) + _too_large_to_begin(trial, gave_up[~was_streaming])
    return 2 * too_long > len(gave_up)


def _too_long_to_stream(trial: Trial, gave_up: pd.DataFrame) -> int:
    """How many of these streams could not have ended in time at the server's fastest pace."""
    limit_s = trial.info.patience.latency_s
    records = trial.records
    streams = records[records.first_output_s.notna() & (records.chunks > MIN_GAPS)]
    if not limit_s or gave_up.empty or streams.empty:
        return 0
    first_rows = streams.nsmallest(FIRST_STREAMS, "sent_s").index
    gaps_ms = np.concatenate([each for _, each in trial.gaps_of(first_rows)])
    step_s = np.quantile(gaps_ms, FAST_FRACTION) / 1000
    ttft_s = (streams.first_output_s - streams.sent_s).min()
    # A reply may end before the length that was asked for, and a chunk may hold several tokens.
    whole = streams[streams.error.isna() & streams.requested_output_tokens.notna()]
    chunks_per_token = whole.chunks.sum() / whole.requested_output_tokens.sum() if len(whole) else 1
    idle_s = ttft_s + step_s * (chunks_per_token * gave_up.requested_output_tokens - 1)
    return int((idle_s > limit_s).sum())


def _too_large_to_begin(trial: Trial, gave_up: pd.DataFrame) -> int:
    """How many of these, which had no output, are larger than all that had any. A queue holds up small ones too.

    Shared steps also cost only the long replies their time, so whole replies show it only on a nearly idle server.
    """
    records = trial.records
    answered = records[records.error.isna() | records.first_output_s.notna()]
    if answered.empty:
        return len(gave_up)
    is_streamed = answered.first_output_s.notna().any()
    in_flight = (records.ended_s - records.sent_s).sum() / (records.ended_s.max() - records.sent_s.min())
    if not is_streamed and in_flight > NEARLY_IDLE_IN_FLIGHT:
        return 0
    has_one_length = records.requested_output_tokens.nunique() <= 1
    size = "requested_prompt_tokens" if is_streamed or has_one_length else "requested_output_tokens"
    small = trial.measured[trial.measured[size] <= answered[size].median()]
    is_in_time = small.ok | small.first_output_s.notna()
    if not is_in_time.mean() >= MOSTLY_IN_TIME:
        return 0
    return int((gave_up[size] > answered[size].max()).sum())
