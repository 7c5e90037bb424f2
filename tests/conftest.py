import os
import subprocess
import sys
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
