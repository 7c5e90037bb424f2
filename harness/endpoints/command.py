"""A server, or a router and its replicas, that `bench` starts with the commands in a target file."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from harness.apis.endpoint import Endpoint
from harness.apis.placeholders import as_string, fill, names_in
from harness.apis.route import Scalar
from harness.apis.secrets import is_credential, url_passwords
from harness.endpoints.batching_flags import USUAL_TOKEN_BUDGET, batching_flags, continuous
from harness.endpoints.fingerprint import start_fingerprint
from harness.endpoints.guard import GuardJob
from harness.endpoints.readiness import Waiting
from harness.endpoints.reference import only_deployment
from harness.endpoints.session import Session
from harness.endpoints.spec import PORTS, REPLICA_LIST, REPLICA_NUMBER, REPLICA_PORT, SCRATCH, Replicas, Spec, Start
from harness.endpoints.target import Serving, Target
from harness.endpoints.telemetry import Replica
from harness.errors import InputError, NoResponse, TargetError
from harness.processes import Child, Cores, available_cores, confined_to, divide_cores, started
from harness.settings import Plan
from harness.store.manifest import TargetInfo
from harness.traffic.rows import RequestClass
from targets.settings import Deployment, parse_setup

CHECK_EVERY_S = 0.1


class CommandTarget(Target):
    is_started = may_be_saturated = True

    def check(self, classes: Sequence[RequestClass], plan: Plan) -> None:
        super().check(classes, plan)
        for each in filter(None, [self._start, self.spec.replicas]):
            if not _find_program(each):
                cause = f"{self.label} starts {as_string(each.command[0])!r}, which is not a program here"
                raise InputError(f"{cause}: install it, or give its path")

    @property
    def info(self) -> TargetInfo:
        """Only the program's name is stored, since its arguments and environment may hold keys."""
        info = super().info
        settings = info.settings | {"program": Path(str(self._start.command[0])).name}
        return replace(info, settings=settings, start=start_fingerprint(self.label, self.spec))

    @property
    def max_up(self) -> int:
        """Two servers might share a GPU, unless their files say otherwise."""
        return super().max_up if self._start.coexist else 1

    @property
    def can_pause(self) -> bool:
        """A paused server keeps its port, so each start must get a port of its own."""
        return bool(self._start.pause) and bool(names_in(self.spec.url))

    def pause(self, session: Session) -> None:
        self._control(session, "pause")

    def resume(self, session: Session) -> None:
        self._control(session, "resume")

    def _control(self, session: Session, name: str) -> None:
        start = session.spec.start
        assert start
        action = getattr(start, name)
        try:
            if isinstance(action, str):
                status = session.client.request(action, "POST", start.ready_timeout_s).status
                fault = None if 200 <= status < 300 else f"its route answered {status}"
            else:  # The output is discarded, since it may hold a key.
                code = subprocess.call(
                    list(map(as_string, action)),
                    env=os.environ | {key: as_string(value) for key, value in start.environment.items()},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=start.ready_timeout_s,
                )
                fault = f"its command exited with code {code}" if code else None
        except subprocess.TimeoutExpired:
            fault = f"its command did not end within {start.ready_timeout_s:g} s"
        except (NoResponse, OSError) as error:
            fault = str(error)
        if fault:
            raise TargetError(f"{self.label} did not {name}, as {fault}: check `{name}` in its file")

    @property
    def cores(self) -> Cores:
        """A server sizes its thread pool by the machine's cores, so it is confined to fewer only on request."""
        return divide_cores(available_cores(), engine_computes=False) if self._start.pin else Cores()

    @property
    def deployment(self) -> Deployment:
        if self.spec.simulate_as:
            return only_deployment(self.label, parse_setup(self.spec.simulate_as, "synthetic"))
        flags = batching_flags(self.spec)
        if not flags:
            return super().deployment
        if not flags.batch_limit.isdecimal() or not int(flags.batch_limit):
            raise InputError(f"{self.label} has a batch limit of {flags.batch_limit}: give a whole number above 0")
        limit = int(flags.batch_limit)
        budget = flags.token_budget or str(USUAL_TOKEN_BUDGET)
        return continuous(limit, max(limit, int(budget)) if budget.isdecimal() else None)

    @property
    def _start(self) -> Start:
        assert self.spec.start
        return self.spec.start

    @contextmanager
    def _serving(self, cores: Cores, log_path: Path, waiting: Waiting) -> Iterator[Serving]:
        """Replicas start together, and their router once all are ready. Each has a guard, so it may end alone."""
        count = int(self.spec.replicas.count) if self.spec.replicas else 0
        ports = _free_ports(len(PORTS) + count)
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(TemporaryDirectory()))
            spec = self.spec.filled(dict(zip(PORTS, ports, strict=False)) | {SCRATCH: str(scratch)})
            assert spec.start
            for each in spec.endpoint().at_each_origin:
                with suppress(OSError), socket.create_connection(each.address, 1):
                    cause = f"something already listens at {each.origin}"
                    raise InputError(f"{cause}, and would be measured in place of {self.label}")
            launcher = _Launcher(stack, cores, scratch, _with_inherited_secrets(spec.endpoint()), waiting)
            starts = replica_starts(spec.replicas, spec.start, ports[len(PORTS) :]) if spec.replicas else []
            logs = {each.replica: log_path.with_name(f"{each.replica.name}.log") for each in starts}
            replicas = {each.replica: launcher.start(each.start, logs[each.replica]) for each in starts}
            for replica, own, _ in starts:
                direct = replace(spec, url=replica.origin, urls=[], proxy=None, start=own)
                launcher.await_ready(f"{replica.name} of {self.label}", replicas[replica], direct, logs[replica])
            start = with_replica_list(spec.start, [each.listed_as for each in starts]) if starts else spec.start
            for name, text in start.files.items():
                (scratch / name).write_text(text)
            guard = launcher.start(start, log_path)
            for one in spec.at_each_url:
                launcher.await_ready(self.label, guard, one, log_path)
            yield Serving(spec, guard, replicas)


@dataclass(frozen=True)
class _Launcher:
    """Starts commands, which end with the stack."""

    stack: ExitStack
    cores: Cores
    scratch: Path
    redactor: Endpoint
    waiting: Waiting

    def start(self, start: Start, log_path: Path) -> Child:
        """A server may print a key, so its log goes to a temporary folder, and reaches the results once redacted."""
        stack, cores = self.stack, self.cores
        raw_log = Path(stack.enter_context(TemporaryDirectory()), "log")
        stack.callback(_copy_log, raw_log, log_path, self.redactor)
        with confined_to(sorted({*(cores.front or ()), *(cores.engine or ())})):
            guard = stack.enter_context(started([sys.executable, "-P", "-m", "harness.endpoints.guard"], raw_log))
        stack.callback(_stop, guard, start)
        command = list(map(as_string, start.command))
        variables = {name: as_string(value) for name, value in start.environment.items()}
        command[0] = _find_program(start) or command[0]
        job = GuardJob(command, variables, start.stop_timeout_s, os.getpid(), str(raw_log), str(self.scratch))
        guard.send_line(msgspec.json.encode(job))
        return guard

    def await_ready(self, label: str, guard: Child, spec: Spec, log_path: Path) -> None:
        assert spec.start
        if fault := _await_readiness(guard, spec.start, spec, self.waiting):
            tail = map(self.redactor.redact, guard.log_tail())
            raise TargetError("\n".join([f"{label} {fault}; {log_path} ends:", *tail]))


def _find_program(started: Start | Replicas) -> str | None:
    """After the PATH come the folder of `bench` itself, and that in which Debian has servers such as nginx."""
    path = as_string(started.environment.get("PATH", os.environ.get("PATH", "")))
    folders = [path, str(Path(sys.executable).parent), "/usr/sbin"]
    return shutil.which(as_string(started.command[0]), path=os.pathsep.join(folders))


def _await_readiness(guard: Child, start: Start, spec: Spec, waiting: Waiting) -> str | None:
    """Wait until the server is ready. Return what went wrong, if it never is."""
    deadline_s = time.monotonic() + start.ready_timeout_s
    last = "nothing"
    with closing(spec.client()) as client:
        while time.monotonic() < deadline_s:
            code = guard.process.poll()
            if code is not None:
                return f"ended with code {code} before it was ready"
            try:
                status = client.request(start.ready, timeout_s=min(5, start.ready_timeout_s)).status
                if 200 <= status < 300:
                    return None
                last = f"status {status}"
            except NoResponse as error:
                last = str(error)
            waiting.tick()
            time.sleep(CHECK_EVERY_S)
    return f"was not ready within {start.ready_timeout_s:g} s, as {start.ready} gave {last}"


def _stop(guard: Child, start: Start) -> None:
    assert guard.process.stdin
    with suppress(BrokenPipeError, subprocess.TimeoutExpired):
        guard.process.stdin.close()
        guard.process.wait(start.stop_timeout_s + 10)


def _with_inherited_secrets(endpoint: Endpoint) -> Endpoint:
    """An endpoint that also redacts the credentials in the environment, which a started server inherits."""
    named = [value for name, value in os.environ.items() if is_credential(name) and len(value) >= 8]
    passwords = [password for value in os.environ.values() for password in url_passwords(value)]
    return replace(endpoint, other_secrets=[*endpoint.other_secrets, *named, *passwords])


def _copy_log(source: Path, destination: Path, redactor: Endpoint) -> None:
    with source.open("rb") as lines, destination.open("wb") as copy:
        while block := lines.read(2**20) + lines.readline():
            copy.write(redactor.redact(block.decode(errors="replace")).encode())


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class ReplicaStart(NamedTuple):
    replica: Replica
    start: Start
    listed_as: str


def replica_starts(replicas: Replicas, router: Start, ports: Sequence[int]) -> list[ReplicaStart]:
    """A replica's name is the same in every start, although its port is not. It has the router's time limits."""
    starts = []
    for number, port in enumerate(ports):
        values = {REPLICA_NUMBER: number, REPLICA_PORT: port}
        own = fill(msgspec.to_builtins(replicas), values)
        replica = Replica(f"replica-{number}", f"http://127.0.0.1:{port}", own["batch_log"])
        start = replace(router, command=own["command"], environment=own["environment"], ready=own["ready"])
        starts.append(ReplicaStart(replica, start, as_string(own["listed_as"])))
    return starts


def with_replica_list(router: Start, listed: Sequence[str]) -> Start:
    """An argument that is only the placeholder becomes one for each replica. In a text, spaces separate them."""
    values: Mapping[str, object] = {REPLICA_LIST: " ".join(listed)}
    command: list[Scalar] = []
    for argument in router.command:
        command += listed if argument == f"{{{REPLICA_LIST}}}" else [fill(argument, values)]
    environment = fill(router.environment, values)
    return replace(router, command=command, environment=environment, files=fill(router.files, values))
