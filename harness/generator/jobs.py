"""What `bench` and the load process tell each other, over its standard input and output. Imports no gevent."""

import sys
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from harness.apis.endpoint import Endpoint, SecretNames
from harness.apis.route import Route
from harness.store.records import WorkerInfo
from harness.traffic.patience import Patience
from harness.traffic.rows import Media, Vocabulary
from harness.traffic.spread import TimeSpread
from harness.traffic.timing import Timing

COMMAND = (sys.executable, "-P", "-m", "harness.generator")
TRIAL_COMMAND = (*COMMAND, "trial")
"""The last argument only lets a run distinguish another run's generator from a worker."""

TOKEN_VARIABLE = "BATCHLENS_WORKER_TOKEN"
NO_MASTER = "no master answers"

HALT = b"halt"
"""A line that may follow the job: stop sending, and cancel what is in flight."""


class LoadPlan(Struct, frozen=True, kw_only=True):
    """How to play a schedule. The plan is sent to workers, so its endpoint holds no secrets."""

    endpoint: Endpoint
    secret_names: SecretNames = SecretNames()
    trial_id: str
    record_suffix: str = ""
    """Every slice of a trial sends the same ids. This is added to them in its records, and so in its trace ids."""
    sends_traceparent: bool = False
    routes: list[Route]
    vocabulary: Vocabulary = Vocabulary()
    timing: Timing
    timeout_s: float
    concurrency: int | None = None
    requests: int | None = None
    """A closed loop's window ends early once this many measured requests have been sent.

    An open loop of conversations has this many turns in its schedule, and its window ends with the last.
    """
    inputs_per_request: int = 1
    think_s: list[float | TimeSpread | None] = []
    """For each route whose rows start conversations, the pause between their turns. It is empty if none does."""
    patience: Patience = Patience()
    seed: str = ""
    """Fixes the think times, so that every target of a round gets the same."""
    session_header: str | None = None
    keeps_answer_lengths: bool = False
    """Whether a later turn asks for as many tokens as its recorded answer has."""
    media: Media | None = None
    kept_replies: int = 0
    """The size of a sample of the replies. The records hold the candidates for it, which are a few times as many."""
    wait_for: Literal["all", "measured", "none"] = "all"
    """Which requests may finish once sending stops. The others are recorded as cancelled."""

    def with_secrets(self, environment: Mapping[str, str]) -> "LoadPlan":
        return replace(self, endpoint=self.endpoint.with_secrets(self.secret_names, environment))


class Share(Struct, frozen=True):
    """A worker's part of the load: every `workers`th request or closed-loop user, starting from its own number."""

    worker: int = 0
    workers: int = 1


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Workers(Struct, frozen=True, kw_only=True):
    local: int = 1
    remote: int = 0
    master: Address = Address("127.0.0.1", 0)
    join_timeout_s: float = 60

    @property
    def count(self) -> int:
        return self.local + self.remote

    @property
    def are_distributed(self) -> bool:
        """Whether the generator is a Locust master. It then serves one job and exits."""
        return bool(self.remote) or self.local > 1


class TrialJob(Struct, frozen=True, kw_only=True, tag=True):
    plan: LoadPlan
    schedule_path: str
    records_path: str
    workers: Workers
    lead_s: float = 0.05
    """The time that a single process is given to get ready, so that its first request is not late."""


class WindowEnd(Struct, frozen=True, tag=True):
    """It may follow a trial's job: the window has ended at this time, which is sooner than planned."""

    end_s: float


class WorkerJob(Struct, frozen=True, tag=True):
    master: Address
    exits_when_done: bool = False


class DismissalJob(Struct, frozen=True, tag=True):
    """Tell this many workers that the study has ended."""

    master: Address
    workers: int


class Done(Struct, frozen=True, tag=True):
    """The study has ended."""


class Started(Struct, frozen=True, tag=True):
    window_at: float
    """The start of the window, in Unix time."""


class LoadTotals(Struct, frozen=True, kw_only=True, tag=True):
    last_end_s: float
    """When the last measured request ended."""
    halted_s: float | None = None
    load_s: float = 0
    """How long the generator ran, including the wait for the last replies."""
    requests: int
    cpu_fraction: float
    """The CPU utilisation of the busiest generator process."""
    workers: list[WorkerInfo] = []


class Refusal(Struct, frozen=True, tag=True):
    """Why the job could not be done."""

    message: str
    is_bad_input: bool


class Unstored(Struct, frozen=True, tag=True):
    """The records could not be written, so the load was halted."""

    errno: int
