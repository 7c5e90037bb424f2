"""What master and workers say to each other, as one kind of Locust message. No secret is among it.

worker                 master
Hello          ──▶
               ◀──     Ping, several times
Pong           ──▶
               ◀──     Rows, as many as it takes; then Assignment
Ready          ──▶     (or Refusal, in either direction)
               ◀──     Start
Records …      ──▶
Measured       ──▶
               ◀──     Stop, once every worker's measured requests have ended
Records …, LoadTotals ──▶
               ◀──     Bye
"""

from importlib.metadata import version

import msgspec
from msgspec import Struct

from harness.generator.jobs import LoadPlan, LoadTotals, Refusal, Share

TOPIC = "batchlens"


class Hello(Struct, tag=True):
    """A worker's first message. Its fields never change, so that any two versions can detect a mismatch."""

    name: str
    versions: str


class Ping(Struct, tag=True):
    pass


class Pong(Struct, tag=True):
    monotonic_s: float


class Rows(Struct, tag=True):
    data: bytes


class Assignment(Struct, tag=True):
    plan: LoadPlan
    share: Share


class Ready(Struct, tag=True):
    pass


class Start(Struct, tag=True):
    zero_s: float
    """The start of the measured window, on the worker's own monotonic clock."""


class Records(Struct, tag=True):
    lines: bytes


class Measured(Struct, tag=True):
    pass


class Stop(Struct, tag=True):
    pass


class Halt(Struct, tag=True):
    """Ends the trial early. The master may send it at any time."""


class Bye(Struct, tag=True):
    pass


FromWorker = Hello | Pong | Ready | Records | Measured | LoadTotals | Refusal
FromMaster = Ping | Rows | Assignment | Start | Stop | Halt | Bye | Refusal

encode = msgspec.msgpack.encode
decode_from_worker = msgspec.msgpack.Decoder(FromWorker).decode
decode_from_master = msgspec.msgpack.Decoder(FromMaster).decode


class Refused(Exception):
    def __init__(self, message: str, is_bad_input: bool) -> None:
        self.refusal = Refusal(message, is_bad_input)


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("batchlens", "locust"))
