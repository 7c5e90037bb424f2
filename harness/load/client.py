"""The timed request: send it once, stamp each socket read, and make its record whatever happens."""

import errno
import ssl
import time
from itertools import pairwise
from typing import NamedTuple

from gevent import GreenletExit, Timeout

from harness.load.clock import Heartbeat
from harness.load.connections import Connections
from harness.load.plan import LoadPlan, Route
from harness.load.reply import Reply
from harness.results.records import CANCELLED, GENERATOR_LIMIT, RequestRecord

MAX_MESSAGE_CHARACTERS = 300
OUR_LIMITS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)


class Prepared(NamedTuple):
    request_id: str
    prompt_tokens: int
    output_tokens: int
    route: Route
    payload: bytes


class Client:
    def __init__(self, plan: LoadPlan, connections: Connections, zero_s: float) -> None:
        """`zero_s` is the start of the window on the monotonic clock. Every other time counts from it."""
        self._plan = plan
        self._connections = connections
        self._zero_s = zero_s
        self._heartbeat = Heartbeat()

    def now_s(self) -> float:
        return time.monotonic() - self._zero_s

    def send(self, request: Prepared, due_s: float) -> RequestRecord:
        sent_s = self.now_s()
        reply = Reply(self._plan.endpoint.stream and request.route.api != "embeddings")
        read_lag_s = 0.0
        try:
            with Timeout(max(0.0, due_s + self._plan.timeout_s - sent_s)):
                read_lag_s = self._exchange(request.payload, reply)
        except Timeout:
            reply.abort("timeout", f"no complete reply within --timeout {self._plan.timeout_s:g}s")
        except GreenletExit:
            reply.abort(CANCELLED, "still in flight when the trial no longer needed it")
        except OSError as error:
            reply.abort(_cause(error, reply), str(error))
        return self._record(request, reply, due_s, sent_s, read_lag_s)

    def _exchange(self, payload: bytes, reply: Reply) -> float:
        """Returns the larger read lag of the first output and the last read."""
        connection = self._connections.take()
        first_lag_s = lag_s = 0.0
        try:
            connection.sendall(payload)
            while not reply.ended:
                data = connection.recv(65_536)
                read_s = time.monotonic()
                lag_s = self._heartbeat.read_lag_s(read_s)
                if not reply.output_times_s:
                    first_lag_s = lag_s
                reply.feed(data, read_s - self._zero_s)
        finally:
            self._connections.put_back(connection) if reply.reusable else connection.close()
        return max(first_lag_s, lag_s)

    def _record(self, request: Prepared, reply: Reply, due_s: float, sent_s: float, read_lag_s: float) -> RequestRecord:
        times_s, fault = reply.output_times_s, reply.fault
        return RequestRecord(
            id=request.request_id,
            phase=self._plan.timing.phase(due_s),
            length_class=request.route.length_class,
            model=request.route.model,
            due_s=due_s,
            sent_s=sent_s,
            first_output_s=times_s[0] if times_s and reply.streamed else None,
            last_output_s=times_s[-1] if times_s else reply.finished_s,
            ended_s=self.now_s(),
            read_lag_ms=read_lag_s * 1000,
            itl_ms=[round((later - earlier) * 1000, 3) for earlier, later in pairwise(times_s)],
            chunks=len(times_s),
            requested_prompt_tokens=request.prompt_tokens,
            requested_output_tokens=None if request.route.api == "embeddings" else request.output_tokens,
            prompt_tokens=reply.usage.prompt_tokens,
            output_tokens=reply.usage.completion_tokens,
            error=fault.cause if fault else None,
            error_message=self._plan.endpoint.redact(fault.message)[:MAX_MESSAGE_CHARACTERS] if fault else None,
        )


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
