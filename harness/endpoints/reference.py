"""The bundled reference server, in one batching mode."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import to_builtins
from msgspec.structs import replace

from harness.apis import api_class
from harness.endpoints.fingerprint import request_fingerprint
from harness.endpoints.readiness import Waiting
from harness.endpoints.target import Serving, Target
from harness.errors import InputError, TargetError
from harness.processes import Cores, available_cores, divide_cores, started
from harness.settings import Plan
from harness.store.manifest import TargetInfo
from harness.traffic.rows import RequestClass
from targets.settings import Deployment, Launch, Setup

START_TIMEOUT_S = 900
"""This leaves time to download a model."""
MAX_PROBE_CONCURRENCY = 2048
LONG_WAIT_MS = 1000


@dataclass(frozen=True)
class ReferenceTarget(Target):
    """Its `spec` gets the real URL once the server is up."""

    setup: Setup

    sends_first_request = False
    is_started = may_be_saturated = True
    is_loopback_only = cancels_on_disconnect = True
    shortest_default_window_s = 5

    def check(self, classes: Sequence[RequestClass], plan: Plan) -> None:
        super().check(classes, plan)
        if plan.inputs_per_request > 1 and self.spec.api and api_class(self.spec.api).generates:
            raise InputError("the reference server takes several inputs only for embeddings: give --model tiny-encoder")
        if plan.images or plan.audio_s:
            raise InputError(
                "the reference server's models take only text: send --images and --audio to another server"
            )
        names = ", ".join(self.setup.models)
        for model in (each.model for each in classes):
            if not model and len(self.setup.models) > 1:
                raise InputError(f"{self.label} lists {names}: use a profile that names them, such as two-models")
            if model and model not in self.setup.models:
                fix = "give --model" if plan.replay else "use a setup file"
                raise InputError(f"the profile asks for the model {model}, and {self.label} has {names}: {fix}")

    def check_that_it_starts(self) -> None:
        if self.setup.may_not_load:
            with TemporaryDirectory() as folder, self._serving(Cores(), Path(folder, "log"), Waiting()):
                pass

    @property
    def info(self) -> TargetInfo:
        models = {
            name: {
                **to_builtins(each.policy_arguments, enc_hook=repr),
                "mode": Path(each.mode).name,
                **to_builtins(each.common),
                **each.model_keys,
            }
            for name, each in self.setup.models.items()
        }
        if len(models) == 1:
            [settings] = models.values()
        else:
            settings = {"queues": self.setup.queues}
            settings |= {f"{name}.{key}": value for name, keys in models.items() for key, value in keys.items()}
        settings |= {"cores": asdict(self.cores)}
        return TargetInfo(label=self.label, settings=settings, request=request_fingerprint(self.spec))

    @property
    def max_up(self) -> int:
        """A server on a GPU takes most of its free memory, and a downloaded model may be large."""
        if any(each.common.device != "cpu" for each in self.setup.models.values()):
            return 1
        return 2 if self.setup.may_not_load else super().max_up

    @property
    def restarts_quickly(self) -> bool:
        return not self.setup.may_not_load

    @property
    def awaits_full_batches(self) -> bool:
        settings = [each.policy_arguments for each in self.setup.models.values()]
        waits_ms = [each.get(key) for each in settings for key in ("flush_after_ms", "max_wait_ms")]
        return any(isinstance(each, int | float) and each >= LONG_WAIT_MS for each in waits_ms)

    @property
    def cores(self) -> Cores:
        return divide_cores(available_cores(), self.setup.computes)

    @property
    def probe_concurrencies(self) -> Sequence[int]:
        """Enough requests for one full batch on the device and another in the queue."""
        slots = sum(deployment.new_policy().max_batch_size for deployment in self.setup.models.values())
        return (min(max(8, 2 * slots), MAX_PROBE_CONCURRENCY),)

    @property
    def deployment(self) -> Deployment:
        return only_deployment(self.label, self.setup)

    @property
    def cost_keys(self) -> list[str]:
        return ["model", "device", *self.deployment.model_keys]

    @contextmanager
    def _serving(self, cores: Cores, log_path: Path, waiting: Waiting) -> Iterator[Serving]:
        """Run the server, which prints its URL when it is ready."""
        launch = Launch(self.setup, front_cpus=cores.front, engine_cpus=cores.engine, exit_with_stdin=True)
        with started(launch.command(), log_path) as server:
            deadline_s = time.monotonic() + START_TIMEOUT_S
            line = server.read_line(0.25)
            while line is None and time.monotonic() < deadline_s:
                waiting.tick()
                line = server.read_line(0.25)
            if not line:
                if line is not None and server.process.wait() == 2:
                    raise InputError(f"{self.label}: {server.log_tail()[-1].removeprefix('error: ')}")
                raise TargetError("\n".join([f"{self.label} never came up; {log_path} ends:", *server.log_tail()]))
            yield Serving(replace(self.spec, url=line.decode().strip()), server)


def only_deployment(label: str, setup: Setup) -> Deployment:
    if len(setup.models) > 1:
        cause = f"{label} has several models, and the simulator runs only one"
        raise InputError(f"{cause}: sweep it live with bench compare --vary")
    return next(iter(setup.models.values()))
