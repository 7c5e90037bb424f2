"""The Locust process: reads a `LoadPlan` on standard input, plays it, and prints the `LoadTotals`.

It leaves at once when its standard input closes, which happens however `bench` ends.
"""

import locust.env  # first, so that it patches the standard library before anything else imports it

# isort: split
import gc
import os
import resource
import sys
from contextlib import suppress

import gevent
import msgspec
from gevent.event import AsyncResult
from gevent.socket import wait_read

from harness.load.plan import LoadPlan
from harness.load.user import ScheduleUser


def leave_with_parent() -> None:
    wait_read(0)
    os._exit(1)


def main() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    if not (line := sys.stdin.buffer.readline()):
        return
    gevent.spawn(leave_with_parent)

    class TrialUser(ScheduleUser):
        plan = msgspec.json.decode(line, type=LoadPlan)
        outcome = AsyncResult()

    # As a library: Locust's command line would read the user's locust.conf, and import from their folder.
    runner = locust.env.Environment(user_classes=[TrialUser]).create_local_runner()
    gc.freeze()
    runner.start(user_count=1, spawn_rate=1)
    totals = TrialUser.outcome.get()
    runner.quit()
    print(msgspec.json.encode(totals).decode(), flush=True)
    os._exit(0)  # tearing down the interpreter would add to every trial


main()
