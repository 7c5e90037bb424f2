"""Start a target for one trial: the reference server, or a target file's command."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from harness.apis.endpoint import Endpoint, is_credential
from harness.apis.placeholders import as_string
from harness.endpoints.client import ControlClient, NoResponse
from harness.endpoints.guard import Guarded
from harness.endpoints.spec import PORTS, Spec, Start
from harness.endpoints.target import ReferenceTarget, Target
from harness.errors import InputError, TargetError
from harness.processes import Child, Cores, confined_to, started
from targets.settings import Launch

START_TIMEOUT_S = 900
"""Time to download a model."""
CHECK_EVERY_S = 0.1


def check_program(label: str, start: Start) -> None:
    program = as_string(start.command[0])
    if not shutil.which(program, path=as_string(start.environment.get("PATH", os.environ.get("PATH", "")))):
        raise InputError(f"{label} starts {program!r}, which is not a program here: install it, or give its path")


@contextmanager
def serving(
    target: Target, cores: Cores, log_path: Path, tick: Callable[[], None]
) -> Iterator[tuple[Spec, Child | None]]:
    """Gives how to reach it and, if it was started here, its process."""
    if isinstance(target, ReferenceTarget):
        with _reference_server(target, cores, log_path, tick) as (url, server):
            yield replace(target.spec, url=url), server
    elif target.spec.start:
        spec = target.spec.filled(_free_ports())
        with _command(target.label, spec, cores, log_path, tick) as server:
            yield spec, server
    else:
        yield target.spec, None


@contextmanager
def _reference_server(
    target: ReferenceTarget, cores: Cores, log_path: Path, tick: Callable[[], None]
) -> Iterator[tuple[str, Child]]:
    launch = Launch(target.setup, front_cpus=cores.front, engine_cpus=cores.engine, exit_with_stdin=True)
    with started(launch.command(), log_path) as server:
        deadline_s = time.monotonic() + START_TIMEOUT_S
        while (line := server.read_line(0.25)) is None and time.monotonic() < deadline_s:
            tick()
        if not line:
            if line is not None and server.process.wait() == 2:
                raise InputError(f"{target.label}: {server.log_tail()[-1].removeprefix('error: ')}")
            raise TargetError("\n".join([f"{target.label} never came up; {log_path} ends:", *server.log_tail()]))
        yield line.decode().strip(), server


@contextmanager
def _command(label: str, spec: Spec, cores: Cores, log_path: Path, tick: Callable[[], None]) -> Iterator[Child]:
    """A server may print a key, so its log is kept elsewhere until it can be copied without any."""
    assert spec.start
    start, endpoint = spec.start, spec.endpoint()
    with suppress(OSError), socket.create_connection(endpoint.address, 1):
        raise InputError(f"something already listens at {endpoint.origin}, and would be measured in place of {label}")
    command = list(map(as_string, start.command))
    variables = {name: as_string(value) for name, value in start.environment.items()}
    hiding = _with_secrets_of(command, os.environ | variables, endpoint)
    with ExitStack() as stack:
        raw_log = Path(stack.enter_context(TemporaryDirectory()), "log")
        stack.callback(_copy_log, raw_log, log_path, hiding)
        with confined_to(sorted({*(cores.front or ()), *(cores.engine or ())})):
            guard = stack.enter_context(started([sys.executable, "-P", "-m", "harness.endpoints.guard"], raw_log))
        stack.callback(_stop, guard, start)
        guard.send_line(
            msgspec.json.encode(Guarded(command, variables, start.stop_timeout_s, os.getpid(), str(raw_log)))
        )
        if fault := _await_readiness(guard, start, spec, tick):
            raise TargetError("\n".join([f"{label} {fault}; {log_path} ends:", *map(hiding.redact, guard.log_tail())]))
        yield guard


def _await_readiness(guard: Child, start: Start, spec: Spec, tick: Callable[[], None]) -> str | None:
    deadline_s, last = time.monotonic() + start.ready_timeout_s, "nothing"
    with closing(ControlClient(spec.endpoint())) as client:
        while time.monotonic() < deadline_s:
            if (code := guard.process.poll()) is not None:
                return f"ended with code {code} before it was ready"
            try:
                if 200 <= (status := client.ask(start.ready, timeout_s=min(5, start.ready_timeout_s)).status) < 300:
                    return None
                last = f"status {status}"
            except NoResponse as error:
                last = str(error)
            tick()
            time.sleep(CHECK_EVERY_S)
    return f"was not ready within {start.ready_timeout_s:g} s, as {start.ready} gave {last}"


def _stop(guard: Child, start: Start) -> None:
    assert guard.process.stdin
    with suppress(BrokenPipeError, subprocess.TimeoutExpired):
        guard.process.stdin.close()
        guard.process.wait(start.stop_timeout_s + 10)


def _with_secrets_of(command: list[str], environment: dict[str, str], endpoint: Endpoint) -> Endpoint:
    words = [word for argument in command for word in re.split(r"[=\s]+", argument)]
    named = [*environment.items(), *(pair for pair in pairwise(words) if pair[0].startswith("--"))]
    secrets = {
        str(n): value
        for n, (name, value) in enumerate(named)
        if is_credential(name) and len(value) >= 8 and value[:2] != "--"
    }
    return replace(endpoint, headers=endpoint.headers | secrets)


def _copy_log(source: Path, destination: Path, hiding: Endpoint) -> None:
    with source.open("rb") as lines, destination.open("wb") as copy:
        while block := lines.read(2**20) + lines.readline():
            copy.write(hiding.redact(block.decode(errors="replace")).encode())


def _free_ports() -> dict[str, int]:
    with ExitStack() as stack:
        return {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in PORTS}
