"""Waits for a server that answers but is not ready, as while it loads its model."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from harness.errors import TargetError

CHECK_EVERY_S = 0.5
UNAVAILABLE = (502, 503, 504)
_LOADING = re.compile(r"(?i)\bloading|not (yet )?ready|warming up|starting up")

ResultT = TypeVar("ResultT")


class Waiting(NamedTuple):
    """How a wait is shown to the user."""

    tick: Callable[[], None] = lambda: None
    """Called now and then, so that the progress display stays current."""
    say: Callable[[str], None] = lambda _: None


class NotReady(TargetError):
    def __init__(self, label: str, answer: str) -> None:
        super().__init__(f"{label} is not ready, as it answers {answer}")


def is_not_ready(status: int, message: str) -> bool:
    return status in UNAVAILABLE or (status >= 400 and bool(_LOADING.search(message)))


def once_ready(label: str, attempt: Callable[[int], ResultT], limit_s: float, waiting: Waiting) -> ResultT:
    """Repeat the attempt, with its number from 0, for as long as it raises `NotReady`."""
    began_s = time.monotonic()
    number = 0
    while True:
        try:
            result = attempt(number)
            break
        except NotReady as refusal:
            if time.monotonic() - began_s >= limit_s:
                remedy = "run again once it is, or raise --timeout to wait longer"
                raise TargetError(f"{refusal}. It was not ready within {limit_s:g} s: {remedy}") from None
            if not number:
                waiting.say(f"{refusal}: waiting up to {limit_s:g} s (--timeout)")
        number += 1
        waiting.tick()
        time.sleep(CHECK_EVERY_S)
    if number:
        waiting.say(f"{label} was ready after {time.monotonic() - began_s:.0f} s")
    return result
