"""`bench worker`: a fresh load process for each trial that a master offers."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from harness.apis.route import is_loopback
from harness.errors import InputError, TargetError
from harness.generator.jobs import (
    COMMAND,
    NO_MASTER,
    TOKEN_VARIABLE,
    Address,
    DismissalJob,
    Done,
    LoadTotals,
    Refusal,
    WorkerJob,
)
from harness.processes import started


def work_for(job: WorkerJob, say: Callable[[str], None]) -> None:
    require_token(job.master)
    say(f"waiting for trials from {job.master}; Ctrl-C stops")
    while not isinstance(outcome := _in_load_process(job), Done):
        if isinstance(outcome, LoadTotals):
            say(f"trial done: sent {outcome.requests:,} requests, using {outcome.cpu_fraction:.0%} of a core")
        elif outcome.is_bad_input:
            raise InputError(outcome.message)
        elif job.exits_when_done and outcome.message.startswith(NO_MASTER):
            raise TargetError(f"{outcome.message}: check that its run is under way, with the same {TOKEN_VARIABLE}")
        else:
            say(f"{outcome.message}; waiting for the next trial")
    say("the run has ended")


def dismiss_workers(master: Address, count: int) -> None:
    """A worker that is not reached gives up by itself, later."""
    with suppress(TargetError):
        _in_load_process(DismissalJob(master, count))


def require_token(master: Address) -> None:
    """Without a token, anyone who reaches the channel could pose as the master, and have a worker send its keys."""
    if not (is_loopback(master.host) or os.environ.get(TOKEN_VARIABLE, "").strip()):
        cause = f"the channel at {master} would be open to anyone who can reach it"
        raise InputError(f"{cause}: set {TOKEN_VARIABLE} to the same long random secret for the run and its workers")


def _in_load_process(job: WorkerJob | DismissalJob) -> LoadTotals | Refusal | Done:
    with TemporaryDirectory() as folder, started(COMMAND, Path(folder, "log")) as process:
        process.send_line(msgspec.json.encode(job))
        line = process.read_line(None)
        if not line:
            raise TargetError("\n".join(["the load process ended in the middle of its work:", *process.log_tail()]))
    outcome: LoadTotals | Refusal | Done = msgspec.json.decode(line, type=LoadTotals | Refusal | Done)
    return outcome
