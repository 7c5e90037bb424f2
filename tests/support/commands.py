"""Running `bench` as a user does."""

import json
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pandas as pd
import psutil

BENCH = str(Path(sys.executable).with_name("bench"))


@dataclass
class Run:
    exit_code: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def result(self):
        [result] = self.summary["results"]
        return result

    @property
    def problems(self):
        return {problem["code"] for result in self.summary["results"] for problem in result["problems"]}

    def table(self, name, trials="*measured*"):
        return pd.concat(map(pd.read_parquet, sorted(self.folder.glob(f"trials/{trials}/{name}.parquet"))))


def bench(line, cwd, **options):
    """Run `bench`, which writes its results to `cwd`/out."""
    arguments = shlex.split(line)
    arguments += (
        ["--out", "out"]
        if arguments[0] in ("run", "compare", "gate", "capacity", "tune") and "--out" not in arguments
        else []
    )
    done = subprocess.run([BENCH, *arguments], cwd=cwd, capture_output=True, text=True, timeout=240, **options)
    assert "Traceback" not in done.stderr, done.stderr
    return Run(done.returncode, done.stdout, done.stderr, cwd / (arguments[-1] if "--out" in arguments[-2:] else "out"))


@contextmanager
def running(line, cwd=None, prefix=(), env=None):
    with subprocess.Popen(
        [*prefix, BENCH, *shlex.split(line)],
        cwd=cwd,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(mode):
    with running(f"serve {mode} --port 0") as process:
        yield process.stdout.readline().strip()


def truth(url):
    return httpx.get(f"{url}/truth").json()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


def eventually(condition, timeout_s=30):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.02)
    return value


def child(process, module):
    for each in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if module in each.cmdline():
                return each
    return None
