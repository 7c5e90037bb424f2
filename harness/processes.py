"""Child processes: assigning them cores, and making sure that they end."""

import io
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
    """The cores for each process. None leaves the placement to the operating system."""

    generator: list[int] | None = None
    front: list[int] | None = None
    engine: list[int] | None = None


def available_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def cpu_seconds() -> tuple[float, float]:
    """Return the CPU steal time since boot, and the total CPU time demanded (steal, user and system)."""
    times = psutil.cpu_times()
    stolen_s = getattr(times, "steal", 0)
    return stolen_s, stolen_s + times.user + times.system


def divide_cores(cores: list[int], engine_computes: bool) -> Cores:
    """Divide the cores between the generator, the server's HTTP front end and its engine.

    With only two cores, the front end must share one. It shares with the engine if that only sleeps. It would slow the
    steps of an engine that computes, so then it shares with the generator, whose delays are measured and checked.
    """
    if len(cores) < 2:
        return Cores()
    if len(cores) == 2:
        return Cores(generator=cores[:1], front=cores[:1] if engine_computes else cores[1:], engine=cores[1:])
    share = max(1, len(cores) // 4)
    return Cores(generator=cores[:share], front=cores[share : 2 * share], engine=cores[2 * share :])


@contextmanager
def confined_to(cores: list[int] | None) -> Iterator[None]:
    """Pin this thread, and any child that it starts inside the block, to the given cores."""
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
        with suppress(BrokenPipeError):  # If the child has exited, the next read reports it.
            self.process.stdin.write(line + b"\n")
            self.process.stdin.flush()

    def read_line(self, timeout_s: float | None) -> bytes | None:
        """Return the child's next line, None if it has printed none in time, or an empty line if it has exited."""
        output = self.process.stdout
        assert isinstance(output, io.BufferedReader)
        # Reading past the buffer would hide a second line from `select`.
        return output.raw.readline() if select.select([output], [], [], timeout_s)[0] else None

    def log_tail(self) -> list[str]:
        return self.log_path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]


@contextmanager
def started(command: Sequence[str], log_path: Path, variables: Mapping[str, str] | None = None) -> Iterator[Child]:
    """Start a child, which is killed with its own children when the block ends.

    If `bench` itself is killed, they see their standard input close.
    """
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
