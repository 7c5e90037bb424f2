"""The front end's client for an engine process. It starts the process, submits requests and routes the outputs."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from targets.batch_log import Record, Visit
from targets.engine.messages import (
    BatchDone,
    Cancel,
    JobsFailed,
    LoadFailed,
    MessageReader,
    Ready,
    Submit,
    ToEngine,
    ToFrontEnd,
    encode,
)
from targets.scheduling.work import Failure, ModelTraits, Output
from targets.settings import InputError, Launch

MALLOC_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""These settings make glibc keep freed memory. Otherwise it returns large tensors to the operating system after each
step, and the resulting page faults penalise the modes with the largest batches."""

HEARTBEAT_TIMEOUT_S = 15

Event = tuple[Output, float] | Failure
"""An event is either an output with the end time of its batch, or a failure."""


class EngineDied(Exception):
    pass


class RequestHandle:
    """A request's log record, and its queue of events from the engine. It has one reader."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self._events: deque[Event | None] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def put(self, event: Event | None) -> None:
        self._events.append(event)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def disconnect(self, _: object) -> None:
        self.put(None)

    async def next_event(self) -> Event | None:
        """`None` means that the client disconnected."""
        if not self._events:
            self._waiter = asyncio.Future()
            await self._waiter
        return self._events.popleft()


class EngineClient(asyncio.Protocol):
    def __init__(self, worker: int, record: Callable[[Record], None], died: asyncio.Event) -> None:
        self.ready: asyncio.Future[dict[str, ModelTraits] | Exception] = asyncio.get_running_loop().create_future()
        """This resolves to the models' traits once they are loaded and warmed up, or to the error if loading failed."""
        self.in_flight: Counter[str] = Counter()
        self._worker = worker
        self._record = record
        self._died = died
        self._reader: MessageReader[ToFrontEnd] = MessageReader(msgspec.json.Decoder(ToFrontEnd))
        self._silent_seconds = 0
        self._keys = itertools.count()
        self._handles: dict[int, RequestHandle] = {}
        self._outbox: list[tuple[Visit, ToEngine]] = []
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self, launch: Launch) -> None:
        front_end_socket, engine_socket = socket.socketpair()
        with engine_socket:
            command = [*launch.command("targets.engine"), str(self._worker)]
            self._process = subprocess.Popen(
                command, stdin=engine_socket.fileno(), stdout=sys.stderr, env=MALLOC_ENVIRONMENT | os.environ
            )
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(
            lambda: self, sock=front_end_socket
        )

    async def watch_heartbeat(self) -> None:
        """Kill the engine if it stops sending messages, so that its requests fail instead of hanging.

        The timeout counts one-second sleeps instead of reading a clock, so that a pause of the whole server is not
        mistaken for a frozen engine.
        """
        while self._silent_seconds < HEARTBEAT_TIMEOUT_S:
            await asyncio.sleep(1)
            self._silent_seconds += 1
        print(f"error: the engine was frozen for {HEARTBEAT_TIMEOUT_S} s", file=sys.stderr, flush=True)
        self.stop()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def submit(
        self, model: str, request_id: str, prompts: list[list[int]], max_tokens: int, ignore_eos: bool, priority: int
    ) -> Iterator[RequestHandle]:
        """Submit one job per prompt. The jobs' keys increase in the order of the prompts.

        On exit, the context manager cancels any unfinished jobs and logs the request's `Visit`.
        """
        now_s = time.monotonic()
        visit = Visit(
            id=request_id, arrived_s=now_s, last_output_s=None, worker=self._worker, model=model, outcome="cancelled"
        )
        handle = RequestHandle(visit)
        jobs = [
            Submit(model, next(self._keys), request_id, now_s, tokens, max_tokens, ignore_eos, priority)
            for tokens in prompts
        ]
        self._handles.update((job.key, handle) for job in jobs)
        self._enqueue(visit, jobs)
        self.in_flight[model] += 1
        try:
            yield handle
        finally:
            self.in_flight[model] -= 1
            if unfinished := [Cancel(model, job.key) for job in jobs if self._handles.pop(job.key, None)]:
                self._enqueue(visit, unfinished)
            self._record(visit)

    def data_received(self, data: bytes) -> None:
        self._silent_seconds = 0
        for message in self._reader.feed(data):
            match message:
                case BatchDone(batch, outputs):
                    self._record(batch)
                    for output in outputs:
                        self._deliver(output.key, (output, batch.end_s), last=output.finish_reason is not None)
                case JobsFailed(failures):
                    for failure in failures:
                        self._deliver(failure.key, failure, last=True)
                case Ready(traits):
                    self.ready.set_result(traits)
                case LoadFailed(reason):
                    self.ready.set_result(InputError(reason))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ready.done():
            self.ready.set_result(EngineDied("the engine process ended before its model was ready"))
        for key in list(self._handles):
            self._deliver(key, Failure(key, "step_failed", "the engine process ended"), last=True)
        self._died.set()

    def _enqueue(self, visit: Visit, messages: Sequence[ToEngine]) -> None:
        """Buffer the messages, so that there is one socket write per iteration of the event loop.

        Under load, waking the engine costs more than handling a request does.
        """
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox += [(visit, message) for message in messages]

    def _flush(self) -> None:
        now_s = time.monotonic()
        for visit, message in self._outbox:
            if isinstance(message, Submit):  # The arrival time is when the request is sent to the scheduler.
                visit.arrived_s = message.arrived_s = now_s
        self._transport.write(b"".join([encode(message) for _, message in self._outbox]))
        self._outbox = []

    def _deliver(self, key: int, event: Event, last: bool) -> None:
        handle = self._handles.pop(key, None) if last else self._handles.get(key)
        if handle:
            handle.put(event)
