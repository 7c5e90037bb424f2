"""The Locust user of a trial.

Locust's own users are closed loops: each waits for its reply. So one user in each process plays a whole schedule.
"""

import gc
import itertools
from collections.abc import Callable
from typing import BinaryIO

import gevent
import msgspec
from gevent.event import AsyncResult, Event
from locust import User, task
from locust.exception import StopUser
from locust.runners import Runner

from harness.generator.jobs import LoadPlan, LoadTotals, Share
from harness.generator.pacer import Pacer
from harness.store.records import RequestRecord
from harness.traffic.rows import read_rows

FLUSH_EVERY_S = 0.1
ENCODED_AT_ONCE = 16


class Orders:
    """What may be ordered while a load runs."""

    def __init__(self) -> None:
        self.halt = Event()
        self.window_end = AsyncResult()
        """Its value is a `WindowEnd`."""


class TrialUser(User):
    playing: Callable[[], LoadTotals]
    outcome: AsyncResult

    @task
    def play(self) -> None:
        try:
            self.outcome.set(type(self).playing())
        except Exception as error:  # Locust would log the error and restart the task.
            self.outcome.set_exception(error)
        raise StopUser


class Player:
    def __init__(self, plan: LoadPlan, schedule: BinaryIO, share: Share, store: Callable[[bytes], object]) -> None:
        """`store` receives the records as they are produced, in batches of JSON lines."""
        self._store = store
        self._records: list[RequestRecord] = []
        self._lines: list[bytes] = []
        self._encode_lines = msgspec.json.Encoder().encode_lines
        lap_numbers = itertools.count() if plan.concurrency else range(1)
        laps = (read_rows(schedule) for _ in lap_numbers)
        self._pacer = Pacer(plan, laps, share, self._keep)
        gc.freeze()

    def play(
        self, runner: Runner, zero_s: float, orders: Orders, await_other_workers: Callable[[], None] = lambda: None
    ) -> LoadTotals:
        TrialUser.playing = lambda: self._pacer.run(zero_s, await_other_workers)
        TrialUser.outcome = AsyncResult()
        runner.spawn_users({TrialUser.__name__: 1})
        orders.halt.rawlink(lambda _: self._pacer.halt())
        orders.window_end.rawlink(lambda order: self._pacer.end_window(order.value.end_s))
        while not TrialUser.outcome.ready():
            gevent.wait([TrialUser.outcome], timeout=FLUSH_EVERY_S)
            self._encode()
            lines, self._lines = self._lines, []
            self._store(b"".join(lines))
        totals: LoadTotals = TrialUser.outcome.get()
        return totals

    def _keep(self, record: RequestRecord) -> None:
        self._records.append(record)
        if len(self._records) >= ENCODED_AT_ONCE:
            self._encode()

    def _encode(self) -> None:
        self._lines.append(self._encode_lines(self._records))
        self._records.clear()
