"""Real runs against external servers: keys, faults, crashes, and targets that `bench` starts."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from pytest import approx

from tests.support.commands import Run, bench, eventually, running, truth
from tests.support.mock_server import mock_server
from tests.support.paths import ROOT, TRUTH_SERVER
from tests.support.replies import CHAT, vllm

pytestmark = pytest.mark.load
KEY = "sk-hunter2-hunter2"


def holds_key(run):
    stored = [path.read_bytes() for path in run.folder.rglob("*") if path.is_file()]
    tables = [run.table(path.stem).to_csv().encode() for path in run.folder.rglob("*.parquet")]
    return any(b"hunter2" in data for data in [*stored, *tables, run.stdout.encode(), run.stderr.encode()])


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        ("limited", "http_429"),
        ("shed-in-stream", "overload_in_reply"),
        ("garbage", "malformed_reply"),
        ("endless", "endless_stream"),
        ("heartbeats", "only_heartbeats"),
        ("huge", "reply_too_large"),
    ],
)
def test_each_fault_has_its_own_cause_and_the_run_goes_on(truth_server, tmp_path, quirk, cause):
    run = bench(
        f"run {truth_server(f'--quirk={quirk}')} -p steady --output-tokens 2 --rate 8 --requests 8 --timeout 3",
        tmp_path,
    )
    assert run.result["errors"] == {cause: 2}
    assert run.result["requests"]["ok"] == 6
    assert bool(run.result["error_samples"][cause])


@pytest.mark.parametrize(
    ("quirk", "cause", "chunks"),
    [
        *((quirk, None, 8) for quirk in ("role-first", "comments", "crlf", "split", "reasoning", "no-usage", "close")),
        ("bundled", None, 2),
        ("error-in-stream", "error_in_reply", 8),
        ("cut", "cut_stream", 8),
        ("overload", "http_503", 8),
    ],
)
def test_the_quirks_of_other_servers_are_handled(shared_data, tmp_path, quirk, cause, chunks):
    command = [
        sys.executable,
        shared_data.parent / "tools/truth_server.py",
        "--ttft-ms=200",
        "--itl-ms=50",
        f"--quirk={quirk}",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            run = bench(f"run {url} -p steady --prompt-tokens 8 --output-tokens 8 --rate 80 --requests 40", tmp_path)
            result, seen = run.result, truth(url)
        finally:
            server.kill()
    assert result["errors"] == ({cause: 10} if cause else {})
    assert result["output_tokens"] == 8 * result["requests"]["ok"]
    assert [result[name]["p50"] for name in ("ttft_ms", "latency_ms")] == approx(
        [seen[name]["p50"] for name in ("ttft_ms", "latency_ms")], rel=0.1
    )
    assert result["itl_ms"]["p50"] == approx(400 / chunks, rel=0.1)
    assert result["tpot_ms"]["p50"] == approx(50, rel=0.1)
    assert set(run.table("requests").query("error.isna()").chunks) == {chunks}
    assert ("tokens_are_chunks" in run.problems) == (quirk == "no-usage")


def test_a_key_reaches_only_its_own_target_and_no_echo_of_it_is_kept(tmp_path):
    def echo(request):
        first = request.headers["x-request-id"].startswith("preflight")
        return CHAT if first else (500, json.dumps(request.headers).encode(), {})

    models = {"/v1/models": {"data": [{"id": f"m-{KEY}"}]}, "/v1/chat/completions": echo}
    with (
        mock_server(models) as (keyed, at_keyed),
        mock_server({"/v1/models": {"data": [{"id": "m"}]}, "/v1/chat/completions": CHAT}) as (other, at_other),
        mock_server({"/metrics": vllm(0, 0, model=KEY).encode()}) as (metrics, at_metrics),
    ):
        (tmp_path / "t.toml").write_text(f"url = '{keyed}'\napi_key_env = 'MY_KEY'\nmetrics_url = '{metrics}/metrics'")
        run = bench(
            f"compare t.toml {other} --rate 20 --requests 5 --rounds 1", tmp_path, env=os.environ | {"MY_KEY": KEY}
        )
    assert {request.headers["authorization"] for request in at_keyed} == {f"Bearer {KEY}"}
    assert {request.headers.get("authorization") for request in at_other + at_metrics} == {None}
    assert run.summary["results"][0]["errors"] == {"http_500": 5}
    assert not holds_key(run)


def test_metrics_are_found_on_an_ipv6_origin_and_a_bypassed_proxy_is_reported(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")

    def metrics(_):
        served = sum(request.method == "POST" for request in seen)
        return vllm(3 * served, served).encode()

    with (
        mock_server({"/v1/chat/completions": CHAT, "/metrics": metrics}, "::1") as (url, seen),
        mock_server({}) as (proxy, at_proxy),
    ):
        environment = os.environ | {"http_proxy": proxy, "no_proxy": ""}
        run = bench(f"run {url} --model m --rate 20 --requests 10", tmp_path, env=environment)
    assert run.result["batches"]["mean_size"] == 3
    assert "proxy_bypassed" in run.problems
    assert at_proxy == []
    summary = (run.folder / "summary.json").read_text()
    assert bench("report out --json", tmp_path).stdout == summary


@pytest.mark.parametrize(
    ("number", "flags", "cause"),
    [(signal.SIGKILL, "--workers 2", "refused"), (signal.SIGSTOP, "--timeout 1", "timeout")],
)
def test_a_target_that_stays_down_ends_the_run_early_with_what_was_measured(tmp_path, number, flags, cause):
    with psutil.Popen(
        [sys.executable, TRUTH_SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        url = server.stdout.readline().strip()
        with running(
            f"run {url} -p steady --rate 20 --duration 10m --warmup 0 --rounds 2 {flags} --out out", tmp_path
        ) as process:
            try:
                eventually(lambda: len(truth(url)["latency_ms"]) >= 20)
                server.send_signal(number)
                run = Run(process.wait(90), *process.communicate(), tmp_path / "out")
            finally:
                server.kill()
    assert run.exit_code == 4
    assert "stopped answering" in run.stderr
    assert "target_died" in run.problems
    assert run.result["rounds"] == 1
    assert run.result["requests"]["ok"] >= 20
    assert run.result["errors"][cause] > 100
    assert run.result["offered_rps"] == approx(20, rel=0.25)


def test_a_batcher_that_is_not_ours_gets_the_full_join_with_each_setting(tmp_path):
    target = f"{ROOT}/examples/targets/small-batcher.toml:python={sys.executable}"
    run = bench(
        f"compare {target},wait_ms=0 {target},wait_ms=100 -p steady --rate 60 --requests 120 --rounds 1", tmp_path
    )
    eager, patient = run.summary["results"]
    assert [each["batches"]["joined_fraction"] for each in (eager, patient)] == [1, 1]
    assert patient["tail_ms"]["fill_wait"] == approx(100, abs=10)
    assert patient["batches"]["mean_size"] == approx(7, abs=1.5)
    assert eager["batches"]["mean_size"] < 2.5
    split = run.table("split").set_index("id")
    assert np.allclose(split.drop(columns="latency_ms").sum(axis=1), split.latency_ms, atol=1e-4)


def with_a_daemon(tmp_path, then):
    """A command that prints its key, and leaves behind a process in another session that ignores SIGTERM."""
    daemon = "(setsid sh -c 'trap \"\" TERM; echo $$ > daemon.pid; exec sleep 100' &)"
    command = json.dumps(
        ["sh", "-c", f"echo key ${{SERVER_TOKEN}} {{port}} $1; {daemon}; {then}", "--hf-token", "other-hunter2"]
    )
    (tmp_path / "t.toml").write_text(
        f"url = 'http://127.0.0.1:{{port}}'\n[request]\npath = '/score'\nbody.text = '{{prompt}}'\n"
        f"[start]\ncommand = {command}\nenvironment.SERVER_TOKEN = '{KEY}'\nstop_timeout_s = 0.5\nready_timeout_s = 3"
    )


def daemon_is_gone(tmp_path):
    pid = int((tmp_path / "daemon.pid").read_text())
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


@pytest.mark.parametrize(
    ("then", "exit_code", "words"),
    [
        (f"{sys.executable} {ROOT}/examples/small_batcher.py {{port}} 0", 0, "5 ok"),
        ("sleep 0.5; exit 7", 4, "ended with code 7 before it was ready"),
        ("sleep 100", 4, "not ready within 3 s"),
    ],
)
def test_a_started_target_ends_with_all_its_children_and_its_log_is_kept_without_keys(tmp_path, then, exit_code, words):
    with_a_daemon(tmp_path, then)
    run = bench("run t.toml --rate 20 --requests 5", tmp_path)
    assert run.exit_code == exit_code
    assert words in run.stderr
    assert daemon_is_gone(tmp_path)
    assert not holds_key(run)
    assert "key [hidden]" in next(run.folder.rglob("server.log")).read_text()


def test_a_started_target_does_not_outlive_a_killed_bench(tmp_path):
    with_a_daemon(tmp_path, "sleep 100")
    with running("run t.toml --rate 20", tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}):
        eventually(lambda: (tmp_path / "daemon.pid").exists() and (tmp_path / "daemon.pid").read_text())
    eventually(lambda: daemon_is_gone(tmp_path) and not list(tmp_path.glob("tmp*/log")))


def test_another_server_on_the_port_is_never_measured_in_its_place(truth_server, tmp_path):
    (tmp_path / "t.toml").write_text(f"url = '{truth_server()}'\nstart.command = ['true']")
    run = bench("run t.toml --rate 1", tmp_path)
    assert run.exit_code == 2
    assert "already listens" in run.stderr
