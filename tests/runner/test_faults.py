"""Real processes that are stopped, killed, frozen, crowded or out of disk."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from pytest import approx

from tests.support.commands import BENCH, Run, bench, child, eventually, running, serving, truth

pytestmark = pytest.mark.load

QUICK = "--model synthetic -p steady --arrivals even --rate 50 --warmup 0"


def under_load(folder, records=1, trial="*"):
    def count():
        return sum(path.read_bytes().count(b"\n") for path in folder.glob(f"out/trials/{trial}/requests.jsonl"))

    eventually(lambda: count() >= records, 60)


def ended(process, folder):
    stdout, stderr = process.communicate(timeout=90)
    assert "Traceback" not in stderr, stderr
    return Run(process.returncode, stdout, stderr, folder / "out")


def are_gone(processes):
    return all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interrupted_run_reports_what_it_measured_and_cannot_pass(tmp_path, number, exit_code):
    line = f"run none {QUICK} --duration 60 --rounds 1 --slo latency.p50<10s --on-inconclusive pass --out out"
    with running(line, tmp_path) as process:
        under_load(tmp_path, 200)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        time.sleep(0.05)
        process.send_signal(number)  # `timeout` also sends each signal twice.
        run = ended(process, tmp_path)
    assert run.exit_code == exit_code
    assert len(children) == 3
    assert are_gone(children)
    assert run.summary["partial"]
    assert run.result["partial"]
    assert run.summary["verdict"] == "invalid"
    assert run.result["requests"]["failed"] == 0
    assert run.result["throughput_rps"] == approx(50, rel=0.05)
    assert run.result["requests"]["ok"] >= 140 and run.result["batches"]["joined_fraction"] == 1
    assert "PARTIAL" in run.stdout and "PARTIAL" in (run.folder / "report.html").read_text()
    assert len(run.table("requests")) >= 200
    assert bench("report out", tmp_path).exit_code == 4


@pytest.mark.parametrize("workers", [1, 2])
def test_a_killed_run_leaves_no_child_and_all_but_its_last_two_seconds(tmp_path, truth_server, workers):
    url = truth_server()
    line = f"run {url} -p steady --arrivals even --rate 50 --warmup 0 --duration 60 --workers {workers} --out out"
    with running(line, tmp_path) as process:
        under_load(tmp_path, 200)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: are_gone(children), 5)
    run, sent = bench("report out", tmp_path), len(truth(url)["arrivals_s"])
    assert run.exit_code == 4
    assert run.summary["partial"]
    assert run.result["requests"]["failed"] == 0
    assert sent - 100 <= run.result["requests"]["ok"] < sent
    assert "run it again" in bench("gate out out --out gated", tmp_path).stderr


def test_an_engine_that_is_still_loading_leaves_with_its_killed_server(tmp_path):
    (tmp_path / "torch.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(100)")
    with running("serve none --port 0", tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
        eventually((tmp_path / "loading").exists)
        engine = child(process, "targets.engine")
        process.kill()
        eventually(lambda: are_gone([engine]), 5)


def test_a_gate_that_is_killed_between_agreeing_rounds_does_not_pass(tmp_path):
    line = f"gate none none {QUICK} --duration 2 --rounds 5 --tolerance latency.p99=500% --out out"
    with running(line, tmp_path) as process:
        under_load(tmp_path, trial="*2")
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    eventually(lambda: are_gone(children), 5)
    run = bench("report out", tmp_path)
    assert run.exit_code == 4
    assert run.summary["verdict"] == "invalid"
    assert len(children) == 6  # Both servers are up, each with its generator.
    assert min(result["rounds"] for result in run.summary["results"]) >= 1


@pytest.mark.parametrize(
    ("module", "number", "words"),
    [
        ("harness.generator", signal.SIGSTOP, "the load generator fell behind"),
        ("harness.generator", signal.SIGKILL, "the load generator did not finish"),
        ("targets.engine", signal.SIGKILL, "the server ended"),
        ("targets.engine", signal.SIGSTOP, "the server ended"),
        ("targets.server", signal.SIGKILL, "the server ended"),
        ("targets.server", signal.SIGSTOP, "it stopped answering"),
    ],
)
def test_a_process_that_is_killed_or_frozen_invalidates_only_its_own_trial(tmp_path, module, number, words):
    timeout = "--timeout 2" if module == "targets.server" else ""
    with running(f"run none {QUICK} --duration 2 --rounds 2 --cooldown 0 {timeout} --out out", tmp_path) as process:
        under_load(tmp_path, trial="0002*")
        children, victim = psutil.Process(process.pid).children(recursive=True), child(process, module)
        victim.send_signal(number)
        if (module, number) == ("harness.generator", signal.SIGSTOP):
            time.sleep(1)
            victim.resume()
        run = ended(process, tmp_path)
    said = " ".join(run.stdout.split())
    if module == "harness.generator":
        assert run.exit_code == 0, run.stdout
        assert f"1 of 2 trials were left out, because {words}" in said
    else:
        assert run.exit_code == 4, run.stdout
        assert "INVALID" in said
        assert f"in round 2, {words}" in said
    assert run.table("requests", "0001*").error.isna().sum() == 100
    eventually(lambda: are_gone(children), 5)


def test_a_real_disk_that_fills_stops_the_load_and_keeps_the_finished_trials(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    script = f"""
        mkdir disk && mount -t tmpfs -o size=900k tmpfs disk || exit
        "$0" run none {QUICK} --rate 150 --duration 3 --rounds 50 --out disk/out; code=$?
        cp -r disk/out out; exit $code"""
    command = ["unshare", "--mount", "sh", "-c", script, BENCH]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 4, done.stderr
    assert "No space left on device" in done.stderr.splitlines()[-1], done.stderr
    run = bench("report out", tmp_path)
    assert run.summary["partial"] and run.result["requests"]["ok"] >= 450 * done.stderr.count("450 ok") > 0


def test_a_generator_that_cannot_write_its_records_stops_the_run(tmp_path, truth_server):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))

    run = bench(f"run {truth_server()} -p steady --rate 100 --warmup 0 --duration 60", tmp_path, preexec_fn=limit)
    assert run.exit_code == 4
    assert "File too large" in run.stderr
    assert "bench report out" in run.stderr
    assert bench("report out", tmp_path).result["requests"]["ok"] > 100


def test_runs_that_start_at_once_never_share_a_folder_and_are_told_of_each_other(tmp_path):
    line = f"run none {QUICK} --duration 3 --json"
    with running(line, tmp_path) as one, running(line, tmp_path) as other:
        summaries = [json.loads(each.communicate(timeout=60)[0]) for each in (one, other)]
    assert len(list(tmp_path.glob("reports/*/summary.json"))) == 2
    assert all("another_run" in json.dumps(each["results"][0]["problems"]) for each in summaries)
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda _: bench(line, tmp_path), range(2)))
    assert sorted("is not empty" in run.stderr for run in runs) == [False, True]
    assert runs[0].result["requests"]["scheduled"] == 150


def test_at_ten_times_its_capacity_every_request_is_accounted_for_and_the_server_recovers(tmp_path):
    with serving("none:model=synthetic,fixed_ms=20,per_item_ms=0") as url:
        line = f"run {url} -p steady --arrivals even --warmup 0 --cooldown 0 --no-stream --timeout 2"
        over = bench(f"{line} --rate 500 --duration 6", tmp_path)
        after = bench(f"{line} --rate 10 --duration 2 --out after", tmp_path)
        in_flight = [each for each in httpx.get(f"{url}/metrics").text.splitlines() if "in_flight{" in each]
    counts = over.result["requests"]
    assert counts["scheduled"] == 3000
    assert counts["ok"] + over.result["errors"]["timeout"] == 3000
    assert over.result["overloaded"] and len(set(over.table("visits").id) & set(over.table("requests").id)) > 2900
    assert after.result["requests"]["ok"] == 20
    assert after.result["batches"]["queue_depth_max"] <= 1
    assert [float(line.split()[-1]) for line in in_flight] == [0]
