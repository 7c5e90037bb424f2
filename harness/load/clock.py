"""Waking on time under gevent, and noticing when the event loop did not."""

import ctypes
import os
import sys
import time

import gevent
from gevent.socket import wait_read

BEAT_S = 0.004
TIMER_SLACK_S = 0.001
"""gevent's timers round up to whole milliseconds."""


class Alarm:
    """For one greenlet. On Linux a timerfd wakes it in tens of microseconds, where `gevent.sleep` takes hundreds."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if sys.platform == "linux" else None
        self._timer = self._libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_CLOEXEC) if self._libc else -1

    def sleep_until(self, monotonic_s: float) -> None:
        """Always lets other greenlets run, even when that time has passed."""
        if monotonic_s <= time.monotonic():
            gevent.sleep(0)
        elif self._libc and self._timer >= 0:
            interval_then_value = (ctypes.c_long * 4)(0, 0, *divmod(int(monotonic_s * 1e9) + 1, 10**9))
            self._libc.timerfd_settime(self._timer, 1, interval_then_value, None)  # 1: an absolute time
            wait_read(self._timer)
        while (left_s := monotonic_s - time.monotonic()) > 0:
            gevent.sleep(left_s)


class Heartbeat:
    """Bounds how long data sat in a socket before it was read.

    The loop polls every socket between any two beats, so what is read now arrived after the beat before last.
    """

    def __init__(self) -> None:
        self._before_last_s = self._last_s = time.monotonic()
        self._timer = gevent.get_hub().loop.timer(BEAT_S, BEAT_S)
        self._timer.start(self._beat)

    def read_lag_s(self, read_s: float) -> float:
        """The most that a read may be late, beyond the heartbeat's own resolution."""
        return max(0.0, read_s - self._before_last_s - 2 * (BEAT_S + TIMER_SLACK_S))

    def _beat(self) -> None:
        self._before_last_s, self._last_s = self._last_s, time.monotonic()
