"""Reads from several replicas at once, so that a frozen one does not hold up the others."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, as_completed, wait
from functools import partial
from threading import Thread
from time import monotonic
from typing import Generic, TypeVar

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

PATIENCE_S = 1


class Readers(Generic[ResultT]):
    """A reader must not write: it may still be running when its trial is interrupted. A single one needs no thread."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._running: dict[int, Future[ResultT]] = {}
        self._took_s = [0.0] * count

    def read(
        self, read_one: Callable[[int], ResultT], take: Callable[[int, ResultT], None], waits_for_all: bool = False
    ) -> None:
        """Start each reader that is free. `take` gets each result in this thread, before that reader starts again.

        One that was slow the last time is not waited for, and a later call takes its result.
        """
        if self._count == 1:
            take(0, read_one(0))
            return
        self._collect(take)
        busy = list(self._running)
        free = [number for number in range(self._count) if number not in busy]
        prompt = [number for number in free if self._took_s[number] < PATIENCE_S]
        self._start(read_one, free)
        if waits_for_all:
            wait(self._running.values())
            self._collect(take)
            self._start(read_one, busy)  # What those have just read may be old.
            wait(self._running.values())
        else:
            wait([self._running[number] for number in prompt], PATIENCE_S)
        self._collect(take)

    def _start(self, read_one: Callable[[int], ResultT], numbers: list[int]) -> None:
        for number in numbers:
            self._running[number] = _in_background(partial(self._timed, read_one, number))

    def _timed(self, read_one: Callable[[int], ResultT], number: int) -> ResultT:
        began_s = monotonic()
        result = read_one(number)
        self._took_s[number] = monotonic() - began_s
        return result

    def _collect(self, take: Callable[[int, ResultT], None]) -> None:
        done = [number for number, each in self._running.items() if each.done()]
        for number in done:
            take(number, self._running.pop(number).result())


def is_true_of_any(test: Callable[[ItemT], bool], items: Sequence[ItemT]) -> bool:
    """Test them all at once, and return as soon as one passes."""
    if len(items) == 1:
        return test(items[0])
    tests = [_in_background(partial(test, each)) for each in items]
    return any(each.result() for each in as_completed(tests))


def _in_background(call: Callable[[], ResultT]) -> Future[ResultT]:
    """An executor's threads would keep the process from exiting while a replica is frozen."""
    future = Future[ResultT]()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
