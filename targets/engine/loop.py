"""Plan, run, report; repeat until the front goes away."""

import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Mapping

import msgspec

from targets.engine.messages import Alive, Cancel, Failed, MessageReader, Ran, ToEngine, ToFront, encode
from targets.models.loading import Model
from targets.models.synthetic import Sleeper
from targets.policies.base import Wait
from targets.scheduling.decisions import PolicyFault
from targets.scheduling.lanes import Lanes
from targets.scheduling.scheduler import Plan, Scheduler
from targets.scheduling.work import Failure, Job, OutOfDeviceMemory, Output

ATTEND_EVERY_S = 0.01
SIGN_EVERY_S = 1
"""Of life, for the front."""
WAKE_EARLY_S = 0.0002


class Engine:
    def __init__(
        self,
        front: socket.socket,
        worker: int,
        models: Mapping[str, Model],
        schedulers: Mapping[str, Scheduler],
        shared_queue: bool,
    ) -> None:
        self._front = front
        self._worker = worker
        self._models = models
        self._schedulers = schedulers
        self._lanes = Lanes(schedulers, shared_queue)
        self._reader: MessageReader[ToEngine] = MessageReader(msgspec.json.Decoder(ToEngine))
        self._sign_due_s = 0.0
        self._lock = threading.Lock()
        """Guards the schedulers and the socket. The main thread lets go of it only while the model runs."""

    def run_forever(self) -> None:
        self._lock.acquire()
        threading.Thread(target=self._attend_during_steps, daemon=True).start()
        busy_until_s = None
        while True:
            self._attend()
            now_s = time.monotonic()
            try:
                turn = self._lanes.plan(now_s)
            except PolicyFault as fault:
                traceback.print_exc()
                self._report(fault.failures)
                continue
            if isinstance(turn, tuple):
                # A batch that follows another starts where that one ended. The bookkeeping between them is a cost
                # of stepping, and would otherwise read as the device idling while it waits for company.
                busy_until_s = self._run(*turn, busy_until_s or now_s)
            else:
                busy_until_s = None
                self._idle(turn)

    def _run(self, model: str, plan: Plan, start_s: float) -> float:
        scheduler = self._schedulers[model]
        self._lock.release()
        try:
            outputs = _execute(self._models[model], plan, start_s)
        except OutOfDeviceMemory as error:
            self._lock.acquire()
            self._report(scheduler.shed(plan, f"the device had too little memory for this request's step: {error}"))
            return time.monotonic()
        except Exception as error:
            self._lock.acquire()
            traceback.print_exc()
            self._report(scheduler.fail(plan, f"the model's step failed: {error!r}"))
            return time.monotonic()
        self._lock.acquire()
        end_s = time.monotonic()
        batch = scheduler.complete(plan, outputs, start_s, end_s)
        batch.worker, batch.model = self._worker, model
        batch.device_ms, batch.graph_padding_tokens = self._models[model].last_step
        self._send(Ran(batch, outputs))
        return end_s

    def _idle(self, wait: Wait | None) -> None:
        expiries_s = [scheduler.next_expiry_s() for scheduler in self._schedulers.values()]
        wake_times_s = [at_s for at_s in (wait.until_s if wait else None, *expiries_s) if at_s]
        timeout_s = min([SIGN_EVERY_S, *(max(0, at_s - time.monotonic()) for at_s in wake_times_s)])
        select.select([self._front], [], [], timeout_s)

    def _attend_during_steps(self) -> None:
        """Keeps refusals and timeouts prompt, however long a step takes."""
        while True:
            time.sleep(ATTEND_EVERY_S)
            with self._lock:
                self._attend()

    def _attend(self) -> None:
        failures = []
        while select.select([self._front], [], [], 0)[0]:
            for message in self._reader.feed(self._receive()):
                scheduler = self._schedulers[message.model]
                if isinstance(message, Cancel):
                    scheduler.cancel(message.key)
                elif failure := scheduler.submit(Job(*msgspec.structs.astuple(message)[1:])):
                    failures.append(failure)
        for scheduler in self._schedulers.values():
            failures += scheduler.expire(time.monotonic())
        self._report(failures)
        if time.monotonic() > self._sign_due_s:
            self._send(Alive())
            self._sign_due_s = time.monotonic() + SIGN_EVERY_S

    def _report(self, failures: list[Failure]) -> None:
        if failures:
            self._send(Failed(failures))

    # With the front gone there is nobody to serve: both threads leave at once, even in the middle of a step.

    def _receive(self) -> bytes:
        try:
            return self._front.recv(65_536) or os._exit(0)
        except ConnectionError:
            os._exit(0)

    def _send(self, message: ToFront) -> None:
        try:
            self._front.sendall(encode(message))
        except ConnectionError:
            os._exit(0)


def _execute(model: Model, plan: Plan, start_s: float) -> list[Output]:
    outputs = model.run(plan.rows)
    if isinstance(model, Sleeper):
        # The batch lasts as long as its formula says, bookkeeping included: a queue magnifies any excess many
        # times. So the time counts from the batch's start, and the last moment, which a sleep would overshoot, is spun.
        end_s = max(start_s, *(job.arrived_s for job in plan.jobs)) + model.cost_ms(plan.rows) / 1000
        if (sleep_s := end_s - time.monotonic() - WAKE_EARLY_S) > 0:
            time.sleep(sleep_s)
        while time.monotonic() < end_s:
            pass
    return outputs
