"""`bench worker`: a fresh load process for each trial that a master offers."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

import msgspec

from harness.errors import InputError, TargetError
from harness.generator.jobs import COMMAND, Address, LoadTotals, Refusal, WorkerJob
from harness.processes import started


def work_for(master: Address, say: Callable[[str], None]) -> NoReturn:
    say(f"waiting for trials from {master}; Ctrl-C stops")
    while True:
        with TemporaryDirectory() as folder, started(COMMAND, Path(folder, "log")) as process:
            process.send_line(msgspec.json.encode(WorkerJob(master)))
            if not (line := process.read_line(None)):
                raise TargetError("\n".join(["the load process ended in the middle of its work:", *process.log_tail()]))
        outcome = msgspec.json.decode(line, type=LoadTotals | Refusal)
        if isinstance(outcome, LoadTotals):
            say(f"trial done: sent {outcome.requests:,} requests, using {outcome.cpu_fraction:.0%} of a core")
        elif outcome.is_bad_input:
            raise InputError(outcome.message)
        else:
            say(f"{outcome.message}; waiting for the next trial")
