"""`bench gate`, `run --slo` and `capacity`, and the Python API, as real processes against servers of known speed."""

import json
import os
import shutil
import subprocess
import sys
from xml.etree.ElementTree import parse

import psutil
import pytest

from tests.support.commands import bench, eventually, running, truth
from tests.support.paths import ROOT

pytestmark = pytest.mark.load
QUICK = "--rate 200 --duration 1 --warmup 0.1 --output-tokens 1"
EXAMPLES = ROOT / "examples/ci"


def verdicts(run):
    return {check["rule"]: check["verdict"] for check in run.summary["checks"]}


def test_a_gate_from_a_config_file_fails_a_slower_url_and_writes_for_ci(truth_server, tmp_path):
    quick, slow = truth_server("--ttft-ms", 30), truth_server("--ttft-ms", 90)
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/slow.toml").write_text(f'url = "{slow}"')
    (tmp_path / "ci/bench.toml").write_text(f'targets = ["{quick}", "new=slow.toml"]\nconcurrency = 4\nrounds = 3')
    run = bench(f"gate --config ci/bench.toml {QUICK}", tmp_path, env=os.environ | {"GITHUB_STEP_SUMMARY": "step.md"})
    assert run.exit_code == 1
    assert verdicts(run)["cost=10%"] == verdicts(run)["latency.p50=25%"] == "fail"
    assert run.summary["results"][1]["loop"] == "open"
    assert run.summary["not_gated"] == ["tpot.p50=25%: not gated, as the baseline's replies have no tpot"]
    assert run.summary["checks"][0]["value"] == pytest.approx(3, rel=0.15)
    assert parse(run.folder / "junit.xml").find("*/testcase[@name='latency.p50=25%']/failure") is not None
    assert (tmp_path / "step.md").read_text().startswith("## bench gate: FAIL")
    assert bench("report out", tmp_path).exit_code == 1


def test_a_stored_side_supplies_its_workload_and_refuses_another(truth_server, tmp_path):
    url = truth_server("--ttft-ms", 40)
    stored = bench(f"run {url} {QUICK} --rounds 5 --seed 7 --slo 'latency.p90<500ms' --out base", tmp_path)
    assert stored.exit_code == 0
    assert stored.summary["results"][0]["goodput_rps"] > 150
    run = bench(f"gate base {url} --tolerance latency.p50=50%", tmp_path)
    before, after = (run.table("requests", f"*-{side}*measured1") for side in ("baseline", "http"))
    assert run.exit_code == 0
    assert sorted(before.query("phase == 'measured'").due_s) == sorted(after.query("phase == 'measured'").due_s)
    assert "other_machine" not in run.problems
    refused = bench(f"gate base {url} --rate 100 --out other", tmp_path)
    assert refused.exit_code == 2
    assert "rate is 200.0 there and 100.0 here" in refused.stderr

    assert "rate is 200.0 there and 9.0 here" in bench("gate base base --rate 9 --out other", tmp_path).stderr

    manifest = json.loads((tmp_path / "base/manifest.json").read_text())
    manifest["machine"]["cores"] = 96
    (tmp_path / "base/manifest.json").write_text(json.dumps(manifest))
    both = bench(f"gate base out:{url} --tolerance latency.p50=50% --out both", tmp_path)
    assert both.exit_code == 0
    assert "cores 96" in " ".join(both.stdout.split())
    shutil.rmtree(tmp_path / "base")
    assert bench("report both", tmp_path).stdout == both.stdout


def test_an_inconclusive_gate_keeps_to_its_rounds_and_exits_3(truth_server, tmp_path):
    url = truth_server()
    run = bench(f"gate {url} {url} {QUICK} --rounds 1 --tolerance latency.p99.9=10%", tmp_path)
    assert run.exit_code == 3
    assert [each["rounds"] for each in run.summary["results"]] == [1, 1]


def test_a_halved_peak_fails_the_saturating_trials_though_latency_holds(tmp_path):
    mode = "dynamic:model=synthetic,fixed_ms=40,per_item_ms=0,max_wait_ms=0,max_batch_size="
    run = bench(
        f"gate {mode}8 {mode}4 --rate 10 --duration 1 --warmup 0 --rounds 3 --tolerance throughput=10%", tmp_path
    )
    assert run.exit_code == 1
    assert run.summary["checks"][0]["value"] == pytest.approx(0.5, rel=0.1)


def test_a_candidate_that_crashes_under_load_fails(tmp_path):
    with running(
        "gate a=none b=none --model synthetic --rate 50 --duration 2 --tolerance latency.p50=10% --out out", tmp_path
    ) as process:
        eventually(lambda: any(path.stat().st_size for path in tmp_path.glob("out/trials/*-b-*/requests.jsonl")), 60)
        children = psutil.Process(process.pid).children(recursive=True)
        next(each for each in children if "targets.engine" in each.cmdline()).kill()
        assert process.wait(60) == 1
        assert "must not crash" in process.stdout.read()


def test_an_slo_on_what_the_replies_lack_exits_2(truth_server, tmp_path):
    run = bench(f"run {truth_server()} {QUICK} --slo 'tpot.p50<1s'", tmp_path)
    assert run.exit_code == 2
    assert "have no tpot" in run.stderr


def test_capacity_stays_under_max_rate(truth_server, tmp_path):
    url = truth_server()
    run = bench(
        f"capacity {url} --slo 'latency.p50<1s' --rate 80 --max-rate 100 "
        "--duration 1 --warmup 0 --output-tokens 1 --launch-rate 50",
        tmp_path,
    )
    [found] = run.summary["capacity"]
    assert run.exit_code == 0
    assert found["max_rps"] == 100
    assert found["limited_by"] == "--max-rate"
    assert found["headroom"] == 1
    assert len(truth(url)["arrivals_s"]) < 7 * 130


def test_the_api_runs_inside_a_users_pytest_without_patching_it(truth_server, tmp_path):
    (tmp_path / "test_mine.py").write_text(f"""
import socket, sys
import pytest
import harness

def test_it(tmp_path):
    before = socket.socket
    outcome = harness.run("{truth_server()}", rate=200, duration=2, rounds=1, output_tokens=1,
                          slo="latency.p50<1ms", out=tmp_path / "a")
    assert (outcome.verdict, outcome.exit_code, outcome.summary.checks[0].limit) == ("fail", 1, 1)
    assert "FAIL" in str(outcome)
    assert harness.gate(outcome.folder, outcome.folder, tolerance="latency.p50=50%", out=tmp_path / "b").exit_code == 0
    with pytest.raises(harness.InputError, match="did you mean 'rounds'"):
        harness.compare("none", round=3)
    assert socket.socket is before and "gevent" not in before.__module__ and "torch" not in sys.modules
""")
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


def test_the_example_config_serves_run_too(tmp_path):
    run = bench(f"run dynamic --config {EXAMPLES / 'bench.toml'} --rounds 1 --duration 1", tmp_path)
    assert list(verdicts(run)) == ["latency.p99<100ms", "error_rate<1%"]
    assert run.result["rate_rps"] == 400


def test_a_stored_side_refuses_other_requests_and_two_live_sides_name_them(truth_server, tmp_path):
    url = truth_server()
    for name in ("true", "false"):
        (tmp_path / f"{name}.toml").write_text(f"url = '{url}'\nextra_body.kwargs.enable_thinking = {name}")
    live = bench(f"gate a=true.toml b=false.toml {QUICK} --rounds 2", tmp_path)
    assert "differ from the baseline's in extra_body.kwargs.enable_thinking" in " ".join(live.stdout.split())
    for candidate in ("false.toml", "out:b"):
        refused = bench(f"gate out:a {candidate} --out other", tmp_path)
        assert refused.exit_code == 2
        assert "extra_body.kwargs.enable_thinking" in refused.stderr
