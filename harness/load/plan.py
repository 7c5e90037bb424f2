"""What `bench` and the load process tell each other, over its standard input and output. Imports no gevent."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from harness.traffic.schedule import Timing

Api = Literal["chat", "completions", "embeddings"]
API_PATHS: dict[Api, str] = {"chat": "/chat/completions", "completions": "/completions", "embeddings": "/embeddings"}


class Endpoint(Struct, frozen=True, kw_only=True):
    """Where and how to send. It may hold secrets, so it is never written to disk."""

    base_url: str
    """Up to and including `/v1`."""
    stream: bool = True
    ignore_eos: bool = False
    headers: dict[str, str] = {}
    extra_body: dict[str, Any] = {}

    def redact(self, text: str) -> str:
        """Remove header and extra-body values, which a server may echo, from text that will be stored or shown."""
        for value in _texts([self.headers, self.extra_body]):
            for secret in (value, value.rpartition(" ")[2]):
                if len(secret) >= 4:
                    text = text.replace(secret, "[hidden]")
        return text


class Route(Struct, frozen=True):
    """Where the requests of one length class go."""

    length_class: str
    model: str
    api: Api


class LoadPlan(Struct, frozen=True, kw_only=True):
    endpoint: Endpoint
    trial_id: str
    schedule_path: str
    records_path: str
    routes: list[Route]
    timing: Timing
    timeout_s: float
    concurrency: int | None
    wait_for: Literal["all", "measured", "none"]
    """Which requests may finish once sending stops. The others are recorded as cancelled."""


class LoadTotals(Struct, frozen=True):
    started_at: float
    """The start of the window, in Unix time."""
    requests: int
    cpu_fraction: float


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
