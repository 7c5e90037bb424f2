"""Waits until a server has finished with the requests that our clients left, so that they slow no later load."""

import time
from typing import NamedTuple

import pandas as pd

from harness.endpoints.metrics import Held
from harness.endpoints.readiness import Waiting
from harness.endpoints.session import Session
from harness.servers.catalog import server_named
from harness.store.records import CANCELLED, HANG_UPS

LIMIT_S = 120
POLL_S, TICK_S, SAY_AFTER_S = 0.1, 0.5, 3
ARRIVAL_S = 2
"""A request that was sent just before the load ended may take this long to show in the gauges."""
STILL_S = 5
"""Gauges that only a step refreshes keep their last values. With no step for this long, the server is idle."""
MAX_PROBES = 3
SLOW_FACTOR, SLOW_MARGIN_S = 2, 0.25
"""A small request met a busy server if it took this much longer than the session's first."""


class Leftovers(NamedTuple):
    """The requests of a load that the server may still be working on."""

    output_tokens: float = 0
    """The most that any of them asked for."""
    longest_reply_s: float = 0
    """That of the load's other requests."""


def leftovers_in(records: pd.DataFrame) -> Leftovers | None:
    left = records[records.error.isin([*HANG_UPS, CANCELLED])]
    if left.empty:
        return None
    succeeded = records[records.error.isna()]
    replies_s = (succeeded.ended_s - succeeded.sent_s).to_numpy(float)
    return Leftovers(left.requested_output_tokens.astype(float).fillna(0).max(), replies_s.max(initial=0))


class IdleWait:
    """One session's waits. They go by the server's gauges if it has them and no other client, and else by timing."""

    def __init__(self, label: str, session: Session, waiting: Waiting) -> None:
        self._label, self._session, self._waiting = label, session, waiting
        self._leftovers: Leftovers | None = None
        self._left_at_s = self._began_s = 0.0
        self._has_said = False
        held = session.held_requests()
        self.has_gauges = held is not None
        self.has_other_clients = bool(held and held.requests)

    def expect(self, leftovers: Leftovers) -> None:
        self._leftovers = leftovers
        self._left_at_s = time.monotonic()

    def wait(self) -> bool:
        """Return False if the server may still be busy. It is then checked again by the next call."""
        if self._leftovers is None:
            return True
        self._began_s = time.monotonic()
        self._has_said = False
        is_idle = self._by_gauges()
        if is_idle is None:
            is_idle = self._by_timing(self._leftovers)
        waited_s = time.monotonic() - self._began_s
        if is_idle:
            self._leftovers = None
        if not is_idle:
            self._waiting.say(f"{self._label} was not seen to be idle within {waited_s:.0f} s")
        elif self._has_said:
            self._waiting.say(f"{self._label} needed {waited_s:.0f} s")
        return is_idle

    def _by_gauges(self) -> bool | None:
        """Return None if the gauges cannot tell."""
        metrics = self._session.occupancy_metrics
        gap_s = max(POLL_S, server_named(metrics.table.name if metrics else None).scrape_gap_s)
        last: Held | None = None
        most = 0.0
        read_s = refreshed_s = time.monotonic()
        while held := self._session.held_requests():
            if not held.requests:
                self.has_other_clients = False
                return True
            if read_s < self._began_s + ARRIVAL_S:
                most = max(most, held.requests)
            if self.has_other_clients or held.requests > most:
                self.has_other_clients = True
                return None
            read_s = time.monotonic()
            if held.refresh is None or held != last:
                refreshed_s = read_s
            if read_s > refreshed_s + STILL_S:
                return True
            if read_s > self._began_s + LIMIT_S:
                self.has_other_clients = held.requests == most
                return False
            last = held
            self._pause_until(read_s + gap_s)
        return None

    def _by_timing(self, leftovers: Leftovers) -> bool:
        """Give the running requests the time to end. A small request then shows whether others were queued."""
        session, from_s = self._session, self._left_at_s
        reply_s = max(leftovers.longest_reply_s, leftovers.output_tokens * session.idle_token_s)
        limit_at_s = self._began_s + LIMIT_S
        for _ in range(MAX_PROBES):
            self._pause_until(min(from_s + reply_s, limit_at_s))
            if session.first_request_s is None:
                return True
            took_s = session.time_small_request()
            if took_s is not None and took_s <= SLOW_FACTOR * session.first_request_s + SLOW_MARGIN_S:
                return True
            from_s = time.monotonic()
            if took_s is None or from_s > limit_at_s:
                break
        return False

    def _pause_until(self, until_s: float) -> None:
        while (now_s := time.monotonic()) < until_s:
            if not self._has_said and now_s > self._began_s + SAY_AFTER_S:
                self._has_said = True
                cause = f"{self._label} may still be working on requests whose clients have left"
                self._waiting.say(f"{cause}: waiting up to {LIMIT_S:g} s for it to be idle")
            time.sleep(min(TICK_S, until_s - now_s))
            self._waiting.tick()
