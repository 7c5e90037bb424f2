"""Locust's master for one trial: it splits the schedule, starts the workers together and gathers their records."""

import os
import secrets
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import gevent
import msgspec
from gevent.queue import Empty, Queue
from locust.env import Environment
from locust.exception import RPCError
from locust.runners import STATE_MISSING, MasterRunner
from zmq import ZMQBaseError

from harness.generator import channel
from harness.generator.channel import Refused
from harness.generator.jobs import (
    COMMAND,
    TOKEN_VARIABLE,
    Address,
    DismissalJob,
    Done,
    LoadTotals,
    Refusal,
    Share,
    TrialJob,
    WorkerJob,
)
from harness.generator.user import Orders, TrialUser
from harness.store.records import WorkerInfo

PINGS = 8
LEAD_S = 0.2
ROWS_BYTES = 2**20
CHECK_EVERY_S = 0.1
DISMISS_WITHIN_S = 20

MessageT = TypeVar("MessageT")


class _Lost(Exception):
    pass


@dataclass
class _Worker:
    client_id: str
    hello: channel.Hello
    inbox: Queue = field(default_factory=Queue)
    clock_ahead_s: float = 0.0
    round_trip_s: float | None = None
    records: int = 0
    totals: LoadTotals | None = None
    lost: bool = False


class Master:
    def __init__(self, job: TrialJob, store: Callable[[bytes], object]) -> None:
        self._job = job
        self._store = store
        self._workers: dict[str, _Worker] = {}
        if not job.workers.remote:  # Only our own children may join, and they inherit the token.
            os.environ[TOKEN_VARIABLE] = secrets.token_hex(16)
        address = job.workers.master
        self._runner = _listen(address)
        self._runner.register_message(channel.TOPIC, self._receive)
        here = Address("127.0.0.1" if address.host in ("0.0.0.0", "[::]") else address.host, self._runner.server.port)
        self._children = [_start_worker(here) for _ in range(job.workers.local)]

    def run(self, orders: Orders, announce: Callable[[float], None]) -> LoadTotals:
        try:
            self._await_workers()
            for worker in self._workers.values():  # Ping one worker at a time, so that no round trip waits for another.
                self._attempt(self._compare_clocks, worker)
            schedule = Path(self._job.schedule_path).read_bytes()
            self._each(lambda worker: self._assign(worker, schedule))
            gevent.spawn(orders.halt.wait).link(lambda _: self._tell_all(channel.Halt()))
            gevent.spawn(orders.window_end.get).link(lambda order: self._tell_all(order.value))
            slowest_s = max(worker.round_trip_s or 0 for worker in self._workers.values())
            zero_s = monotonic() + LEAD_S + slowest_s + self._job.plan.timing.warmup_s
            announce(zero_s)
            self._each(lambda worker: self._ask(worker, channel.Start(zero_s + worker.clock_ahead_s), channel.Measured))
            self._each(self._finish)
        finally:
            for worker in self._workers.values():
                self._tell(worker, channel.Bye())
            gevent.sleep(0.05)  # Give the messages time to leave the socket.
        return self._totals()

    def _await_workers(self) -> None:
        wanted = self._job.workers
        deadline_s = monotonic() + wanted.join_timeout_s
        while len(self._workers) < wanted.count:
            if any(child.poll() is not None for child in self._children):
                cause = "a local worker ended before it joined: see the trial's generator.log"
                raise Refused(cause, is_bad_input=False)
            if monotonic() > deadline_s:
                joined = (
                    f"only {len(self._workers)} of {wanted.count} workers joined within {wanted.join_timeout_s:g} s"
                )
                fix = f"on each other machine, run bench worker --master {wanted.master}"
                raise Refused(f"{joined}: {fix}, with the same {TOKEN_VARIABLE}", is_bad_input=False)
            gevent.sleep(0.02)
        for worker in self._workers.values():
            ours = channel.versions()
            if worker.hello.versions != ours:
                theirs = f"the worker {worker.hello.name} has {worker.hello.versions}"
                refused = Refused(f"{theirs}, and the master {ours}: install the same on both", is_bad_input=True)
                self._tell(worker, refused.refusal)
                raise refused

    def _compare_clocks(self, worker: _Worker) -> None:
        """Estimate the worker's clock offset from the fastest round trip. The error is at most half of that trip."""
        for _ in range(PINGS):
            sent_s = monotonic()
            theirs_s = self._ask(worker, channel.Ping(), channel.Pong).monotonic_s
            round_trip_s = monotonic() - sent_s
            if worker.round_trip_s is None or round_trip_s < worker.round_trip_s:
                worker.round_trip_s = round_trip_s
                worker.clock_ahead_s = theirs_s - sent_s - round_trip_s / 2

    def _assign(self, worker: _Worker, schedule: bytes) -> None:
        # This imports numpy, which the processes that send requests avoid loading.
        from harness.traffic.schedule import share_of

        plan = self._job.plan
        share = Share(list(self._workers).index(worker.client_id), len(self._workers))
        rows = share_of(schedule, plan.inputs_per_request, plan.concurrency, share.worker, share.workers)
        for start in range(0, len(rows), ROWS_BYTES):
            self._tell(worker, channel.Rows(rows[start : start + ROWS_BYTES]))
        self._ask(worker, channel.Assignment(plan, share), channel.Ready)

    def _finish(self, worker: _Worker) -> None:
        worker.totals = self._ask(worker, channel.Stop(), LoadTotals)

    def _totals(self) -> LoadTotals:
        workers = self._workers.values()
        finished = [worker.totals for worker in workers if worker.totals]
        return LoadTotals(
            last_end_s=max((each.last_end_s for each in finished), default=0),
            halted_s=max((each.halted_s for each in finished if each.halted_s is not None), default=None),
            requests=sum(worker.totals.requests if worker.totals else worker.records for worker in workers),
            load_s=max((each.load_s for each in finished), default=0),
            cpu_fraction=max((each.cpu_fraction for each in finished), default=0),
            workers=[
                WorkerInfo(
                    name=worker.hello.name,
                    clock_error_ms=worker.round_trip_s and worker.round_trip_s / 2 * 1000,
                    requests=worker.totals.requests if worker.totals else None,
                    records=worker.records,
                    exits_when_done=worker.hello.exits_when_done,
                )
                for worker in workers
            ],
        )

    def _each(self, step: Callable[[_Worker], object]) -> None:
        """Run the step for all workers concurrently, until each has finished it or is lost."""
        attempts = [gevent.spawn(self._attempt, step, worker) for worker in self._workers.values() if not worker.lost]
        gevent.joinall(attempts)

    def _attempt(self, step: Callable[[_Worker], object], worker: _Worker) -> None:
        try:
            step(worker)
        except _Lost:
            worker.lost = True
            self._tell(worker, channel.Bye())

    def _ask(self, worker: _Worker, question: channel.FromMaster, kind: type[MessageT]) -> MessageT:
        self._tell(worker, question)
        while self._is_connected(worker):
            with suppress(Empty):
                answer = worker.inbox.get(timeout=CHECK_EVERY_S)
                if isinstance(answer, Refusal):
                    raise Refused(f"on the worker {worker.hello.name}, {answer.message}", answer.is_bad_input)
                if isinstance(answer, kind):
                    return answer
        raise _Lost

    def _is_connected(self, worker: _Worker) -> bool:
        node = self._runner.clients.get(worker.client_id)
        return node is not None and node.state != STATE_MISSING

    def _tell(self, worker: _Worker, message: channel.FromMaster) -> None:
        _send(self._runner, worker.client_id, message)

    def _tell_all(self, message: channel.FromMaster) -> None:
        self._each(lambda worker: self._tell(worker, message))

    def _receive(self, environment: Environment, msg: Any) -> None:
        message = channel.decode_from_worker(msg.data)
        worker = self._workers.get(msg.node_id)
        if isinstance(message, channel.Hello):
            if len(self._workers) < self._job.workers.count:
                self._workers[msg.node_id] = _Worker(msg.node_id, message)
        elif worker and isinstance(message, channel.Records):
            worker.records += message.lines.count(b"\n")
            self._store(message.lines)
        elif worker:
            worker.inbox.put(message)


def dismiss(job: DismissalJob) -> Done:
    """Each worker starts a new load process after a trial, so they take a moment to come back."""
    runner = _listen(job.master)
    dismissed = set()

    def answer(environment: Environment, msg: Any) -> None:
        hello = channel.decode_from_worker(msg.data)
        if isinstance(hello, channel.Hello) and hello.exits_when_done:
            _send(runner, msg.node_id, Done())
            dismissed.add(msg.node_id)

    runner.register_message(channel.TOPIC, answer)
    deadline_s = monotonic() + DISMISS_WITHIN_S
    while len(dismissed) < job.workers and monotonic() < deadline_s:
        gevent.sleep(CHECK_EVERY_S)
    gevent.sleep(LEAD_S)  # Give the messages time to leave the socket.
    return Done()


def _send(runner: MasterRunner, client_id: str, message: channel.FromMaster) -> None:
    data: Any = channel.encode(message)
    runner.send_message(channel.TOPIC, data, client_id)


def _listen(address: Address) -> MasterRunner:
    channel.use_token()
    try:
        return Environment(user_classes=[TrialUser]).create_master_runner(address.host, address.port)
    except (RPCError, ZMQBaseError, SystemExit):  # Locust exits if the port is in use.
        cause = f"cannot listen for workers on {address}: it is in use, or not this machine's"
        raise Refused(f"{cause}; give another with --master", is_bad_input=True) from None


def _start_worker(master: Address) -> subprocess.Popen[bytes]:
    """Start a local worker. It inherits this process's environment, including secrets, and ends when this one does."""
    child = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert child.stdin
    child.stdin.write(msgspec.json.encode(WorkerJob(master)) + b"\n")
    child.stdin.flush()
    return child
