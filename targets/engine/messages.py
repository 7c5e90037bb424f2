"""What the front and the engine say to each other: one JSON value a line, over a socket pair."""

from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from targets.batch_log import Batch
from targets.scheduling.work import Failure, ModelTraits, Output

MessageT = TypeVar("MessageT")


class Submit(Struct, tag=True, array_like=True):
    model: str
    key: int
    request_id: str
    arrived_s: float
    """On `time.monotonic`, which the two processes share."""
    tokens: list[int]
    max_tokens: int
    ignore_eos: bool


class Cancel(Struct, tag=True, array_like=True):
    model: str
    key: int


class Ready(Struct, tag=True):
    traits: dict[str, ModelTraits]


class LoadFailed(Struct, tag=True):
    """The settings cannot work on this machine."""

    message: str


class BatchDone(Struct, tag=True):
    batch: Batch
    outputs: list[Output]


class JobsFailed(Struct, tag=True):
    failures: list[Failure]


class Heartbeat(Struct, tag=True):
    pass


ToEngine = Submit | Cancel
ToFrontEnd = Ready | LoadFailed | BatchDone | JobsFailed | Heartbeat


def encode(message: ToEngine | ToFrontEnd) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class MessageReader(Generic[MessageT]):
    def __init__(self, decoder: msgspec.json.Decoder[MessageT]) -> None:
        self._decoder = decoder
        self._partial = b""

    def feed(self, data: bytes) -> list[MessageT]:
        whole, _, self._partial = (self._partial + data).rpartition(b"\n")
        return self._decoder.decode_lines(whole)
