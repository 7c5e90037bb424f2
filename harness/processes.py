"""Child processes: which cores they get, and how they are sure to end."""

import os
import select
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

LOG_TAIL_LINES = 15


@dataclass(frozen=True)
class Cores:
    """None leaves a process wherever the system puts it."""

    generator: list[int] | None = None
    front: list[int] | None = None
    engine: list[int] | None = None


def available_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def cpu_seconds() -> tuple[float, float]:
    """Since the machine started: those that a virtual machine's host withheld, and all that it wanted."""
    times = psutil.cpu_times()
    stolen_s = getattr(times, "steal", 0)
    return stolen_s, stolen_s + times.user + times.system


def divide_cores(cores: list[int], engine_computes: bool) -> Cores:
    """With only two, the server's HTTP front must share one.

    It joins an engine that only sleeps. It would stretch the steps of one that computes, so then it joins the
    generator, whose lateness is measured and judged.
    """
    if len(cores) < 2:
        return Cores()
    if len(cores) == 2:
        return Cores(generator=cores[:1], front=cores[:1] if engine_computes else cores[1:], engine=cores[1:])
    share = max(1, len(cores) // 4)
    return Cores(generator=cores[:share], front=cores[share : 2 * share], engine=cores[2 * share :])


@contextmanager
def confined_to(cores: list[int] | None) -> Iterator[None]:
    """Holds for this thread and for the children that it starts meanwhile."""
    before = available_cores()
    if cores:
        os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        if cores:
            os.sched_setaffinity(0, before)


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    log_path: Path

    def send_line(self, line: bytes) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # its end shows at the next read
            self.process.stdin.write(line + b"\n")
            self.process.stdin.flush()

    def read_line(self, timeout_s: float | None) -> bytes | None:
        """None if it has printed none yet, and empty if it has ended. It must end once it has printed a second."""
        assert self.process.stdout
        return self.process.stdout.readline() if select.select([self.process.stdout], [], [], timeout_s)[0] else None

    def log_tail(self) -> list[str]:
        return self.log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]


@contextmanager
def started(command: Sequence[str], log_path: Path, variables: Mapping[str, str] | None = None) -> Iterator[Child]:
    """The child and its own children end with the block. If `bench` is killed, they see their input close."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
    environment |= variables or {}
    with log_path.open("wb") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        )
    with suppress(BrokenPipeError), process:
        try:
            yield Child(process, log_path)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def runs_elsewhere(command: Sequence[str]) -> bool:
    """Whether a process that is not our child runs with these arguments, under any Python."""
    return any(
        (each.info["cmdline"] or [])[1:] == list(command[1:]) and each.info["ppid"] != os.getpid()
        for each in psutil.process_iter(["cmdline", "ppid"])
    )
