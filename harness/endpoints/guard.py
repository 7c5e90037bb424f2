"""Runs a target's command, and ends it and all its descendants when standard input closes, however `bench` ends.

This process exits with the command's exit code if the command fails, or once no descendant is left.
"""

import ctypes
import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

PR_SET_CHILD_SUBREAPER = 36
CHECK_EVERY_S = 0.25


class GuardJob(Struct):
    command: list[str]
    environment: dict[str, str]
    stop_timeout_s: float
    bench_pid: int
    log_path: str
    """The log may hold keys, so it is deleted if `bench` is no longer there to redact it."""
    scratch_path: str
    """So may the files in this folder."""


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line:
        return 1
    job = msgspec.json.decode(line, type=GuardJob)
    if sys.platform == "linux":  # so that a daemon, which leaves its parent and its session, is still found
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = subprocess.Popen(
            job.command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=os.environ | job.environment
        )
    except (OSError, ValueError) as error:
        print(f"cannot run {job.command[0]}: {error}", file=sys.stderr)
        return 127
    while not select.select([0], [], [], CHECK_EVERY_S)[0]:
        code = command.poll()
        if code or (code == 0 and not _descendants()):
            break
    code = command.poll() or 0
    living = _descendants()
    for process in living:
        with suppress(psutil.Error):
            process.terminate()
    psutil.wait_procs(living, job.stop_timeout_s)
    for _ in range(20):  # a dying process may have started another
        living = _descendants()
        if not living:
            break
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(living, CHECK_EVERY_S)
    if os.getppid() != job.bench_pid:
        Path(job.log_path).unlink(missing_ok=True)
        shutil.rmtree(job.scratch_path, ignore_errors=True)
    return code if code >= 0 else 128 - code


def _descendants() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


if __name__ == "__main__":
    sys.exit(main())
