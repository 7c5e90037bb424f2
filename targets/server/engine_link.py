"""The front's side of the engine process: start it, hand it requests, route its outputs back."""

import asyncio
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec

from targets.batch_log import Visit
from targets.engine.messages import Cancel, Failed, MessageReader, Ran, Ready, Refused, Submit, ToFront, encode
from targets.scheduling.work import Failure, ModelTraits, Output
from targets.server.log_buffer import LogBuffer
from targets.settings import InputError, Launch


class EngineDied(Exception):
    pass


@dataclass(slots=True)
class Ticket:
    """One request's line to the engine. `None` among its events means that the client has gone."""

    visit: Visit
    events: asyncio.Queue[tuple[Output, float] | Failure | None] = field(default_factory=asyncio.Queue)
    """Each output comes with the end time of its batch."""


class EngineLink(asyncio.Protocol):
    traits: ModelTraits

    def __init__(self, log: LogBuffer) -> None:
        self.died = asyncio.Event()
        self._log = log
        self._reader: MessageReader[ToFront] = MessageReader(msgspec.json.Decoder(ToFront))
        self._ready: asyncio.Future[ModelTraits] = asyncio.get_running_loop().create_future()
        self._keys = itertools.count()
        self._tickets: dict[int, Ticket] = {}
        self._process: subprocess.Popen[bytes] | None = None

    async def start(self, launch: Launch) -> None:
        """Returns once the model is loaded and warm."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "targets.engine", msgspec.json.encode(launch).decode()]
            self._process = subprocess.Popen(command, stdin=theirs.fileno())
        self._transport, _ = await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=ours)
        self.traits = await self._ready

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def submit(self, request_id: str, tokens: list[int], max_tokens: int, ignore_eos: bool) -> Iterator[Ticket]:
        """Leaving the block logs the visit, and frees whatever the request still holds in the engine."""
        key = next(self._keys)
        visit = Visit(id=request_id, arrived_s=time.monotonic(), last_output_s=None, outcome="cancelled")
        ticket = self._tickets[key] = Ticket(visit)
        self._transport.write(encode(Submit(key, request_id, visit.arrived_s, tokens, max_tokens, ignore_eos)))
        try:
            yield ticket
        finally:
            if self._tickets.pop(key, None):
                self._transport.write(encode(Cancel(key)))
            self._log.append(visit)

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            match message:
                case Ran(batch, outputs):
                    self._log.append(batch)
                    for output in outputs:
                        self._deliver(output.key, (output, batch.end_s), last=output.finish_reason is not None)
                case Failed(failures):
                    for failure in failures:
                        self._deliver(failure.key, failure, last=True)
                case Ready(traits):
                    self._ready.set_result(traits)
                case Refused(reason):
                    self._ready.set_exception(InputError(reason))

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._ready.done():
            self._ready.set_exception(EngineDied("the engine process ended before its model was ready"))
        for key in list(self._tickets):
            self._deliver(key, Failure(key, "step_failed", "the engine process ended"), last=True)
        self.died.set()

    def _deliver(self, key: int, event: tuple[Output, float] | Failure, last: bool) -> None:
        if ticket := self._tickets.pop(key, None) if last else self._tickets.get(key):
            ticket.events.put_nowait(event)
