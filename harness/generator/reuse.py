"""Tells a connection that the server had closed while it was idle from a request that the server dropped.

Both look like a close with no reply. The first is no failure, and the request is sent again. The second is one.
"""

import math

REST_S = 0.025
"""Some servers close right after a reply, whatever its headers say.

Waiting this long before reuse lets the close arrive.
"""
PROMPT_S = 0.02
"""A close that was already on its way comes within two round trips and this much more."""
LATE_CLOSE_S = 1
"""How late the close may come from a server that has never answered twice on one connection."""
IDLE_MARGIN = 0.9


class Reuse:
    """What has been learnt of how one server treats the connections that it has answered on."""

    def __init__(self) -> None:
        self._round_trip_s = math.inf
        self._longest_kept_s = -math.inf
        self._has_closed_idle = False

    def note_round_trip(self, round_trip_s: float) -> None:
        if round_trip_s < self._round_trip_s:
            self._round_trip_s = round_trip_s

    def note_answer(self, idle_s: float) -> None:
        """The server answered on a connection that had idled this long since its previous reply."""
        if idle_s > self._longest_kept_s:
            self._longest_kept_s = idle_s

    def note_idle_close(self) -> None:
        self._has_closed_idle = True

    def explains(self, idle_s: float, earliest_s: float, latest_s: float) -> bool:
        """Whether an idle close explains a close that came between these times after a request was sent."""
        round_trip_s = self._round_trip_s if math.isfinite(self._round_trip_s) else 0
        if latest_s < round_trip_s / 2:  # It left the server before the request got there.
            return True
        if self._has_closed_idle and self._longest_kept_s < 0:
            return earliest_s < LATE_CLOSE_S
        is_known_to_be_kept = REST_S <= idle_s < IDLE_MARGIN * self._longest_kept_s
        return not is_known_to_be_kept and earliest_s < 2 * round_trip_s + PROMPT_S
