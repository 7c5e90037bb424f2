"""The Kubernetes manifests, against a real API server on loopback."""

import secrets
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.commands import eventually, free_port
from tests.support.paths import ROOT
from tests.support.real_servers import SERVERS

pytestmark = pytest.mark.heavy_servers
BIN = SERVERS / "kubernetes/bin"


def test_an_api_server_accepts_every_field_and_finds_the_pods_restricted(tmp_path, pem):
    (store, peer), port = (f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    (tmp_path / "tokens").write_text(f"{(token := secrets.token_hex())},test,test,system:masters")
    etcd = f"etcd --listen-client-urls={store} --advertise-client-urls={store} --listen-peer-urls={peer}"
    api_server = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} --cert-dir=.
        --advertise-address=10.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24
        --token-auth-file=tokens --service-account-issuer=test --service-account-key-file={pem}
        --service-account-signing-key-file={pem}"""

    def kubectl(line, text=None):
        where = f"--server=https://127.0.0.1:{port} --token={token} --insecure-skip-tls-verify --kubeconfig=/dev/null"
        command = [BIN / "kubectl", *where.split(), f"--cache-dir={tmp_path}", *line.split()]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    with ExitStack() as stack:
        for program, *flags in (etcd.split(), api_server.split()):
            process = stack.enter_context(
                subprocess.Popen([BIN / program, *flags], cwd=tmp_path, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        eventually(
            lambda: not kubectl("label namespace default pod-security.kubernetes.io/warn=restricted").returncode, 120
        )
        manifests = (ROOT / "deploy/kubernetes.yaml").read_text()
        done = kubectl("apply --validate=strict --filename -", manifests)
        assert (done.returncode, done.stderr, done.stdout.count("created")) == (0, "", 5)
        assert "unknown field" in kubectl("apply --filename -", manifests.replace("parallelism:", "parallel:")).stderr
