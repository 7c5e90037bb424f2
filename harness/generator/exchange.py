"""One timed request: its reads, how late each may have been, and its record."""

import errno
import ssl
from collections.abc import Callable
from itertools import pairwise
from time import monotonic
from typing import Any

from harness.apis import endings
from harness.apis.base import UNREADABLE
from harness.generator.checks import content_of
from harness.generator.clock import RESOLUTION_S, PollClock
from harness.generator.connection import Connection
from harness.generator.faults import Fault
from harness.generator.fingerprint import fingerprint_of
from harness.generator.jobs import LoadPlan
from harness.generator.reply import Reply
from harness.generator.requests import Prepared
from harness.generator.token_timing import Claims, TokenTiming, time_tokens
from harness.store.records import GENERATOR_LIMIT, LATE_READ_MS, RequestRecord

PARSED_AT_ONCE = 32
AT_DEADLINE_FRACTION = 0.95
ENDS_AT_DEADLINE = ("grpc_cancelled", "grpc_deadline_exceeded")
"""A gRPC server knows our deadline, and may end the call just before we would."""
OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Exchange:
    """One request in flight. Times are on the monotonic clock, except `due_s`, which counts from the window's start."""

    def __init__(
        self, request: Prepared, due_s: float, poll_clock: PollClock, on_end: Callable[["Exchange"], None]
    ) -> None:
        self.due_s = due_s
        self.connection: Connection | None = None
        self.address: str | None = None
        """Where it was sent, if the target has several addresses."""
        self.reply = request.new_reply()
        self.resend: Callable[[Exchange], None] | None = None
        """Sends it once more, on a new connection."""
        self.is_idle_close: Callable[[float, float], bool] | None = None
        """On a connection that had idled: whether that explains a close between these times after the send."""
        self.rested_s: float | None = None
        """How long its connection had idled since an earlier reply."""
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
        self.connection = connection
        connection.listener = self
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

    def was_ignored(self) -> None:
        if not self._send_again():
            self.abort("reset", "the server closed the connection without beginning the request")

    @property
    def first_due_s(self) -> float:
        """When its user asked, which is when the first attempt was due."""
        return self.due_s if self.request.first_due_s is None else self.request.first_due_s

    def has_output(self) -> bool:
        self._parse()
        return bool(self.reply.output_times_s)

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
        request, reply, first_due_s = self.request, self.reply, self.first_due_s
        route, endpoint = request.sender.route, request.sender.endpoint
        timing = self._token_timing() if reply.streamed else None
        fault = self._fault(plan, reply.fault) if reply.fault else None
        last_output_s: float | None
        if timing:
            counted_tokens = timing.counted_tokens
            last_output_s = timing.last_token_s
            gaps_ms = _gaps_ms(timing.times_by_choice_s)
            choices = len(timing.times_by_choice_s)
        elif reply.output_times_s:  # A count of 0 beside an output is a placeholder.
            counted_tokens = reply.reported.output_tokens or None
            last_output_s = reply.output_times_s[-1]
            gaps_ms = []
            choices = 1
        else:
            counted_tokens = reply.reported.output_tokens
            last_output_s = reply.finished_s
            gaps_ms = []
            choices = 0
        tpot = timing.tpot if timing else None
        fingerprint = None if fault else fingerprint_of(reply.generated)
        return RequestRecord(
            id=request.request_id,
            phase=plan.timing.phase(first_due_s),
            length_class=route.length_class,
            model=route.model,
            due_s=first_due_s,
            sent_s=max(self.due_s, self._sent_s - zero_s),
            first_output_s=reply.output_times_s[0] - zero_s if timing else None,
            last_output_s=None if last_output_s is None else last_output_s - zero_s,
            ended_s=self._read_s - zero_s,
            first_read_lag_ms=(self._held_s + self._first_lag_s) * 1000,
            last_read_lag_ms=(self._held_s + self._last_lag_s) * 1000,
            itl_ms=gaps_ms,
            late_gaps=min(self._late_gaps, len(gaps_ms)),
            chunks=len(gaps_ms) + choices,
            requested_prompt_tokens=request.prompt_tokens,
            requested_output_tokens=request.output_tokens,
            prompt_tokens=reply.reported.prompt_tokens or None,
            output_tokens=counted_tokens,
            least_tokens=timing.tokens.least if timing else None,
            most_tokens=timing.tokens.most if timing else None,
            tpot_low_ms=tpot.low_ms if tpot else None,
            tpot_high_ms=tpot.high_ms if tpot else None,
            is_length_forced=endpoint.forces_length,
            hit_quota=reply.hit_quota,
            cached_tokens=reply.reported.cached_tokens,
            server_queue_ms=reply.reported.queue_ms,
            server_compute_ms=reply.reported.compute_ms,
            choices=choices,
            hidden_tokens=reply.hidden_tokens,
            first_output_tokens=reply.choices[0].running_tokens.get(0) if timing else None,
            was_resent=self._was_resent,
            turn=request.turn,
            continues=request.continued_turn,
            had_reasoning=_had_reasoning(reply) if request.session else None,
            outline=request.outline,
            tenant=route.tenant,
            attempt=request.attempt if request.message else None,
            retrying_s=self.due_s - first_due_s or None,
            replica=endpoint.replica_in(reply.headers),
            address=self.address,
            checksum=fingerprint.checksum if fingerprint else None,
            loop=fingerprint.loop if fingerprint else None,
            check_number=request.check.number if request.check else None,
            check_words=request.check.words if request.check else None,
            reply=self._content() if request.is_kept and not fault else None,
            error=fault.cause if fault else None,
            error_message=endpoint.excerpt(fault.message) if fault else None,
        )

    def _content(self) -> str | None:
        """A server may echo a secret in a text."""
        api, endpoint = self.request.sender.api, self.request.sender.endpoint
        try:
            content = content_of(self.reply, api, self.request.check)
        except UNREADABLE:
            return None
        return endpoint.redact(content) if content and api.check_method != "numbers" else content

    def _token_timing(self) -> TokenTiming | None:
        """None if the stream had no output."""
        reply = self.reply
        asked_tokens = self.request.output_tokens
        endpoint = self.request.sender.endpoint
        choices = reply.choices
        if not choices:
            return None
        claims = Claims(
            asked_tokens=asked_tokens and asked_tokens * len(choices),
            counted_tokens=reply.reported.output_tokens,
            reasoning_tokens=reply.reported.reasoning_tokens or 0,
            reached_limit=endings.is_at_limit(reply.finish_reason or ""),
            is_length_forced=endpoint.forces_length,
            shows_first_token=endpoint.shows_first_token,
        )
        return time_tokens(choices, claims, self._sent_s, reply.finished_s)

    def _fault(self, plan: LoadPlan, fault: Fault) -> Fault | None:
        """The reply's fault, unless what was asked for shows it to be another, or none."""
        reply, asked_tokens = self.reply, self.request.output_tokens
        if fault.cause in ENDS_AT_DEADLINE and self._read_s - self._sent_s >= AT_DEADLINE_FRACTION * plan.timeout_s:
            return Fault("timeout", f"no complete reply within --timeout {plan.timeout_s:g}s")
        is_unexplained = (
            fault.cause == endings.cause_of(endings.UNEXPLAINED) and reply.finish_reason == endings.UNEXPLAINED
        )
        return None if is_unexplained and asked_tokens and reply.reported.output_tokens == asked_tokens else fault

    def _resend_if_stale(self) -> bool:
        earliest_s = self._poll_clock.polled_s - self._sent_s
        latest_s = monotonic() - self._sent_s
        return bool(self.is_idle_close and self.is_idle_close(earliest_s, latest_s) and self._send_again())

    def _send_again(self) -> bool:
        if self._was_resent or not (self.resend and self.connection and self.request.payload):
            return False
        self.connection.close()
        self._was_resent = True
        self.resend(self)
        return True

    def _parse(self) -> None:
        reply, times_s = self.reply, self.reply.output_times_s
        for data, read_s, stamped, polled_s in self._unparsed:
            if reply.ended:
                break
            earlier = len(times_s)
            previous_s = self._read_s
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


def _had_reasoning(reply: Reply) -> bool:
    return bool(reply.reported.reasoning_tokens) or any(each.reasoning for each in reply.choices)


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
