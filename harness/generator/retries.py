"""Which failed attempts are tried again, and when. The rules are those of OpenAI's Python client.

A failed attempt's record is held until the next attempt is really sent. Only then is it known not to be the last.
"""

import random
from collections.abc import Iterable
from time import time

from harness.generator.exchange import Exchange
from harness.generator.faults import retry_after_s
from harness.generator.reply import Reply
from harness.generator.requests import Prepared
from harness.store.records import GAVE_UP, RETRIED, RequestRecord
from harness.traffic.patience import backoff_s

RETRIED_STATUSES = (408, 409, 429)
"""So is every status from 500."""
WITHOUT_A_REPLY = (
    "timeout",
    "refused",
    "reset",
    "unreachable",
    "tls",
    "cut_stream",
    "grpc_unavailable",
    "grpc_resource_exhausted",
    "grpc_deadline_exceeded",
)


class Retries:
    def __init__(self, retries: int, seed: str) -> None:
        self._retries = retries
        self._rng = random.Random(seed)
        self._held: dict[str, RequestRecord] = {}
        """By the id of the attempt that is to follow."""

    @property
    def held(self) -> Iterable[RequestRecord]:
        """The failed attempts whose users are waiting to try again."""
        return self._held.values()

    def after(self, record: RequestRecord, exchange: Exchange) -> tuple[float, Prepared] | None:
        """Return the next attempt with its due time, if there is one, and then hold the record."""
        request, reply = exchange.request, exchange.reply
        if not record.error or request.attempt > self._retries or not is_worth_retrying(record.error, reply):
            return None
        pause_s = backoff_s(request.attempt, retry_after_s(reply.headers, time()), self._rng)
        if pause_s is None:
            return None
        attempt = request.next_attempt(record.due_s)
        self._held[attempt.request_id] = record
        return record.ended_s + pause_s, attempt

    def replaced_by(self, attempt: Prepared) -> RequestRecord:
        """The record of the attempt before. It now stands only for the load that it put on the server."""
        record = self._held.pop(attempt.request_id)
        record.phase = RETRIED
        record.due_s += record.retrying_s or 0
        record.retrying_s = None
        return record


def is_worth_retrying(cause: str, reply: Reply) -> bool:
    """A client's library hands a stream to its user once it has begun, and cannot try again after that."""
    if cause == GAVE_UP:
        return True
    if reply.status and cause == f"http_{reply.status}":
        told = reply.headers.get(b"x-should-retry")
        if told in (b"true", b"false"):
            return told == b"true"
        return reply.status in RETRIED_STATUSES or reply.status >= 500
    has_begun = reply.streamed and reply.status is not None
    return cause in WITHOUT_A_REPLY and not has_begun
