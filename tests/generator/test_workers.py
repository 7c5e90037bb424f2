"""Several Locust workers, here and in network namespaces that stand in for other machines."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest
from pytest import approx

from tests.support.commands import Run, bench, eventually, free_port, running, truth
from tests.support.paths import TRUTH_SERVER

pytestmark = pytest.mark.load
SCHEDULE = ["due_s", "length_class", "requested_prompt_tokens", "requested_output_tokens"]


def workers_of(run):
    return json.loads(max(run.folder.glob("trials/*/trial.json")).read_text())["workers"]


def finished(process, tmp_path):
    stdout, stderr = process.communicate(timeout=60)
    return Run(process.returncode, stdout, stderr, tmp_path / "out")


def test_the_schedule_is_split_and_not_changed(truth_server, tmp_path):
    url, runs = truth_server("--ttft-ms=100", "--itl-ms=1"), []
    for count in (1, 3):
        (tmp_path / str(count)).mkdir()
        runs.append(
            bench(f"run {url} --rate 60 --warmup 1 --duration 2 --cooldown 0 --workers {count}", tmp_path / str(count))
        )
    alone, split = (run.table("requests").sort_values("due_s", ignore_index=True) for run in runs)
    assert split[SCHEDULE].equals(alone[SCHEDULE])
    assert split.id.str.split("-").str[1].astype(int).tolist() == list(range(len(alone)))
    assert [worker["records"] for worker in workers_of(runs[1])] == [len(alone[n::3]) for n in range(3)]
    offsets_s = np.array(truth(url)["arrivals_s"][len(alone) :]) - split.due_s
    assert np.median(np.abs(offsets_s - offsets_s.median())) < 0.005
    measured = split[split.phase == "measured"]
    whole_p90_ms = np.percentile((measured.last_output_s - measured.due_s) * 1000, 90, method="inverted_cdf")
    assert runs[1].result["latency_ms"]["p90"] == approx(whole_p90_ms, rel=1e-3)


def test_a_closed_loop_is_split_by_users(truth_server, tmp_path):
    url = truth_server("--ttft-ms=100", "--itl-ms=0")
    run = bench(f"run {url} --concurrency 3 --requests 31 --workers 2", tmp_path)
    assert truth(url)["peak_in_flight"] == 3
    assert [worker["requests"] for worker in workers_of(run)] == [21, 10]


def test_every_worker_keeps_sending_until_the_slowest_measured_request_ends(truth_server, tmp_path):
    lengths = "[[lengths]]\nprompt_tokens = 1\noutput_tokens = 200"
    (tmp_path / "p.toml").write_text(f"arrivals = 'even'\n{lengths}")
    run = bench(f"run {truth_server()} -p p.toml --rate 20 --requests 1 --cooldown 10 --workers 2", tmp_path)
    assert [worker["requests"] for worker in workers_of(run)] == approx([11, 11], abs=3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_worker_makes_the_trial_invalid_and_does_not_hang_it(truth_server, tmp_path, number):
    url = truth_server()
    with running(f"run {url} -p steady --rate 40 --duration 2 --workers 2 --out out", tmp_path) as process:
        eventually(lambda: len(truth(url)["arrivals_s"]) > 50)
        [master] = psutil.Process(process.pid).children()
        assert {each.laddr.ip for each in master.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        workers = master.children()
        workers[0].send_signal(number)
        run = finished(process, tmp_path)
    assert run.exit_code == 4
    assert "worker_lost" in run.problems
    assert f"/{workers[0].pid}" in run.stdout
    eventually(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers))


@contextmanager
def tapped(port):
    """Proxy this port. Yields the proxy's port, and all the bytes that pass through it in either direction."""
    seen = bytearray()

    def pump(source, sink):
        with suppress(OSError), sink:
            while data := source.recv(65_536):
                seen.extend(data)
                sink.sendall(data)

    def accept():
        with suppress(OSError):
            while near := listener.accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", port))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield listener.getsockname()[1], seen


def test_secrets_come_from_the_workers_own_environment_and_never_cross_the_network(truth_server, tmp_path):
    url, port = truth_server(), free_port()
    own = {"BATCHLENS_HEADER_X_API_KEY": "workers-hunter2\n", "BATCHLENS_EXTRA_BODY": '{"user": "w-hunter2"}'}
    flags = f"--remote-workers 1 --master 127.0.0.1:{port} --header 'X-Api-Key: hunter2'"
    flags += """ --extra-body '{"user": "hunter2"}' """
    with tapped(port) as (tap, seen), running(f"worker --master 127.0.0.1:{tap}", env=os.environ | own):
        run = bench(f"run {url} --rate 50 --requests 5 {flags}", tmp_path)
    assert run.result["requests"]["ok"] == 5
    assert b"X-Api-Key" in seen
    assert b"hunter2" not in seen
    assert truth(url)["headers"]["x-api-key"] == "workers-hunter2"
    assert truth(url)["bodies"][-1]["user"] == "w-hunter2"


@pytest.mark.parametrize("fault", ["secret", "version"])
def test_a_worker_that_cannot_take_part_says_why_on_both_sides(truth_server, tmp_path, fault):
    url, master = truth_server(), f"--master 127.0.0.1:{free_port()}"
    if fault == "version":
        (tmp_path / "batchlens-9.dist-info").mkdir()
        (tmp_path / "batchlens-9.dist-info/METADATA").write_text("Name: batchlens\nVersion: 9\n")
    with running(f"worker {master}", env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
        run = bench(f"run {url} --rate 5 --remote-workers 1 {master} --header 'Authorization: Bearer k'", tmp_path)
        worker = finished(process, tmp_path)
    words = "batchlens 9" if fault == "version" else "set BATCHLENS_HEADER_AUTHORIZATION"
    assert [(each.exit_code, words in each.stderr) for each in (run, worker)] == [(2, True)] * 2
    assert not truth(url)["arrivals_s"]


def test_workers_that_never_join_and_a_busy_port_are_clear_errors(truth_server, tmp_path):
    url = truth_server()
    run = bench(f"run {url} --rate 5 --remote-workers 1 --master 127.0.0.1:{free_port()} --join-timeout 0.2", tmp_path)
    assert run.exit_code == 4
    assert "only 0 of 1 workers joined" in run.stderr
    run = bench(f"run {url} --rate 5 --remote-workers 1 --master {url.removeprefix('http://')}", tmp_path / "out")
    assert run.exit_code == 2
    assert "cannot listen" in run.stderr


def test_a_workers_load_does_not_outlive_its_master(truth_server, tmp_path):
    url, master = truth_server(), f"--master 127.0.0.1:{free_port()}"
    with running(f"worker {master}") as worker:
        with running(f"run {url} -p steady --rate 20 --duration 60 --remote-workers 1 {master}", tmp_path):
            eventually(lambda: truth(url)["arrivals_s"])
        assert "the master went silent" in [worker.stderr.readline() for _ in range(2)][1]
        assert truth(url)["arrivals_s"][-1] - truth(url)["arrivals_s"][0] < 15


def test_other_machines_with_other_clocks_play_one_schedule_until_one_is_unplugged(machines, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHLENS_WORKER_TOKEN", "token-for-this-test")
    here, first, second = machines
    server = [*here, sys.executable, TRUTH_SERVER, "--host=10.77.1.1", "--ttft-ms=100"]
    with (
        subprocess.Popen(server, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as serving,
        running("worker --master 10.77.1.1", prefix=first),
        running("worker --master 10.77.1.1", prefix=[*second, "unshare", "--time", "--monotonic=5000"]),
    ):
        url = serving.stdout.readline().strip()
        line = (
            f"run {url} -p steady --rate 50 --requests 100 --rounds 3 --remote-workers 2 --master 10.77.1.1 --out out"
        )
        with running(line, tmp_path, prefix=here) as process:
            eventually(
                lambda: any(path.stat().st_size for path in tmp_path.glob("out/trials/*measured3/requests.jsonl")), 60
            )
            subprocess.run([*second, "ip", "link", "set", "wire", "down"], check=True)
            run = finished(process, tmp_path)
        fetch = f"import httpx; print(httpx.get('{url}/truth', trust_env=False).text)"
        seen = json.loads(subprocess.check_output([*here, sys.executable, "-c", fetch]))
    requests = run.table("requests", "*measured1").sort_values("due_s")
    offsets_s = np.array(seen["arrivals_s"][:100]) - requests.due_s
    assert np.percentile(np.abs(offsets_s - offsets_s.median()), 75) < 0.005
    assert requests.error.isna().sum() == 100
    assert set(seen["peers"]) == {"10.77.1.1", "10.77.1.2", "10.77.2.2"}
    [lost] = (each["message"] for each in run.result["problems"] if each["code"] == "trials_left_out")
    assert run.exit_code == 0
    assert run.result["requests"]["ok"] == 200
    assert lost.startswith("1 of 3 trials were left out, because the worker")
