"""The real servers that make installs under `.servers/`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import httpx
import psutil

from tests.support.commands import eventually, free_port
from tests.support.paths import ROOT

SERVERS = ROOT / ".servers"
LLAMA = f"{ROOT}/examples/targets/llama.toml:gguf={SERVERS}/tiny.gguf,threads=1"
ENVIRONMENT = os.environ | {"PATH": f"{SERVERS}/triton/bin:{SERVERS}/llama/bin:{os.environ['PATH']}"}
TRITON_ENVIRONMENT = ENVIRONMENT | {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}


class TritonUrls(NamedTuple):
    http: str
    metrics: str
    grpc: str


@contextmanager
def started(command, ready_url, env=ENVIRONMENT, timeout_s=120):
    def is_ready():
        try:
            return httpx.get(ready_url).is_success
        except httpx.TransportError:
            return False

    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready, timeout_s)
            yield
        finally:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM)
            for each in psutil.wait_procs(family, 10)[1]:
                each.kill()


@contextmanager
def triton(*flags):
    http, metrics, grpc = free_port(), free_port(), free_port()
    ports = [f"--port={http}", f"--metrics-port={metrics}", f"--grpc-port={grpc}"]
    urls = TritonUrls(f"http://127.0.0.1:{http}", f"http://127.0.0.1:{metrics}/metrics", f"grpc://127.0.0.1:{grpc}")
    command = ["python", ROOT / "tests/servers/triton_target.py", *ports, *flags]
    with started(command, f"{urls.http}/v2/models/writer/ready", TRITON_ENVIRONMENT):
        yield urls


@contextmanager
def llama(*flags):
    port = free_port()
    command = ["llama-server", "--model", SERVERS / "tiny.gguf", "--port", str(port), "--metrics", "--threads", "1"]
    with started([*command, "--cache-ram", "0", *flags], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"
