"""How often `bench` starts a server, and which servers are up together, by the servers' own account."""

import json
import os
import signal
import sys
from itertools import accumulate

import pytest

from tests.support.commands import bench, eventually, running, truth
from tests.support.paths import TRUTH_SERVER

pytestmark = pytest.mark.load
QUICK = "--rate 100 --output-tokens 1 --duration 1 --warmup 0.1"
SERVER = """
import runpy, signal, sys, asyncio
note = lambda event: print(event, file=open("events", "a"), flush=True)
note("start")
signal.signal(signal.SIGTERM, lambda *_: (note("stop"), sys.exit()))
Server = runpy.run_path(sys.argv[1])["Server"]
options = type("Options", (), {"quirk": [], "ttft_ms": float(sys.argv[3]), "itl_ms": 5, "stall_at_s": 0, "stall_s": 0})
async def main():
    await (await asyncio.start_server(Server(options).serve, "127.0.0.1", int(sys.argv[2]))).serve_forever()
asyncio.run(main())
"""


def write_target(folder, *lines):
    (folder / "server.py").write_text(SERVER)
    command = json.dumps([sys.executable, "server.py", str(TRUTH_SERVER), "{port}", "{ms}"])
    start = "\n".join([f"command = {command}", "ready = '/truth'", *lines])
    (folder / "t.toml").write_text(f"url = 'http://127.0.0.1:{{port}}'\n[settings]\nms = 20\n[start]\n{start}")


def events(folder):
    return (folder / "events").read_text().split()


def most_running(folder):
    return max(accumulate(1 if each in ("start", "resume") else -1 for each in events(folder)))


@pytest.mark.parametrize(("flag", "starts"), [("", 1), ("--fresh", 5)])
def test_an_slo_run_starts_its_server_once_unless_it_is_fresh(tmp_path, flag, starts):
    write_target(tmp_path)
    run = bench(f"run t.toml {QUICK} --slo 'latency.p50<1s' {flag}", tmp_path)
    assert run.exit_code == 0
    assert events(tmp_path).count("start") == starts
    assert run.summary["design"]["starts"] == starts


def test_two_commands_never_run_at_once_and_a_gate_starts_at_most_four(tmp_path):
    write_target(tmp_path)
    run = bench(f"gate a=t.toml b=t.toml:ms=60 {QUICK} --budget 12 --tolerance latency.p50=10%", tmp_path)
    assert run.exit_code == 1
    assert run.summary["design"]["kind"] == "blocked"
    assert events(tmp_path).count("start") <= 4
    assert most_running(tmp_path) == 1


def test_commands_that_coexist_start_once_and_are_up_together(tmp_path):
    write_target(tmp_path, "coexist = true")
    run = bench(f"gate a=t.toml b=t.toml {QUICK} --tolerance latency.p50=25%", tmp_path)
    assert run.exit_code == 0
    assert events(tmp_path).count("start") == most_running(tmp_path) == 2
    assert bench("report out", tmp_path).stdout == run.stdout


def test_pause_and_resume_take_the_place_of_a_restart(tmp_path):
    write_target(tmp_path, *(f"{name} = ['sh', '-c', 'echo {name} >> events']" for name in ("pause", "resume")))
    run = bench(f"compare a=t.toml b=t.toml {QUICK} --rounds 3", tmp_path)
    assert run.exit_code == 0
    assert events(tmp_path).count("start") == 2
    # The order is A B, B A, so each round after the first resumes one server. The run may know its answer after two.
    rounds = max(result["rounds"] for result in run.summary["results"])
    assert events(tmp_path).count("resume") == rounds - 1 >= 1
    assert most_running(tmp_path) == 1


def test_a_pause_that_fails_ends_the_run_and_names_the_key(tmp_path):
    write_target(tmp_path, "pause = ['false']", "resume = ['true']")
    run = bench(f"compare a=t.toml b=t.toml {QUICK} --rounds 2", tmp_path)
    assert run.exit_code == 4
    assert "check `pause` in its file" in " ".join(run.stderr.split())


def test_two_urls_get_the_same_requests_and_no_prompt_twice(truth_server, tmp_path):
    urls = truth_server(), truth_server()
    run = bench(f"gate {' '.join(urls)} {QUICK} --tolerance latency.p99=100% --rounds 2", tmp_path)
    assert run.summary["design"]["kind"] == "interleaved"
    measured = [
        run.table("requests", f"*{url.rpartition(':')[2]}*sliced*").query("phase == 'measured'").sort_values("due_s")
        for url in urls
    ]
    assert measured[0].requested_prompt_tokens.tolist() == measured[1].requested_prompt_tokens.tolist()
    prompts = [body["messages"][-1]["content"] for body in truth(urls[0])["bodies"]]
    assert len(set(prompts)) == len(prompts)


def test_a_stored_baseline_of_one_round_gives_a_verdict_and_no_errors_is_a_pass(truth_server, tmp_path):
    url = truth_server()
    bench(f"run {url} --rate 20 --output-tokens 1 --duration 3 --out base", tmp_path)
    run = bench(f"gate base {url} --tolerance latency.p50=50%", tmp_path)
    assert [check["verdict"] for check in run.summary["checks"]] == ["pass", "pass"]
    assert "stored_side" in run.problems


def test_an_interruption_during_a_probe_reports_the_throughput_so_far(tmp_path):
    with running("run none:model=synthetic,fixed_ms=20,per_item_ms=0 --out out", tmp_path) as process:
        eventually(
            lambda: sum(each.read_bytes().count(b"\n") for each in tmp_path.glob("out/*/*probe/requests.jsonl")) > 50
        )
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=60)
    [probe] = json.loads((tmp_path / "out/summary.json").read_text())["probes"]
    assert process.returncode == 130
    assert probe["peak_rps"] == pytest.approx(50, rel=0.2)
    assert "reached" in stdout


@pytest.mark.parametrize("pin", [False, True])
def test_a_command_is_pinned_only_if_its_file_asks_and_its_log_holds_no_password(tmp_path, pin):
    write_target(tmp_path, f"pin = {str(pin).lower()}", "environment = { STORE = 'redis://ann:hunter22@db/0' }")
    report = "import os; print(len(os.sched_getaffinity(0)), 'cores', os.environ['STORE'], flush=True)"
    (tmp_path / "server.py").write_text(report + SERVER)
    log = next(bench(f"run t.toml {QUICK}", tmp_path).folder.rglob("server.log")).read_text()
    cores = len(os.sched_getaffinity(0))
    assert (int(log.split()[0]) < cores) == (pin and cores > 1)
    assert "redis://ann:[hidden]@db/0" in log


@pytest.mark.parametrize("targets", ["run t.toml", "compare none t.toml"])
def test_a_started_server_is_refused_on_the_default_lengths_before_any_target_is_loaded(tmp_path, targets):
    write_target(tmp_path)
    run = bench(f"{targets} --rate 5 --slo 'latency.p50<1s'", tmp_path)
    assert run.exit_code == 2
    assert f"bench {targets} " in run.stderr
    assert events(tmp_path) == ["start", "stop"]
    assert not list(tmp_path.glob("out/trials/*/trial.json"))
