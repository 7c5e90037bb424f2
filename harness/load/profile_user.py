"""A Locust user for plain `locust -f`: an open-loop source of one profile's traffic."""

import dataclasses
import itertools
import logging
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import closing
from time import monotonic
from typing import Any, ClassVar

import gevent
from gevent.lock import Semaphore
from gevent.queue import Queue
from locust import User, events, task
from locust.exception import StopUser

from harness.apis import APIS
from harness.apis.endpoint import headers_in
from harness.endpoints.parse import parse_targets
from harness.endpoints.session import Session
from harness.errors import InputError, TargetError
from harness.generator.jobs import LoadPlan, Share
from harness.generator.pacer import Pacer
from harness.plan.workloads import ProfilePlan
from harness.settings import Plan
from harness.store.records import CANCELLED, RequestRecord
from harness.traffic.catalog import load_profiles
from harness.traffic.rows import Row, tenants_of
from harness.traffic.timing import Timing
from harness.traffic.workload import Workload

DEFAULT_RPS = 1
LATE_S = 0.05
MAX_USERS = 1_000_000

_user_numbers = itertools.count()
_plans: dict[type, tuple[Workload, LoadPlan]] = {}
"""Each class plans once in a test, since planning would block the users that are already running."""
_planning = Semaphore()


def _add_options(parser: Any) -> None:
    parser.add_argument("--bench-profile", default="", help="A batchlens profile or trace. Default: mixed-length")
    parser.add_argument(
        "--bench-rate", type=float, default=0, help="Requests a second, for each user. 0: the profile's own, or 1"
    )
    parser.add_argument("--bench-model", default="", help="Default: the one that the host lists")
    parser.add_argument("--bench-api", default="", choices=["", *APIS], help="Default: chat")


events.init_command_line_parser.add_listener(_add_options)
events.test_start.add_listener(lambda **_: _plans.clear())


class ProfileUser(User):
    """Each user repeats the profile without waiting for replies, so N users send N times its rate.

    A subclass sets these attributes. Locust's `--bench-*` options override them.
    """

    abstract = True
    profile = "mixed-length"
    rate_rps: float | None = None
    model: str | None = None
    api: Any = None
    stream = True
    headers: ClassVar[dict[str, str]] = {}
    extra_body: ClassVar[dict[str, Any]] = {}

    _warned_of_lateness = False

    @task
    def play(self) -> None:
        try:
            with _planning:
                if type(self) not in _plans:
                    _plans[type(self)] = self._plan()
            workload, plan = _plans[type(self)]
        except (InputError, TargetError) as error:
            self.environment.process_exit_code = 2 if isinstance(error, InputError) else 4
            logging.error(error)
            runner, given = self.environment.runner, self.environment.parsed_options
            assert runner
            gevent.spawn(runner.quit if given and given.headless else runner.stop)
            raise StopUser from None
        records = Queue()  # Locust's listeners may block, so they cannot run in the event loop's callbacks
        pacer = Pacer(plan, _laps(workload), Share(next(_user_numbers), MAX_USERS), records.put)
        playing = gevent.spawn(pacer.run, monotonic() + 0.05)
        try:
            for record in records:
                self._report(record)
        finally:
            playing.kill()

    def _plan(self) -> tuple[Workload, LoadPlan]:
        given = self.environment.parsed_options

        def option(name: str, default: Any) -> Any:
            return getattr(given, f"bench_{name}", None) or default

        rate_rps = option("rate", self.rate_rps)
        plan = dataclasses.replace(
            Plan.of(profile=option("profile", self.profile), api=option("api", self.api), warmup=0, cooldown=0),
            model=option("model", self.model),
            stream=self.stream,
            headers=headers_in(os.environ) | self.headers,
            extra_body=self.extra_body,
        )
        target = parse_targets([self.host], plan)[0] if self.host else None
        if not target or target.is_started:
            raise InputError("give the server's URL as the host, like --host http://localhost:8000")
        (name, source), *others = load_profiles(plan.profiles).items()
        rate_rps = rate_rps or source.own_rps or DEFAULT_RPS
        if others or not 0 < rate_rps < math.inf:
            raise InputError("a user plays one profile, at a finite rate above 0")
        workload = ProfilePlan(name, source, plan, [target]).at_rate(rate_rps)
        with closing(Session(target.label, target.spec, tenants=tenants_of(workload.classes))) as session:
            routes, _ = session.find_routes(workload.classes, plan)
        return workload, LoadPlan(
            endpoint=session.client.endpoint,
            trial_id=secrets.token_hex(4),
            routes=routes,
            timing=Timing(0, math.inf, 0),
            timeout_s=plan.timeout_s,
            think_s=workload.think_s_by_class,
        )

    def _report(self, record: RequestRecord) -> None:
        if record.error == CANCELLED:
            return
        end_s = record.ended_s if record.error else (record.last_output_s or 0)
        self.environment.events.request.fire(
            request_type="POST",
            name=record.length_class,
            response_time=(end_s - record.due_s) * 1000,
            response_length=record.output_tokens or record.chunks,
            exception=f"{record.error}: {record.error_message}" if record.error else None,
            context={"record": record},
        )
        if record.first_output_s and not record.error:  # TTFT gets a row of its own, which Locust's totals leave out
            ttft_ms = (record.first_output_s - record.due_s) * 1000
            self.environment.stats.get(record.length_class, "TTFT").log(ttft_ms, 0)
        if record.sent_s - record.due_s > LATE_S and not ProfileUser._warned_of_lateness:
            ProfileUser._warned_of_lateness = True
            logging.warning(
                "A request went out over 50 ms late, and its latency includes that. bench run judges such delays."
            )


def _laps(workload: Workload) -> Iterator[Iterator[Row]]:
    seed = secrets.randbits(63)
    for lap in itertools.count():
        schedule = workload.schedule(seed, lap)
        schedule["due_s"] += lap * workload.timing.duration_s
        yield (row.item() for row in schedule)
