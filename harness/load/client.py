"""Sends each request once, ends it at its deadline, and hands over exactly one record of it."""

from collections import OrderedDict
from collections.abc import Callable

from harness.load.clock import Alarm, Pulse
from harness.load.exchange import Exchange
from harness.load.plan import LoadPlan
from harness.load.pool import Pool
from harness.load.requests import Prepared
from harness.results.records import CANCELLED, RequestRecord


class Client:
    def __init__(
        self, plan: LoadPlan, alarm: Alarm, connections_ahead: int, on_record: Callable[[RequestRecord], None]
    ) -> None:
        self.zero_s = 0.0
        """The start of the window on the monotonic clock. Due times count from it."""
        self.in_flight: OrderedDict[Exchange, None] = OrderedDict()
        """In the order of their deadlines."""
        self._plan = plan
        self._on_record = on_record
        self._pulse = Pulse(alarm, self._end_overdue)
        self._pool = Pool(plan.endpoint, self._pulse)
        self._pool.open_ahead(connections_ahead)

    def send(self, request: Prepared, due_s: float) -> None:
        exchange = Exchange(request, due_s, self._pulse, self._end)
        self.in_flight[exchange] = None
        try:
            connection = self._pool.take()
        except OSError as error:
            return exchange.broke(error)
        return exchange.send(connection)

    def close(self) -> None:
        for exchange in list(self.in_flight):
            exchange.abort(CANCELLED, "still in flight when the trial no longer needed it")
        self._pool.close()
        self._pulse.close()

    def _end_overdue(self) -> None:
        """By the last poll and not the clock, so that a pause here does not fail replies that wait to be read."""
        latest_due_s = self._pulse.polled_s - self.zero_s - self._plan.timeout_s
        while self.in_flight and (oldest := next(iter(self.in_flight))).due_s < latest_due_s:
            oldest.time_out(self._plan.timeout_s)

    def _end(self, exchange: Exchange) -> None:
        del self.in_flight[exchange]
        if connection := exchange.connection:
            self._pool.put_back(connection) if exchange.reply.reusable else connection.close()
        self._on_record(exchange.record(self._plan, self.zero_s))
