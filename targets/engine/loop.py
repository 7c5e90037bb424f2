"""The engine loop: schedule a batch, run it and send the outputs, until the front end disconnects."""

import os
import select
import socket
import threading
import time
import traceback
from collections.abc import Mapping

import msgspec

from targets.engine.messages import (
    BatchDone,
    Cancel,
    Heartbeat,
    JobsFailed,
    MessageReader,
    ToEngine,
    ToFrontEnd,
    encode,
)
from targets.models.loading import Model
from targets.models.synthetic import SleepingModel
from targets.policies.base import Wait
from targets.scheduling.decisions import PolicyFault
from targets.scheduling.model_selector import ModelSelector
from targets.scheduling.scheduler import Plan, Scheduler
from targets.scheduling.work import Failure, Job, OutOfDeviceMemory, Output

POLL_INTERVAL_S = 0.01
HEARTBEAT_INTERVAL_S = 1
"""How often the engine tells the front end that it is still alive."""
SPIN_WAIT_S = 0.0002
"""The last part of a synthetic step is a busy-wait of this length, because `time.sleep` would overshoot."""


class Engine:
    def __init__(
        self,
        front_end: socket.socket,
        worker: int,
        models: Mapping[str, Model],
        schedulers: Mapping[str, Scheduler],
        shared_queue: bool,
    ) -> None:
        self._front_end = front_end
        self._worker = worker
        self._models = models
        self._schedulers = schedulers
        self._selector = ModelSelector(schedulers, shared_queue)
        self._reader: MessageReader[ToEngine] = MessageReader(msgspec.json.Decoder(ToEngine))
        self._heartbeat_due_s = 0.0
        self._lock = threading.Lock()
        """This lock guards the schedulers and the socket. The main thread releases it only while the model runs."""

    def run_forever(self) -> None:
        self._lock.acquire()
        threading.Thread(target=self._poll_during_steps, daemon=True).start()
        busy_until_s = None
        while True:
            self._poll()
            now_s = time.monotonic()
            try:
                selected = self._selector.plan(now_s)
            except PolicyFault as fault:
                traceback.print_exc()
                self._report_failures(fault.failures)
                continue
            if isinstance(selected, tuple):
                # A batch that directly follows another is logged as starting when that one ended. The bookkeeping
                # between them is part of the cost of a step, and would otherwise look like time spent waiting for a
                # batch to fill.
                busy_until_s = self._run(*selected, busy_until_s or now_s)
            else:
                busy_until_s = None
                self._idle(selected)

    def _run(self, model: str, plan: Plan, start_s: float) -> float:
        """Run one batch, send its outputs or failures to the front end, and return the time at which it ended."""
        scheduler = self._schedulers[model]
        self._lock.release()
        try:
            outputs = _execute(self._models[model], plan, start_s)
        except OutOfDeviceMemory as error:
            self._lock.acquire()
            self._report_failures(
                scheduler.shed(plan, f"the device had too little memory for this request's step: {error}")
            )
            return time.monotonic()
        except Exception as error:
            self._lock.acquire()
            traceback.print_exc()
            self._report_failures(scheduler.fail(plan, f"the model's step failed: {error!r}"))
            return time.monotonic()
        self._lock.acquire()
        end_s = time.monotonic()
        batch = scheduler.complete(plan, outputs, start_s, end_s)
        batch.worker = self._worker
        batch.model = model
        batch.device_ms, batch.graph_padding_tokens = self._models[model].last_step
        self._send(BatchDone(batch, outputs))
        return end_s

    def _idle(self, wait: Wait | None) -> None:
        """Sleep until a message arrives, the policy's wait ends, a request times out or a heartbeat is due."""
        expiries_s = [scheduler.next_expiry_s() for scheduler in self._schedulers.values()]
        wake_times_s = [at_s for at_s in (wait.until_s if wait else None, *expiries_s) if at_s]
        timeout_s = min([HEARTBEAT_INTERVAL_S, *(max(0, at_s - time.monotonic()) for at_s in wake_times_s)])
        select.select([self._front_end], [], [], timeout_s)

    def _poll_during_steps(self) -> None:
        """Poll from a second thread, so that rejections and queue timeouts are prompt however long a step takes."""
        while True:
            time.sleep(POLL_INTERVAL_S)
            with self._lock:
                self._poll()

    def _poll(self) -> None:
        """Handle the front end's messages, expire requests that have timed out, and send a heartbeat if one is due."""
        failures = []
        while select.select([self._front_end], [], [], 0)[0]:
            for message in self._reader.feed(self._receive()):
                scheduler = self._schedulers[message.model]
                if isinstance(message, Cancel):
                    scheduler.cancel(message.key)
                elif failure := scheduler.submit(Job(*msgspec.structs.astuple(message)[1:])):
                    failures.append(failure)
        for scheduler in self._schedulers.values():
            failures += scheduler.expire(time.monotonic())
        self._report_failures(failures)
        if time.monotonic() > self._heartbeat_due_s:
            self._send(Heartbeat())
            self._heartbeat_due_s = time.monotonic() + HEARTBEAT_INTERVAL_S

    def _report_failures(self, failures: list[Failure]) -> None:
        if failures:
            self._send(JobsFailed(failures))

    # If the front end has gone, there is nobody to serve. Either thread then exits the process, even in mid-step.

    def _receive(self) -> bytes:
        try:
            return self._front_end.recv(65_536) or os._exit(0)
        except ConnectionError:
            os._exit(0)

    def _send(self, message: ToFrontEnd) -> None:
        try:
            self._front_end.sendall(encode(message))
        except ConnectionError:
            os._exit(0)


def _execute(model: Model, plan: Plan, start_s: float) -> list[Output]:
    outputs = model.run(plan.rows)
    if isinstance(model, SleepingModel):
        # The batch must take exactly as long as its cost formula says, including bookkeeping, because queueing
        # magnifies any excess many times. So the cost is counted from the start of the batch, and the wait ends with a
        # spin.
        end_s = max(start_s, *(job.arrived_s for job in plan.jobs)) + model.cost_ms(plan.rows) / 1000
        sleep_s = end_s - time.monotonic() - SPIN_WAIT_S
        if sleep_s > 0:
            time.sleep(sleep_s)
        while time.monotonic() < end_s:
            pass
    return outputs
