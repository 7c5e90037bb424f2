"""The Kubernetes manifests' own commands, in network namespaces, and the token that closes the workers' channel."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.support.commands import BENCH, bench, free_port, running, truth
from tests.support.paths import ROOT, TRUTH_SERVER

pytestmark = pytest.mark.load
MANIFESTS = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
SECRET = {"worker-token": "token-for-this-test", "api-key": "key-for-this-test"}


def start_pod(job, prefix, folder, **settings):
    """Expand the variables as Kubernetes does. A private mount gives the pod the cluster's names and its volume."""
    [container], variables = job["spec"]["template"]["spec"]["containers"], {}

    def expanded(text):
        return re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], text)

    for each in container["env"]:
        from_secret = SECRET.get(each.get("valueFrom", {}).get("secretKeyRef", {}).get("key"))
        variables[each["name"]] = settings.get(each["name"]) or from_secret or expanded(each["value"])
    arguments = [expanded(each).replace("/results/", f"{folder}/") for each in container["args"]]
    script = f"mount --bind {shlex.quote(str(folder / 'hosts'))} /etc/hosts && exec {shlex.join([BENCH, *arguments])}"
    command = [*prefix, "unshare", "--mount", "sh", "-c", script]
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_the_manifests_commands_run_a_study_and_then_every_pod_exits(machines, tmp_path):
    coordinator, workers, service = MANIFESTS[:3]
    assert workers["spec"]["parallelism"] == workers["spec"]["completions"] == len(machines) - 1
    (tmp_path / "hosts").write_text(f"10.77.1.1 model-server {service['metadata']['name']}\n")
    server = [*machines[0], sys.executable, TRUTH_SERVER, "--host=10.77.1.1", "--ttft-ms=10", "--itl-ms=1"]
    with subprocess.Popen(server, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as serving:
        url = serving.stdout.readline().strip().replace("10.77.1.1", "model-server")
        pods = [start_pod(workers, each, tmp_path) for each in machines[1:]]
        settings = {"URL": url, "PROFILE": "mixed-length", "RATE": "80", "DURATION": "12s", "POD_NAME": "out"}
        pods.append(start_pod(coordinator, machines[0], tmp_path, **settings))
        try:
            outputs = [each.communicate(timeout=120)[0] for each in pods]
        finally:
            for each in pods:
                each.kill()
    assert [each.returncode for each in pods[:2]] == [0, 0], outputs
    assert not any("warning: the channel" in each for each in outputs)
    [result] = json.loads((tmp_path / "out/summary.json").read_text())["results"]
    [trial] = (json.loads(each.read_text()) for each in tmp_path.glob("out/trials/*/trial.json"))
    assert (result["requests"]["failed"], result["requests"]["ok"]) == (0, trial["scheduled_requests"])
    assert [each["requests"] > 400 for each in trial["workers"]] == [True, True]
    stored = b"".join(each.read_bytes() for each in tmp_path.glob("out/**/*") if each.is_file())
    assert not any(each.encode() in stored for each in SECRET.values())


@pytest.mark.parametrize(("runs", "workers"), [("right", "wrong"), ("right", ""), ("", "right")])
def test_a_worker_without_the_runs_token_cannot_join(truth_server, tmp_path, runs, workers):
    url, master = truth_server(), f"--master 127.0.0.1:{free_port()}"
    with running(f"worker {master}", env=os.environ | {"BATCHLENS_WORKER_TOKEN": workers}):
        line = f"run {url} --rate 10 --requests 5 --remote-workers 1 {master} --join-timeout 5"
        run = bench(line, tmp_path, env=os.environ | {"BATCHLENS_WORKER_TOKEN": runs})
    assert (run.exit_code, "BATCHLENS_WORKER_TOKEN" in run.stderr) == (4, True)
    assert truth(url)["arrivals_s"] == []
