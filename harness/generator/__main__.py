"""The Locust process. For each job on standard input, it prints when the load starts and how it ended.

It exits at once when its standard input closes, which happens however `bench` ends. Locust is used as a library,
because its command line would read the user's locust.conf, and import from their folder.
"""

import gc

gc.set_threshold(500_000)  # Requests create no reference cycles, and a collection would pause them all.

import locust.env  # first, so that it patches the standard library before anything else imports it

# isort: split
import fcntl
import os
import resource
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from time import monotonic, time

import gevent
import msgspec
from gevent.socket import wait_read
from locust.runners import Runner

from harness.generator.channel import Refused
from harness.generator.jobs import (
    HALT,
    DismissalJob,
    Done,
    LoadTotals,
    Refusal,
    Share,
    Started,
    TrialJob,
    Unstored,
    WindowEnd,
    WorkerJob,
)
from harness.generator.master import Master, dismiss
from harness.generator.user import Orders, Player, TrialUser
from harness.generator.worker import Worker

USEFUL_DESCRIPTORS = 2**16


def raise_limits() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (hard_limit, USEFUL_DESCRIPTORS, 10_240):  # macOS rejects its own "unlimited" value.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))
            # Grow the kernel's descriptor table now: once there are threads, each doubling stalls the process.
            os.close(fcntl.fcntl(0, fcntl.F_DUPFD, min(limit, USEFUL_DESCRIPTORS) - 1))
            break


def watch_parent(orders: Orders) -> None:
    while True:
        wait_read(0)
        lines = os.read(0, 4096).splitlines()
        if not lines:
            os._exit(1)
        for line in lines:
            if line == HALT:
                orders.halt.set()
            else:
                orders.window_end.set(msgspec.json.decode(line, type=WindowEnd))


def say(message: Started | LoadTotals | Refusal | Unstored | Done) -> None:
    print(msgspec.json.encode(message).decode(), flush=True)


def announce(zero_s: float) -> None:
    say(Started(time() - monotonic() + zero_s))


@cache
def local_runner() -> Runner:
    return locust.env.Environment(user_classes=[TrialUser]).create_local_runner()


def play_alone(job: TrialJob, store: Callable[[bytes], object], orders: Orders) -> LoadTotals:
    runner = local_runner()
    plan = job.plan.with_secrets(os.environ)
    with Path(job.schedule_path).open("rb") as schedule:
        player = Player(plan, schedule, Share(), store)
        zero_s = monotonic() + job.lead_s + plan.timing.warmup_s
        announce(zero_s)
        return player.play(runner, zero_s, orders)


def play(job: TrialJob, orders: Orders) -> LoadTotals | Unstored:
    unstored = None
    with Path(job.records_path).open("wb", buffering=0) as records:

        def store(lines: bytes) -> None:
            nonlocal unstored
            try:
                while lines and not unstored:
                    lines = lines[records.write(lines) :]
            except OSError as error:
                unstored = Unstored(error.errno or 0)
                orders.halt.set()

        if job.workers.are_distributed:
            totals = Master(job, store).run(orders, announce)
        else:
            totals = play_alone(job, store, orders)
    return unstored or totals


def do(job: TrialJob | WorkerJob | DismissalJob, orders: Orders) -> LoadTotals | Unstored | Done:
    if isinstance(job, TrialJob):
        return play(job, orders)
    return Worker(job).run() if isinstance(job, WorkerJob) else dismiss(job)


def main() -> None:
    raise_limits()
    # gevent would log an error in a callback and go on, leaving a request without its record.
    gevent.get_hub().SYSTEM_ERROR = (Exception, KeyboardInterrupt, SystemExit)
    try:
        while line := sys.stdin.buffer.readline():
            if line.strip() == HALT:
                break
            job = msgspec.json.decode(line, type=TrialJob | WorkerJob | DismissalJob | WindowEnd)
            del line
            if isinstance(job, WindowEnd):  # Its load had ended by the time that it came.
                continue
            orders = Orders()
            watcher = gevent.spawn(watch_parent, orders)
            outcome = do(job, orders)
            watcher.kill()  # before the reply, or it would take the next job for a halt
            say(outcome)
            if orders.halt.is_set() or not isinstance(job, TrialJob) or job.workers.are_distributed:
                break
    except Refused as refused:
        say(refused.refusal)
    except Exception:
        traceback.print_exc()
    os._exit(0)  # Skip the interpreter's teardown, which would add time to every trial.


main()
