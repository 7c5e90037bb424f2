"""The requests in flight to one target: their connections, their deadlines, and sending one on a new connection."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from time import monotonic

from harness.generator.clock import Alarm, PollClock
from harness.generator.exchange import Exchange
from harness.generator.jobs import LoadPlan
from harness.generator.pool import Pool
from harness.generator.requests import Prepared
from harness.store.records import CANCELLED, GAVE_UP, RequestRecord

BODY_END_GRACE_S = 0.25
"""How long the end of a body may follow [DONE], before the server is taken to leave its bodies open."""


class Client:
    def __init__(
        self, plan: LoadPlan, alarm: Alarm, connections_ahead: int, on_record: Callable[[RequestRecord, Exchange], None]
    ) -> None:
        self.zero_s = 0.0
        """The start of the window on the monotonic clock. Due times count from it."""
        self.in_flight: OrderedDict[Exchange, None] = OrderedDict()
        """The requests in flight, in order of their deadlines."""
        self.plan = plan
        self._on_record = on_record
        self._poll_clock = PollClock(alarm, self._end_overdue)
        self._awaiting_output: deque[Exchange] = deque()
        """If users give up on a late first token, the requests whose limit for that has not yet passed."""
        self._awaiting_body_end: dict[Exchange, float] = {}
        self._leaves_bodies_open = False
        self._pools = [
            Pool(each, self._poll_clock, reuses_at_once=bool(plan.concurrency)) for each in plan.endpoint.at_each_origin
        ]
        for number, pool in enumerate(self._pools):
            pool.open_ahead(len(range(number, connections_ahead, len(self._pools))))

    @property
    def is_uploading(self) -> bool:
        return any(each.connection and each.connection.is_sending for each in self.in_flight)

    def send(self, request: Prepared, due_s: float) -> None:
        exchange = Exchange(request, due_s, self._poll_clock, self._end)
        self.in_flight[exchange] = None
        if self.plan.patience.ttft_s:
            self._awaiting_output.append(exchange)
        exchange.on_done = self._await_body_end
        exchange.resend = self._resend
        pool = self._pools[request.destination]
        if idle := pool.take_idle():
            idle_s = monotonic() - idle.since_s
            exchange.is_idle_close = partial(pool.reuse.explains, idle_s)
            exchange.rested_s = idle_s if idle.has_answered else None
            exchange.address = idle.address
            exchange.send(idle.connection)
        else:
            self._send_on_new_connection(exchange)

    def close(self) -> None:
        for exchange in list(self.in_flight):
            exchange.abort(CANCELLED, "still in flight when the trial no longer needed it")
        for pool in self._pools:
            pool.close()
        self._poll_clock.close()

    def _resend(self, exchange: Exchange) -> None:
        self._pools[exchange.request.destination].reuses_at_once = False
        exchange.rested_s = None
        self._send_on_new_connection(exchange)

    def _send_on_new_connection(self, exchange: Exchange) -> None:
        pool = self._pools[exchange.request.destination]
        address = pool.next_address()
        exchange.address = address.name
        try:
            connection = pool.open(address)
        except OSError as error:
            return exchange.broke(error)
        return exchange.send(connection)

    def _await_body_end(self, exchange: Exchange) -> None:
        """The end of the body usually follows at once, and the connection can be reused only after it."""
        if self._leaves_bodies_open:
            exchange.abort(CANCELLED, "")  # After [DONE], this is no failure.
        else:
            self._awaiting_body_end.setdefault(exchange, monotonic() + BODY_END_GRACE_S)

    def _end_overdue(self) -> None:
        """End the requests that are past a limit.

        This uses the time of the last poll, so that a pause in this process does not fail replies waiting to be read.
        """
        now_s = self._poll_clock.polled_s - self.zero_s
        patience = self.plan.patience
        while patience.ttft_s and self._awaiting_output and self._awaiting_output[0].due_s < now_s - patience.ttft_s:
            exchange = self._awaiting_output.popleft()
            if exchange in self.in_flight and not exchange.has_output():
                exchange.abort(GAVE_UP, f"no output within --give-up-after ttft={patience.ttft_s:g}s")
        if patience.latency_s:
            while oldest := self._due_before(now_s - patience.latency_s):
                oldest.abort(GAVE_UP, f"no complete reply within --give-up-after {patience.latency_s:g}s")
        while oldest := self._due_before(now_s - self.plan.timeout_s):
            oldest.time_out(self.plan.timeout_s)
        while self._awaiting_body_end:
            exchange = next(iter(self._awaiting_body_end))
            if self._awaiting_body_end[exchange] >= self._poll_clock.polled_s:
                break
            self._leaves_bodies_open = True
            self._await_body_end(exchange)

    def _due_before(self, at_s: float) -> Exchange | None:
        oldest = next(iter(self.in_flight), None)
        return oldest if oldest and oldest.due_s < at_s else None

    def _end(self, exchange: Exchange) -> None:
        del self.in_flight[exchange]
        self._awaiting_body_end.pop(exchange, None)
        pool = self._pools[exchange.request.destination]
        if exchange.rested_s is not None and exchange.reply.status:
            pool.reuse.note_answer(exchange.rested_s)
        if connection := exchange.connection:
            if exchange.reply.reusable:
                pool.put_back(connection, exchange.address)
            else:
                connection.close()
        self._on_record(exchange.record(self.plan, self.zero_s), exchange)
