"""Timing on gevent's event loop: waking when a request is due, and bounding how late a read may be."""

import ctypes
import math
import os
import sys
from collections.abc import Callable
from time import monotonic, time

import gevent

LINUX = sys.platform == "linux"
CLOCK_MONOTONIC = TFD_TIMER_ABSTIME = 1
READABLE, WRITABLE = 1, 2
"""The events that a gevent watcher can wait for."""
BEAT_S = 0.001
RESOLUTION_S = 0.0025
"""The maximum age of `PollClock.polled_s` on an idle event loop."""
SPIN_S, SPIN_AFTER_S = 0.0001, 0.0006
"""An idle core takes tens of microseconds to wake, so a long wait ends slightly early and then spins."""


class Alarm:
    """Calls back at a time on the monotonic clock, never before. The callback must set it again, or close it.

    gevent's timers round up to whole milliseconds, so on Linux it is a timerfd.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.at_s = math.inf
        self._loop = gevent.get_hub().loop
        self._libc = ctypes.CDLL(None)
        self._timer = self._libc.timerfd_create(CLOCK_MONOTONIC, os.O_CLOEXEC) if LINUX else -1
        self._interval_then_value = (ctypes.c_long * 4)()
        if self._timer >= 0:
            self._watcher = self._loop.io(self._timer, READABLE, priority=self._loop.MAXPRI)
        else:
            self._watcher = self._loop.timer(0)

    def set(self, at_s: float) -> None:
        """Schedule the callback. The event loop polls its sockets first, even if that time has already passed."""
        self.at_s = at_s
        wait_s = at_s - monotonic()
        if self._timer >= 0:
            wake_s = at_s - SPIN_S if wait_s > SPIN_AFTER_S else at_s
            wake_ns = int(wake_s * 1e9) + 1
            self._interval_then_value[2], self._interval_then_value[3] = divmod(wake_ns, 10**9)
            self._libc.timerfd_settime(self._timer, TFD_TIMER_ABSTIME, self._interval_then_value, None)
        else:
            self._watcher.close()
            self._watcher = self._loop.timer(max(0, wait_s))
        if not self._watcher.active:
            self._watcher.start(self.ring)

    def close(self) -> None:
        self.at_s = math.inf
        self._watcher.close()
        if self._timer >= 0:
            os.close(self._timer)
            self._timer = -1

    def ring(self) -> None:
        if self.at_s - monotonic() > SPIN_S:
            return self.set(self.at_s)
        while monotonic() < self.at_s:
            pass
        return self._callback()


class PollClock:
    """Makes the event loop iterate at least once a millisecond, and records when it polls."""

    def __init__(self, alarm: Alarm, on_beat: Callable[[], None]) -> None:
        self.alarm = alarm
        """Connections fire this between reads.

        Reads keep their kernel timestamps, but a send would otherwise wait for all the reads of one loop iteration.
        """
        self.polled_s = self._polling_s = monotonic()
        """Every socket has been polled since this time, so any data that is ready now arrived after it."""
        self.unix_minus_monotonic_s = time() - monotonic()
        self._on_beat = on_beat
        loop = gevent.get_hub().loop
        self._before_poll = loop.prepare()
        self._timer = loop.timer(BEAT_S, BEAT_S)
        self._before_poll.start(self._turn)
        self._timer.start(self._beat)

    def close(self) -> None:
        self._before_poll.close()
        self._timer.close()

    def _turn(self) -> None:
        self.polled_s = self._polling_s
        self._polling_s = monotonic()

    def _beat(self) -> None:
        before_s, unix_s, after_s = monotonic(), time(), monotonic()
        if after_s - before_s < 1e-5:  # A longer gap means that the process was paused between the readings.
            self.unix_minus_monotonic_s = unix_s - (before_s + after_s) / 2
        self._on_beat()
