"""One timed request: its reads, how late each may have been, and its record."""

import errno
import ssl
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from time import monotonic
from typing import Any

from harness.generator.clock import RESOLUTION_S, Alarm, PollClock
from harness.generator.connection import Connection
from harness.generator.jobs import LoadPlan
from harness.generator.pool import Pool
from harness.generator.reply import Reply
from harness.generator.requests import Prepared
from harness.store.records import CANCELLED, GENERATOR_LIMIT, LATE_READ_MS, RequestRecord

PARSED_AT_ONCE = 32
STALE_WITHIN_S = 1
"""A connection that the server had already closed shows that within a round trip. A later close is a failure."""
BODY_END_GRACE_S = 0.25
"""How long the end of a body may follow [DONE], before the server is taken to leave its bodies open."""
OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Exchange:
    """One request in flight. Times are on the monotonic clock, except `due_s`, which counts from the window's start."""

    def __init__(
        self, request: Prepared, due_s: float, poll_clock: PollClock, on_end: Callable[["Exchange"], None]
    ) -> None:
        self.due_s = due_s
        self.connection: Connection | None = None
        self.reply = request.new_reply()
        self.on_stale: Callable[[Exchange], None] | None = None
        """If set, this is called in place of failing when a reused connection closes before any byte of the reply."""
        self.on_done: Callable[[Exchange], None] | None = None
        """Called when the stream has sent [DONE], but its body has not ended."""
        self._was_resent = False
        self.request = request
        self._poll_clock = poll_clock
        self._on_end = on_end
        self._sent_s = self._read_s = monotonic()
        self._held_s = self._first_lag_s = self._last_lag_s = 0.0
        self._late_gaps = self._reads_to_defer = 0
        self._unparsed: list[tuple[Any, float, bool, float]] = []

    def send(self, connection: Connection) -> None:
        self.connection, connection.listener = connection, self
        if not self._was_resent:
            self._sent_s = self._read_s = monotonic()
        connection.send(self.request.payload)

    def received(self, data: Any, read_s: float, stamped: bool) -> None:
        read = (data, read_s, stamped, self._poll_clock.polled_s)
        # A read that ends with a JSON event and its chunk cannot end the reply. Defer it: parsing several at once is
        # faster.
        if self._reads_to_defer and data.endswith(b"}\n\n\r\n"):
            self._reads_to_defer -= 1
            self._unparsed.append(read)
            return
        if not data and self.request.payload and self._resend_if_stale():
            return
        self.request.payload = b""  # Release it, so that it takes no memory while the reply streams.
        self._unparsed.append(read)
        self._parse()
        if self.reply.ended:
            self._on_end(self)
        elif self.reply.saw_done and self.on_done:
            self.on_done(self)
        elif self.reply.chunked:
            self._reads_to_defer = PARSED_AT_ONCE

    def held_up(self) -> None:
        self._held_s += max(0.0, monotonic() - max(self._read_s, self._poll_clock.polled_s) - RESOLUTION_S)

    def broke(self, error: OSError) -> None:
        if not (isinstance(error, ConnectionError) and self.request.payload and self._resend_if_stale()):
            self._parse()
            self.abort(_cause(error, self.reply), str(error))

    def time_out(self, timeout_s: float) -> None:
        self._parse()
        cause, message = self.reply.cause_of_timeout(self.request.output_tokens)
        self.abort(cause, f"{message} within --timeout {timeout_s:g}s")

    def abort(self, cause: str, message: str) -> None:
        self._parse()
        self.held_up()
        self._read_s = monotonic()
        self.reply.abort(cause, message)
        self._on_end(self)

    def record(self, plan: LoadPlan, zero_s: float) -> RequestRecord:
        request, reply = self.request, self.reply
        times_s, fault = reply.output_times_s, reply.fault
        by_choice_s = reply.times_by_choice_s()
        gaps_ms = _gaps_ms(by_choice_s) if len(times_s) > 1 else []
        last_output_s = times_s[-1] if times_s else reply.finished_s
        return RequestRecord(
            id=request.request_id,
            phase=plan.timing.phase(self.due_s),
            length_class=request.route.length_class,
            model=request.route.model,
            due_s=self.due_s,
            sent_s=max(self.due_s, self._sent_s - zero_s),
            first_output_s=times_s[0] - zero_s if times_s and reply.streamed else None,
            last_output_s=None if last_output_s is None else last_output_s - zero_s,
            ended_s=self._read_s - zero_s,
            first_read_lag_ms=(self._held_s + self._first_lag_s) * 1000,
            last_read_lag_ms=(self._held_s + self._last_lag_s) * 1000,
            itl_ms=gaps_ms,
            late_gaps=min(self._late_gaps, len(gaps_ms)),
            chunks=len(gaps_ms) + len(by_choice_s),
            requested_prompt_tokens=request.prompt_tokens,
            requested_output_tokens=request.output_tokens,
            prompt_tokens=reply.reported.prompt_tokens,
            output_tokens=reply.reported.output_tokens,
            cached_tokens=reply.reported.cached_tokens,
            server_queue_ms=reply.reported.queue_ms,
            server_compute_ms=reply.reported.compute_ms,
            choices=len(by_choice_s),
            hidden_tokens=reply.hidden_tokens,
            first_output_tokens=reply.first_output_tokens,
            was_resent=self._was_resent,
            turn=request.conversation.turn if request.conversation else None,
            error=fault.cause if fault else None,
            error_message=plan.endpoint.excerpt(fault.message) if fault else None,
        )

    def _resend_if_stale(self) -> bool:
        on_stale, self.on_stale = self.on_stale, None
        if not (on_stale and self.connection) or self._poll_clock.polled_s > self._sent_s + STALE_WITHIN_S:
            return False
        self.connection.close()
        self._was_resent = True
        on_stale(self)
        return True

    def _parse(self) -> None:
        reply, times_s = self.reply, self.reply.output_times_s
        for data, read_s, stamped, polled_s in self._unparsed:
            if reply.ended:
                break
            earlier, previous_s = len(times_s), self._read_s
            if read_s > previous_s:
                self._read_s = read_s
            reply.feed(data, self._read_s)
            outputs = len(times_s) - earlier
            if outputs == 1 and stamped and reply.ends_in_output:
                self._last_lag_s = 0.0
            elif outputs or (reply.ended and not earlier):
                # The timestamp belongs to later bytes, so the output arrived at some time since the last poll.
                self._last_lag_s = lag_s = max(0.0, read_s - max(previous_s, polled_s))
                if not earlier:
                    self._first_lag_s = lag_s
                if lag_s * 1000 > LATE_READ_MS:
                    self._late_gaps += outputs + 1
        self._unparsed.clear()


def _gaps_ms(by_choice_s: list[list[float]]) -> list[float]:
    """The gaps are rounded to microseconds, which keeps the records short."""
    return [int((later - earlier) * 1e6 + 0.5) / 1000 for each in by_choice_s for earlier, later in pairwise(each)]


def _cause(error: OSError, reply: Reply) -> str:
    if error.errno in OUR_LIMITS and not isinstance(error, ssl.SSLError):
        return GENERATOR_LIMIT
    if reply.status is not None:
        return "cut_stream"
    if isinstance(error, ssl.SSLError):
        return "tls"
    if isinstance(error, ConnectionRefusedError):
        return "refused"
    return "reset" if isinstance(error, ConnectionError) else "unreachable"


class Client:
    def __init__(
        self, plan: LoadPlan, alarm: Alarm, connections_ahead: int, on_record: Callable[[RequestRecord, Exchange], None]
    ) -> None:
        self.zero_s = 0.0
        """The start of the window on the monotonic clock. Due times count from it."""
        self.in_flight: OrderedDict[Exchange, None] = OrderedDict()
        """The requests in flight, in order of their deadlines."""
        self._plan = plan
        self._on_record = on_record
        self._poll_clock = PollClock(alarm, self._end_overdue)
        self._awaiting_body_end: dict[Exchange, float] = {}
        self._leaves_bodies_open = False
        self._pool = Pool(plan.endpoint, self._poll_clock, reuses_at_once=bool(plan.concurrency))
        self._pool.open_ahead(connections_ahead)

    @property
    def is_uploading(self) -> bool:
        return any(each.connection and each.connection.is_sending for each in self.in_flight)

    def send(self, request: Prepared, due_s: float) -> None:
        exchange = Exchange(request, due_s, self._poll_clock, self._end)
        self.in_flight[exchange] = None
        exchange.on_done = self._await_body_end
        if connection := self._pool.take_idle():
            exchange.on_stale = self._resend
            exchange.send(connection)
        else:
            self._send_on_new_connection(exchange)

    def close(self) -> None:
        for exchange in list(self.in_flight):
            exchange.abort(CANCELLED, "still in flight when the trial no longer needed it")
        self._pool.close()
        self._poll_clock.close()

    def _resend(self, exchange: Exchange) -> None:
        self._pool.reuses_at_once = False
        self._send_on_new_connection(exchange)

    def _send_on_new_connection(self, exchange: Exchange) -> None:
        try:
            connection = self._pool.open()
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
        """Time out overdue requests.

        This uses the time of the last poll, so that a pause in this process does not fail replies waiting to be read.
        """
        latest_due_s = self._poll_clock.polled_s - self.zero_s - self._plan.timeout_s
        while self.in_flight and (oldest := next(iter(self.in_flight))).due_s < latest_due_s:
            oldest.time_out(self._plan.timeout_s)
        while (waiting := self._awaiting_body_end) and waiting[
            exchange := next(iter(waiting))
        ] < self._poll_clock.polled_s:
            self._leaves_bodies_open = True
            self._await_body_end(exchange)

    def _end(self, exchange: Exchange) -> None:
        del self.in_flight[exchange]
        self._awaiting_body_end.pop(exchange, None)
        if connection := exchange.connection:
            self._pool.put_back(connection) if exchange.reply.reusable else connection.close()
        self._on_record(exchange.record(self._plan, self.zero_s), exchange)
