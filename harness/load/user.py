"""The Locust user that plays a schedule.

Locust's own users are closed loops: each waits for its reply. So one user dispatches the whole schedule, and gives
each request a greenlet of its own at its due time.
"""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import gevent
import msgspec
import numpy as np
from gevent.event import AsyncResult
from gevent.pool import Group
from locust import User, task
from locust.env import Environment
from locust.exception import StopUser

from harness.load.client import Client, Prepared
from harness.load.clock import Alarm
from harness.load.connections import Connections
from harness.load.openai_api import Payloads
from harness.load.plan import LoadPlan, LoadTotals
from harness.load.prompts import Prompts

LEAD_S = 0.05
CONNECTIONS_AHEAD = 8
PAUSE_AFTER_FAILURE_S = 0.01
"""Keeps a closed loop from spinning on a server that refuses at once."""
FLUSH_EVERY_S = 0.5


class ScheduleUser(User):
    plan: LoadPlan
    outcome: AsyncResult

    @task
    def play(self) -> None:
        try:
            with Path(self.plan.records_path).open("wb") as records:
                self.outcome.set(Playback(self.plan, self.environment, records).run())
        except Exception as error:  # Locust would log it and start the task again
            self.outcome.set_exception(error)
        raise StopUser


class Playback:
    def __init__(self, plan: LoadPlan, environment: Environment, records: BinaryIO) -> None:
        self._plan = plan
        self._on_request = environment.events.request
        self._records = records
        self._schedule = np.load(plan.schedule_path, mmap_mode="r")
        self._payloads = [Payloads(plan.endpoint, route) for route in plan.routes]
        self._prompts = Prompts()
        self._alarm = Alarm()
        self._greenlets = Group()  # unbounded: a full Pool would block the dispatcher, and close the loop
        self._requests = self._measured_in_flight = 0
        connections = Connections(plan.endpoint.base_url)
        connections.open_ahead(plan.concurrency or CONNECTIONS_AHEAD)
        self._zero_s = time.monotonic() + LEAD_S + plan.timing.warmup_s
        self._client = Client(plan, connections, self._zero_s)

    def run(self) -> LoadTotals:
        plan = self._plan
        started_s, started_cpu_s = time.monotonic(), time.process_time()
        flusher = gevent.spawn(self._flush_forever)
        if plan.concurrency:
            self._start_closed_loop(plan.concurrency)
        else:
            self._dispatch()
        self._alarm.sleep_until(self._zero_s + plan.timing.duration_s)
        cpu_fraction = (time.process_time() - started_cpu_s) / (time.monotonic() - started_s)
        while self._measured_in_flight and plan.wait_for != "none":
            gevent.sleep(0.01)
        self._greenlets.join() if plan.wait_for == "all" else self._greenlets.kill()
        flusher.kill()
        return LoadTotals(time.time() - self._client.now_s(), self._requests, cpu_fraction)

    def _dispatch(self) -> None:
        for due_s, request in self._prepare_schedule(itertools.count()):
            self._alarm.sleep_until(self._zero_s + due_s)
            if self._is_over(due_s):
                break
            self._admit(due_s)
            self._greenlets.spawn(self._send, request, due_s)
            gevent.sleep(0)  # let it go out before the next one is built

    def _start_closed_loop(self, concurrency: int) -> None:
        numbers = itertools.count()
        requests = (request for _ in itertools.count() for _, request in self._prepare_schedule(numbers))
        warmup_s = self._plan.timing.warmup_s
        for user in range(concurrency):
            # Staggered, or all would start, and keep finishing, together.
            self._alarm.sleep_until(self._zero_s - warmup_s + warmup_s / 2 * user / concurrency)
            self._greenlets.spawn(self._send_in_turn, requests)

    def _send_in_turn(self, requests: Iterator[Prepared]) -> None:
        for request in requests:
            if self._is_over(due_s := self._client.now_s()):
                return
            self._admit(due_s)
            if not self._send(request, due_s):
                if self._is_over(self._client.now_s()):
                    return
                gevent.sleep(PAUSE_AFTER_FAILURE_S)

    def _prepare_schedule(self, numbers: Iterator[int]) -> Iterator[tuple[float, Prepared]]:
        for start in range(0, len(self._schedule), 256):
            for due_s, prompt_tokens, output_tokens, length_class in self._schedule[start : start + 256].tolist():
                request_id = f"{self._plan.trial_id}-{next(numbers)}"
                payload = self._payloads[length_class].build(
                    request_id, self._prompts.text(prompt_tokens), output_tokens
                )
                yield (
                    due_s,
                    Prepared(request_id, prompt_tokens, output_tokens, self._plan.routes[length_class], payload),
                )

    def _is_over(self, due_s: float) -> bool:
        """Cool-down traffic goes on only while measured requests are left for it to keep company."""
        beyond_s = due_s - self._plan.timing.duration_s
        return beyond_s >= 0 and (not self._measured_in_flight or beyond_s >= self._plan.timing.cooldown_s)

    def _admit(self, due_s: float) -> None:
        self._requests += 1
        self._measured_in_flight += self._plan.timing.phase(due_s) == "measured"

    def _send(self, request: Prepared, due_s: float) -> bool:
        try:
            record = self._client.send(request, due_s)
        finally:
            self._measured_in_flight -= self._plan.timing.phase(due_s) == "measured"
        self._records.write(msgspec.json.encode(record) + b"\n")
        self._on_request.fire(
            request_type="POST",
            name=request.route.api,
            response_time=(record.ended_s - due_s) * 1000,
            response_length=record.chunks,
            exception=record.error,
            context={},
        )
        return record.error is None

    def _flush_forever(self) -> None:
        while True:
            gevent.sleep(FLUSH_EVERY_S)
            self._records.flush()
