"""Plays a schedule, or one worker's share of it: each request goes out when it is due."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from time import monotonic, process_time, time

import gevent
from msgspec.structs import replace

from harness.generator.client import Client
from harness.generator.clock import Alarm
from harness.generator.exchange import Exchange
from harness.generator.faults import retry_after_s
from harness.generator.jobs import LoadPlan, LoadTotals, Share
from harness.generator.reply import Reply
from harness.generator.requests import Prepared, Requests
from harness.generator.retries import Retries
from harness.generator.reuse import REST_S
from harness.generator.sessions import DueTurn, OpenSession
from harness.store.records import RequestRecord
from harness.traffic.rows import Row

USUAL_CONNECTIONS_AHEAD, MAX_CONNECTIONS_AHEAD, SOON_S = 8, 1024, 1
PREPARED_AHEAD, FEW_AHEAD = 32, 4
SENDS_BETWEEN_POLLS = 32
TIME_TO_PREPARE_S = 0.00003
LARGE_BYTES = 2**17
PAUSE_AFTER_FAILURE_S = 0.01
"""This pause keeps a closed loop from spinning on a server that refuses requests immediately."""
PAUSE_AFTER_QUOTA_S = 1
CHECK_EVERY_S = 0.005


class Pacer:
    def __init__(
        self, plan: LoadPlan, laps: Iterable[Iterable[Row]], share: Share, on_record: Callable[[RequestRecord], None]
    ) -> None:
        """Open the first connections. `on_record` runs inside the event loop, so it must not block."""
        self._plan = plan
        self._on_record = on_record
        self._builder = Requests(plan)
        self._requests = self._timetable = self._builder.scheduled(laps, share)
        self._spare: Prepared | None = None
        self._prepare_s = TIME_TO_PREPARE_S
        self._later: list[tuple[float, int, Prepared]] = []
        """A heap of the requests whose due times followed from replies: later turns, and further attempts."""
        self._order = count()
        self._later_alarm = Alarm(self._send_later)
        self._retries = Retries(plan.patience.retries, f"{plan.seed} {share.worker}")
        self._measured_left: float = math.inf
        users = range(share.worker, plan.concurrency or 0, share.workers)
        if plan.concurrency:
            self._timetable = self._first_requests(users, plan.concurrency)
            if plan.requests:
                self._measured_left = sum(len(range(user, plan.requests, plan.concurrency)) for user in users)
        self._upcoming = deque(islice(self._timetable, PREPARED_AHEAD))
        self._sent = self._measured_in_flight = 0
        self._last_end_s = 0.0
        self._stopped = False
        self._halted_s: float | None = None
        self._alarm = Alarm(self._dispatch)
        self._client = Client(plan, self._alarm, len(users) or self._connections_ahead(), self._ended)

    def run(self, zero_s: float, await_other_workers: Callable[[], None] = lambda: None) -> LoadTotals:
        """Play the schedule. `zero_s` is the start of the window on the monotonic clock."""
        self._client.zero_s = zero_s
        started_s, started_cpu_s = monotonic(), process_time()
        try:
            self._dispatch()
            self._wait_while(self._window_is_open)
            cpu_fraction = (process_time() - started_cpu_s) / (monotonic() - started_s)
            # Cool-down traffic continues only while measured requests are in flight, to keep them under load.
            self._wait_while(lambda: self._measured_in_flight and self._plan.wait_for != "none")
            await_other_workers()
            self._stopped = True
            self._wait_while(lambda: self._client.in_flight and self._plan.wait_for == "all")
        finally:
            self._stopped = True
            self._alarm.close()
            self._client.close()
            self._later_alarm.close()
            for record in self._retries.held:
                self._on_record(record)
        return LoadTotals(
            last_end_s=self._last_end_s,
            halted_s=self._halted_s,
            load_s=monotonic() - started_s,
            requests=self._sent,
            cpu_fraction=cpu_fraction,
        )

    def halt(self) -> None:
        self._stopped = True
        self._halted_s = self._now_s()

    def end_window(self, end_s: float) -> None:
        """The load then ends as it does after any window."""
        self._plan = replace(self._plan, timing=replace(self._plan.timing, duration_s=end_s))
        self._client.plan = self._plan
        due_s = [each.first_due_s for each in self._client.in_flight] + [each.due_s for each in self._retries.held]
        self._measured_in_flight = sum(0 <= each_s < end_s for each_s in due_s)

    def _connections_ahead(self) -> int:
        """The connections to open in advance: enough for fast replies at the initial rate, given `REST_S`.

        None is opened that would stay idle. llama.cpp gives each one a thread of a small pool, and requests then wait.
        """
        due_s = [each_s for each_s, _ in self._upcoming]
        span_s = due_s[-1] - due_s[0] if due_s else 0
        if not span_s:
            return len(due_s)
        due_soon = sum(each_s < due_s[0] + SOON_S for each_s in due_s)
        for_the_rate = round(2 * REST_S * len(due_s) / span_s)
        return min(max(for_the_rate, min(due_soon, USUAL_CONNECTIONS_AHEAD)), MAX_CONNECTIONS_AHEAD)

    def _first_requests(self, users: range, concurrency: int) -> Iterator[tuple[float, Prepared]]:
        """Yield each user's first request, staggered so that the users do not start and finish in lockstep."""
        warmup_s = self._plan.timing.warmup_s
        for user in users:
            yield warmup_s * (user / concurrency / 2 - 1), next(self._requests)[1]

    def _dispatch(self) -> None:
        upcoming, zero_s = self._upcoming, self._client.zero_s
        for _ in range(SENDS_BETWEEN_POLLS):
            if not upcoming or self._is_over(upcoming[0][0]):
                upcoming.clear()
                return self._alarm.close()
            wait_s = zero_s + upcoming[0][0] - monotonic()
            if wait_s <= 0:
                self._send(*upcoming.popleft())
                if upcoming:
                    continue
            elif wait_s < self._prepare_s or len(upcoming) >= PREPARED_AHEAD:
                break
            elif len(upcoming) > FEW_AHEAD and self._would_delay_upload(upcoming[0][1]):
                return self._alarm.set(min(zero_s + upcoming[0][0], monotonic() + CHECK_EVERY_S))
            began_s = monotonic()
            if following := next(self._timetable, None):
                upcoming.append(following)
                # A body of megabytes takes milliseconds, and must not be started just before a request is due.
                is_large = len(following[1].payload) > LARGE_BYTES
                self._prepare_s = 2 * (monotonic() - began_s) if is_large else TIME_TO_PREPARE_S
                if is_large:
                    return self._alarm.set(min(zero_s + upcoming[0][0], monotonic() + self._prepare_s))
            elif upcoming:
                break
        if upcoming:
            return self._alarm.set(zero_s + upcoming[0][0])
        return self._alarm.close()

    def _would_delay_upload(self, like: Prepared) -> bool:
        """Whether preparing a request of this size would keep a server waiting for the rest of an earlier one."""
        return len(like.payload) > LARGE_BYTES and self._client.is_uploading

    def _send(self, due_s: float, request: Prepared) -> None:
        self._sent += 1
        if 0 <= due_s < self._plan.timing.duration_s:
            self._measured_in_flight += 1
            self._measured_left -= 1
        if request.session and not request.position:
            self._plan_turns(request.session, request.session.begin(due_s))
        self._client.send(request, due_s)

    def _send_again(self, due_s: float, attempt: Prepared) -> None:
        self._sent += 1
        self._on_record(self._retries.replaced_by(attempt))
        self._client.send(attempt, due_s)

    def _ended(self, record: RequestRecord, exchange: Exchange) -> None:
        if record.error and not self._stopped:
            retry = self._retries.after(record, exchange)
            if retry:
                return self._plan_later(*retry)
        if record.phase == "measured":
            self._measured_in_flight -= 1
            self._last_end_s = max(self._last_end_s, record.ended_s)
        session = exchange.request.session
        if session and not self._stopped:
            answer = None if record.error else exchange.reply.text
            self._plan_turns(session, session.end_turn(exchange.request.position, record.ended_s, answer))
        if self._plan.concurrency and (not session or session.is_over):
            self._free_user(record, exchange.reply)
        return self._on_record(record)

    def _free_user(self, record: RequestRecord, reply: Reply) -> None:
        if record.error:
            gevent.spawn_later(self._pause_after_s(reply), lambda: self._send_next(self._now_s()))
        else:
            # The next request is due when the reply arrived, so any delay in noticing it counts as send lag.
            self._send_next(record.ended_s)

    def _pause_after_s(self, failed: Reply) -> float:
        """A user waits as long as the server asks, but no longer than for a reply."""
        asked_s = retry_after_s(failed.headers, time())
        if asked_s is None:
            return PAUSE_AFTER_QUOTA_S if failed.hit_quota else PAUSE_AFTER_FAILURE_S
        return max(PAUSE_AFTER_FAILURE_S, min(asked_s, self._plan.timeout_s))

    def _plan_turns(self, session: OpenSession, turns: Iterable[DueTurn]) -> None:
        for due_s, position in turns:
            self._plan_later(due_s, self._builder.later_turn(session, position))

    def _plan_later(self, due_s: float, request: Prepared) -> None:
        heapq.heappush(self._later, (due_s, next(self._order), request))
        self._later_alarm.set(self._client.zero_s + self._later[0][0])

    def _send_later(self) -> None:
        """A user who has asked goes on trying even after the cool-down, for as long as the trial waits for replies."""
        while self._later and self._later[0][0] <= self._now_s():
            due_s, _, request = heapq.heappop(self._later)
            if request.attempt > 1 and not self._stopped:
                self._send_again(due_s, request)
            elif not self._is_over(due_s):
                self._send(due_s, request)
        self._later_alarm.set(self._client.zero_s + self._later[0][0] if self._later else monotonic() + 3600)

    def _send_next(self, due_s: float) -> None:
        """Send a closed-loop user's next request. A large one is prepared beforehand, while the server works."""
        if not self._is_over(due_s):
            request = self._spare or next(self._requests)[1]
            self._spare = None
            is_large = len(request.payload) > LARGE_BYTES
            self._send(due_s, request)
            if is_large:
                gevent.spawn_later(CHECK_EVERY_S, self._prepare_spare)

    def _prepare_spare(self) -> None:
        if self._client.is_uploading:
            gevent.spawn_later(CHECK_EVERY_S, self._prepare_spare)
        elif not self._spare:
            self._spare = next(self._requests)[1]

    def _is_over(self, due_s: float) -> bool:
        timing = self._plan.timing
        if self._stopped or due_s >= timing.duration_s + timing.cooldown_s:
            return True
        return due_s >= 0 and self._measured_left <= 0

    def _window_is_open(self) -> bool:
        duration_s = self._plan.timing.duration_s
        behind = any(queue and queue[0][0] < duration_s for queue in (self._upcoming, self._later))
        if self._plan.requests and not self._plan.concurrency and not (behind or self._client.in_flight):
            return False
        return self._measured_left > 0 and (behind or self._now_s() < duration_s)

    def _now_s(self) -> float:
        return monotonic() - self._client.zero_s

    def _wait_while(self, condition: Callable[[], object]) -> None:
        gevent.sleep(CHECK_EVERY_S)
        while self._halted_s is None and condition():
            gevent.sleep(CHECK_EVERY_S)
