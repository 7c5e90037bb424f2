"""What master and workers say to each other, as one kind of Locust message. No secret is among it.

worker                 master
Hello          ──▶
               ◀──     Ping, several times
Pong           ──▶
               ◀──     Rows, as many as it takes; then Assignment
Ready          ──▶     (or Refusal, in either direction)
               ◀──     Start
Records …      ──▶
               ◀──     WindowEnd, if the hold has answered its question early
Measured       ──▶
               ◀──     Stop, once every worker's measured requests have ended
Records …, LoadTotals ──▶
               ◀──     Bye

When the study has ended, a last master answers each Hello with Done.
"""

import hashlib
import os
from collections.abc import Callable
from importlib.metadata import version

import msgspec
import zmq
from locust.rpc.zmqrpc import BaseSocket
from msgspec import Struct
from zmq.utils import z85

from harness.generator.jobs import TOKEN_VARIABLE, Done, LoadPlan, LoadTotals, Refusal, Share, WindowEnd

TOPIC = "batchlens"


class Hello(Struct, tag=True):
    """A worker's first message. Its first fields never change, so that any two versions can detect a mismatch."""

    name: str
    versions: str
    exits_when_done: bool = False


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
FromMaster = Ping | Rows | Assignment | Start | Stop | Halt | WindowEnd | Bye | Refusal | Done

encode = msgspec.msgpack.encode
decode_from_worker = msgspec.msgpack.Decoder(FromWorker).decode
decode_from_master = msgspec.msgpack.Decoder(FromMaster).decode


class Refused(Exception):
    def __init__(self, message: str, is_bad_input: bool) -> None:
        self.refusal = Refusal(message, is_bad_input)


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("batchlens", "locust"))


def use_token() -> None:
    """If a token is set, encrypt Locust's own sockets with ZeroMQ's CURVE, which covers all its messages too.

    The master's key pair is derived from the token. A worker needs the public key to connect, and that key is never
    sent, so each side proves that it has the token.
    """
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token:
        return
    secret_key = z85.encode(hashlib.pbkdf2_hmac("sha256", token.encode(), TOPIC.encode(), 100_000))
    create: Callable[..., None] = BaseSocket.__init__

    def create_with_keys(self: BaseSocket, kind: int, *more: object) -> None:
        create(self, kind, *more)
        if kind == zmq.ROUTER:
            self.socket.curve_secretkey = secret_key
            self.socket.curve_server = True
        else:
            self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
            self.socket.curve_serverkey = zmq.curve_public(secret_key)

    BaseSocket.__init__ = create_with_keys  # type: ignore[method-assign]
