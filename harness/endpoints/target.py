"""A target: something that can be opened for a session and then loaded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from harness.apis import DEFAULT_API, api_class
from harness.apis.secrets import HIDDEN, without_secret_values
from harness.endpoints.fingerprint import request_fingerprint
from harness.endpoints.readiness import Waiting
from harness.endpoints.samples import read_samples
from harness.endpoints.session import Session
from harness.endpoints.spec import Spec
from harness.endpoints.telemetry import Replica
from harness.errors import InputError
from harness.processes import Child, Cores
from harness.servers.catalog import read_metrics_table
from harness.settings import Plan
from harness.store.manifest import TargetInfo
from harness.traffic.audio import read_wav
from harness.traffic.rows import RequestClass, tenants_of
from harness.traffic.tenant import FromEnvironment
from targets.settings import Deployment

MAX_UP = 8
"""Each running server takes memory, so a larger comparison runs its targets one after another."""


class Serving(NamedTuple):
    spec: Spec
    """It has the server's real address."""
    process: Child | None = None
    replicas: Mapping[Replica, Child] = {}
    """These two are set if `bench` started them."""


@dataclass(frozen=True)
class Target:
    """A server that is already running at a URL. Subclasses start their own, and so know more of it."""

    label: str
    spec: Spec

    is_started: ClassVar[bool] = False
    """Whether `bench` starts and stops the server."""
    cancels_on_disconnect: ClassVar[bool] = False
    """Whether the server is known to drop a request when its client leaves, so that a trial need not drain it."""
    may_be_saturated: ClassVar[bool] = False
    """Whether a study may load it to its peak throughput unasked. A server at a URL may have other users."""
    sends_first_request: ClassVar[bool] = True
    """Whether each session begins with one small request, to check the key, model and path."""
    is_loopback_only: ClassVar[bool] = False
    shortest_default_window_s: ClassVar[float] = 20

    @contextmanager
    def open(self, classes: Sequence[RequestClass], plan: Plan, log_path: Path, waiting: Waiting) -> Iterator[Session]:
        """Start or contact the server, and check that it can serve these classes of requests."""
        with (
            self._serving(self.cores, log_path, waiting) as (spec, server, replicas),
            closing(Session(self.label, spec, server, tenants_of(classes), replicas)) as session,
        ):
            if self.sends_first_request:
                session.check_server(classes, plan, waiting)
            yield session

    @contextmanager
    def _serving(self, cores: Cores, log_path: Path, waiting: Waiting) -> Iterator[Serving]:
        yield Serving(self.spec)

    def check(self, classes: Sequence[RequestClass], plan: Plan) -> None:
        """Raise `InputError` for any mistake that can be found without starting or contacting the server."""
        if plan.remote_workers and self.spec.has_secret_in_requests():
            cause = f"the URL's path, [request] or [inputs] of {self.label} holds a secret, and workers are sent those"
            raise InputError(f"{cause}: put it in a header or the extra body, which each worker has for itself")
        self.spec.without_ports().endpoint(tenants_of(classes))  # This needs each tenant's key.
        api = self.spec.without_ports().location.api
        if plan.inputs_per_request > 1 and api:
            api_class(api).check_several_inputs(api, self.label, self.spec.request)
        name = api or DEFAULT_API
        takes_recording = api_class(name).takes_recording
        if takes_recording and self.spec.samples and plan.audio_s:
            raise InputError("--samples gives the recording, and so its length: leave out --audio")
        if self.spec.samples:
            read = read_wav if takes_recording else read_samples
            read(Path(self.spec.samples))
        if (plan.images or (plan.audio_s and not takes_recording)) and not api_class(name).takes_media:
            raise InputError(f"--images and --audio go in chat requests, and {self.label} takes {name} requests")
        if self.spec.metrics_table:
            read_metrics_table(Path(self.spec.metrics_table))

    def check_that_it_starts(self) -> None:
        """Find a failure to start early, before other targets have been measured, if that is likely and cheap."""

    @property
    def info(self) -> TargetInfo:
        """What the results folder stores about this target. It must hold no secret."""
        address = {"url": self.spec.url, "api": self.spec.without_ports().location.api}
        if self.spec.urls:
            address["urls"] = " ".join(self.spec.urls)
        own = {name: HIDDEN if isinstance(each, FromEnvironment) else each for name, each in self.spec.settings.items()}
        settings = without_secret_values(own | address, self.spec.secrets())
        return TargetInfo(label=self.label, settings=settings, request=request_fingerprint(self.spec))

    @property
    def max_up(self) -> int:
        """The most started servers that may be running, this one included, while this one is."""
        return MAX_UP

    @property
    def can_pause(self) -> bool:
        return False

    @property
    def restarts_quickly(self) -> bool:
        return False

    @property
    def awaits_full_batches(self) -> bool:
        """Whether it is known to hold a small burst for seconds, so that bursts would time only that wait."""
        return False

    def pause(self, session: Session) -> None:
        """Make the server free its device. This needs `can_pause`."""
        raise NotImplementedError

    def resume(self, session: Session) -> None:
        raise NotImplementedError

    @property
    def cores(self) -> Cores:
        return Cores()

    @property
    def probe_concurrencies(self) -> Sequence[int]:
        """The numbers of requests in flight with which to look for the peak throughput, in rising order."""
        return (4, 16, 64, 256, 1024)

    @property
    def deployment(self) -> Deployment:
        """The mode and model that stand for this target in the simulator."""
        cause = f"{self.label} is not started with a known flag for the batch limit, such as --max-num-seqs"
        raise InputError(f"{cause}: add simulate_as and [start] to its file, or sweep it with bench compare --vary")

    @property
    def cost_keys(self) -> list[str]:
        """The keys of `info.settings` that must match for another run's step costs to apply to this target."""
        return ["program"]
