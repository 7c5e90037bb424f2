"""A Locust worker for one trial: it plays its share of the schedule, and sends its records to the master."""

import os
import socket
from contextlib import suppress
from tempfile import TemporaryFile
from time import monotonic
from typing import Any

import gevent
from gevent.queue import Queue
from locust.env import Environment

from harness.errors import InputError
from harness.generator import channel
from harness.generator.channel import Refused
from harness.generator.jobs import NO_MASTER, Done, LoadPlan, LoadTotals, Refusal, WindowEnd, WorkerJob
from harness.generator.user import Orders, Player, TrialUser

SILENT_SECONDS = 6


class Worker:
    def __init__(self, job: WorkerJob) -> None:
        """Connect to the master, waiting until it is listening."""
        self._job = job
        master = job.master
        self._inbox = Queue()
        self._silent_seconds = 0
        self._finished = False
        self._orders = Orders()
        self._greenlet = gevent.getcurrent()
        channel.use_token()
        environment = Environment(user_classes=[TrialUser])
        try:
            self._runner = environment.create_worker_runner(master.host, master.port)
        except ConnectionError:
            raise Refused(f"{NO_MASTER} at {master}", is_bad_input=False) from None
        self._runner.register_message(channel.TOPIC, self._receive)
        environment.events.heartbeat_received.add_listener(self._hear_master)
        gevent.spawn(self._watch_master)

    def run(self) -> LoadTotals | Done:
        self._tell(
            channel.Hello(f"{socket.gethostname()}/{os.getpid()}", channel.versions(), self._job.exits_when_done)
        )
        with TemporaryFile() as schedule:
            message = self._inbox.get()
            while not isinstance(message, channel.Assignment):
                if isinstance(message, Done):
                    return message
                schedule.write(message.data)
                message = self._inbox.get()
            plan = self._with_secrets(message.plan)
            player = Player(plan, schedule, message.share, lambda lines: self._tell(channel.Records(lines)))
            zero_s = self._ask(channel.Ready()).zero_s
            totals = player.play(self._runner, zero_s, self._orders, lambda: self._ask(channel.Measured()))
        self._finished = True
        self._ask(totals)
        return totals

    def _with_secrets(self, plan: LoadPlan) -> LoadPlan:
        """Fill in the secrets from this worker's environment. If one is missing, report that to the master."""
        try:
            return plan.with_secrets(os.environ)
        except InputError as error:
            refused = Refused(str(error), is_bad_input=True)
            with suppress(Refused):
                self._ask(refused.refusal)
            raise refused from None

    def _ask(self, message: channel.FromWorker) -> Any:
        self._tell(message)
        return self._inbox.get()

    def _tell(self, message: channel.FromWorker) -> None:
        data: Any = channel.encode(message)
        self._runner.send_message(channel.TOPIC, data)

    def _receive(self, environment: Environment, msg: Any) -> None:
        message = channel.decode_from_master(msg.data)
        if isinstance(message, channel.Ping):
            self._tell(channel.Pong(monotonic()))
        elif isinstance(message, channel.Halt):
            self._orders.halt.set()
        elif isinstance(message, WindowEnd):
            self._orders.window_end.set(message)
        elif isinstance(message, Refusal):
            self._give_up(Refused(message.message, message.is_bad_input))
        elif isinstance(message, channel.Bye) and not self._finished:
            self._give_up(Refused("the master ended the trial early", is_bad_input=False))
        else:
            self._inbox.put(message)

    def _hear_master(self, **_: object) -> None:
        self._silent_seconds = 0

    def _watch_master(self) -> None:
        """Stop if the master goes silent, so that the load never outlives it.

        Sleeps are counted instead of reading a clock, so that a pause in this process is not blamed on the master.
        """
        while self._silent_seconds < SILENT_SECONDS:
            gevent.sleep(1)
            self._silent_seconds += 1
        self._give_up(Refused("the master went silent", is_bad_input=False))

    def _give_up(self, reason: Refused) -> None:
        gevent.kill(self._greenlet, reason)
