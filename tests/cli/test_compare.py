"""`bench compare` against the reference server, from the command line to the folder and back."""

import json
import os
import shutil

import pytest
from pytest import approx

from tests.support.commands import bench, child, eventually, running, serving

PARTS = ["send_lag", "transport", "fill_wait", "busy_wait", "compute", "padding", "paused", "retrying"]
WAITING = "dynamic:max_batch_size=64,max_wait_ms=200,preferred_batch_sizes=64"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Run the comparison in a folder whose own modules and settings must be ignored."""
    cwd = tmp_path_factory.mktemp("with a space")
    for package in ("harness", "targets", "profiles"):
        (cwd / package).mkdir()
        (cwd / package / "__init__.py").write_text("raise SystemExit('shadowed')")
    (cwd / "locust.conf").write_text("users = nonsense")
    return bench(f"compare none {WAITING} --model synthetic --rate 20 --duration 1.5 --warmup 0.2 --rounds 2", cwd)


def assert_split_adds_up(run):
    requests, split = run.table("requests"), run.table("split").set_index("id")
    succeeded = requests[requests.error.isna()].set_index("id")
    assert set(split.index) == set(succeeded.index)
    parts = split[[f"{part}_ms" for part in PARTS]].loc[succeeded.index]
    assert parts.sum(axis=1).to_numpy() == approx((succeeded.last_output_s - succeeded.due_s) * 1000, abs=1e-4)
    assert parts.min().min() >= 0


@pytest.mark.slow
def test_targets_get_the_same_traffic_and_a_clear_difference_ends_the_rounds(run):
    def traffic(trials):
        requests = run.table("requests", trials).query("phase == 'measured'").sort_values("due_s")
        return requests[["due_s", "requested_prompt_tokens", "requested_output_tokens"]].to_numpy().tolist()

    assert traffic("*none*measured1") == traffic("*dynamic*measured1")
    assert [(each["target"], each["rounds"]) for each in run.summary["results"]] == [("none", 1), (WAITING, 1)]
    assert run.summary["design"]["stopped_by"] == "decided"


@pytest.mark.slow
def test_every_latency_is_the_sum_of_its_parts(run):
    assert_split_adds_up(run)


@pytest.mark.slow
def test_the_tail_is_blamed_on_the_wait_that_was_planted(run):
    unbatched, waiting = run.summary["results"]
    assert max(waiting["tail_ms"], key=waiting["tail_ms"].get) == "fill_wait"
    assert waiting["tail_ms"]["fill_wait"] == approx(200, rel=0.15)
    assert unbatched["batches"]["mean_size"] == 1
    assert waiting["batches"]["mean_size"] > 2
    assert run.summary["comparisons"][0]["ratio"] > 5
    assert [(each["target"], each["code"]) for each in run.summary["findings"]] == [
        ("none", "largest_part"),
        (WAITING, "needless_wait"),
    ]


@pytest.mark.slow
def test_the_table_fits_80_columns_and_names_the_model(run):
    assert max(map(len, run.stdout.splitlines())) <= 80
    assert all(words in run.stdout for words in (WAITING, "synthetic on cpu", "filling batch"))
    assert run.stderr.count("round") == 2


@pytest.mark.slow
def test_the_summary_has_the_documented_keys(run):
    assert set(run.summary) == {
        "format",
        "verdict",
        "earlier_verdict",
        "partial",
        "results",
        "comparisons",
        "rankings",
        "sweep",
        "design",
        "probes",
        "checks",
        "curves",
        "not_gated",
        "findings",
        "capacity",
        "one_lost",
        "tuning",
    }
    keys = """target profile model device loop rounds valid problems overloaded requests errors error_rate offered_rps
    throughput_rps peak_rps goodput_rps output_tokens output_tokens_per_s latency_ms ttft_ms tpot_ms itl_ms send_lag_ms
    batches tail_ms groups"""
    result = run.summary["results"][0]
    assert set(keys.split()) <= set(result)
    assert list(result["tail_ms"]) == PARTS
    assert " ".join(result["latency_ms"]) == "mean p50 p90 p95 p99 p999 max samples"


@pytest.mark.slow
def test_report_rebuilds_every_output_from_the_facts_alone(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "out")
    derived = [
        path
        for name in ("summary.json", "*.md", "*.hlog", "split.*", "*.html", "*.xml", "*.csv")
        for path in tmp_path.rglob(name)
    ]
    before = [path.read_bytes() for path in derived]
    for path in derived:
        path.unlink()
    assert bench("report out", tmp_path).stdout == run.stdout
    assert [path.read_bytes() for path in derived] == before
    assert len(derived) > 14
    next(tmp_path.rglob("requests.parquet")).write_bytes(b"PAR1")
    damaged = bench("report out", tmp_path)
    assert damaged.exit_code == 2
    assert "requests.parquet" in damaged.stderr


@pytest.mark.slow
def test_a_terminal_without_unicode_still_gets_the_table(run):
    plain = bench("report out", run.folder.parent, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert plain.stdout == run.stdout.encode("ascii", "replace").decode()


@pytest.mark.load
def test_with_no_rate_the_peak_is_probed_and_sets_it(tmp_path):
    run = bench("run static:batch_size=4,model=synthetic,fixed_ms=60,per_item_ms=10 --duration 1", tmp_path)
    assert run.result["peak_rps"] == approx(4 / 0.1, rel=0.15)
    assert run.result["rate_rps"] == approx(0.8 * run.result["peak_rps"])
    assert json.loads((run.folder / "manifest.json").read_text())["profiles"][0]["settings"]["rate"] > 0


@pytest.mark.load
def test_an_overloaded_target_is_flagged_and_its_batches_last_as_long_as_their_formula(tmp_path):
    run = bench("run none:model=synthetic,fixed_ms=20 --rate 100 --duration 2 --warmup 0", tmp_path)
    tail = run.result["tail_ms"]
    assert run.result["overloaded"]
    assert max(tail, key=tail.get) == "busy_wait"
    assert run.result["errors"] == {}
    assert run.table("batches").eval("end_s - start_s").quantile(0.1) == approx(0.0206, rel=0.01)


@pytest.mark.load
def test_a_url_that_offers_the_batch_log_gets_the_join(tmp_path):
    with serving("dynamic:model=synthetic") as url:
        run = bench(f"run {url} --rate 50 --duration 1 --warmup 0 --no-stream", tmp_path)
    assert run.result["batches"]["joined_fraction"] == 1
    assert run.result["device"] == "cpu"


@pytest.mark.load
def test_a_production_trace_replays_against_the_torch_model(shared_data, tmp_path):
    trace = shared_data / "traces/azure-2023-code.csv"
    run = bench(
        f"compare dynamic continuous -p {trace} --rate 100 --length-scale 0.03 --duration 2 --rounds 1", tmp_path
    )
    padded, packed = run.summary["results"]
    # At 100/s the trace runs 39 times too fast, and its first 78 s hold 63 rows.
    assert padded["requests"] == packed["requests"] == {"scheduled": 63, "ok": 63, "failed": 0}
    assert padded["batches"]["padding_ratio"] > 0.2
    assert packed["batches"]["padding_ratio"] == 0
    assert_split_adds_up(run)


@pytest.mark.slow
def test_a_device_that_is_not_there_is_bad_input(tmp_path):
    run = bench("compare none none:device=cuda:99 --rate 1", tmp_path)
    assert run.exit_code == 2
    assert "cannot find the device cuda:99" in run.stderr
    assert not run.folder.exists()


@pytest.mark.slow
def test_a_target_that_never_comes_up_exits_4_with_the_end_of_its_log(tmp_path):
    with running("run none --rate 1 --out out", tmp_path) as process:
        eventually(lambda: child(process, "targets.engine")).kill()
        assert process.wait(30) == 4
        assert process.stderr.read().endswith(
            "server.log ends:\nerror: the engine process ended before its model was ready\n"
        )
