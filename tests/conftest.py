import os
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from tests.support.paths import TRUTH_SERVER

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["COLUMNS"] = "80"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, and then runs its kernels in NumPy.


@pytest.fixture(scope="session")
def shared_data():
    if "BATCHLENS_TEST_DATA" not in os.environ:
        pytest.skip("set BATCHLENS_TEST_DATA to the folder whose data/ holds the public traces and server captures")
    return Path(os.environ["BATCHLENS_TEST_DATA"]).resolve() / "data"


@pytest.fixture
def truth_server():
    """Starts `truth_server.py` with the given flags, and returns its URL."""
    servers = []

    def start(*flags):
        command = [sys.executable, TRUTH_SERVER, *map(str, flags)]
        servers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return servers[-1].stdout.readline().strip()

    yield start
    for server in servers:
        server.communicate(timeout=10)


@pytest.fixture
def pem(tmp_path):
    """A server's key and certificate. The certificate alone is in ca.pem."""
    path = tmp_path / "server.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", path, "-out", tmp_path / "ca.pem"], check=True, capture_output=True)
    path.write_text(path.read_text() + (tmp_path / "ca.pem").read_text())
    return path


@pytest.fixture
def machines():
    """Three network namespaces with no outside route. The Nth of the others reaches the first at 10.77.N.1."""
    names = [f"batchlens-{secrets.token_hex(3)}" for _ in range(3)]

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True, capture_output=True)

    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
                ip(f"-n {name} link set lo up")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for number, name in enumerate(names[1:], 1):
            ip(f"-n {names[0]} link add to{number} type veth peer name wire netns {name}")
            for owner, device, host in ((names[0], f"to{number}", 1), (name, "wire", 2)):
                ip(f"-n {owner} address add 10.77.{number}.{host}/24 dev {device}")
                ip(f"-n {owner} link set {device} up")
            ip(f"-n {name} route add 10.77.0.0/16 via 10.77.{number}.1")
        yield [["ip", "netns", "exec", name] for name in names]
