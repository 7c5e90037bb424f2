"""`bench run` against a server with known timing. Time bounds are loose, because benchmarks/ measures speed."""

import resource
import socket

import httpx
import numpy as np
import pytest
from pytest import approx

from tests.support.commands import bench, truth

QUICK = "-p steady --rate 40 --duration 1 --warmup 0 --cooldown 0"


@pytest.mark.slow
def test_times_and_counts_match_the_servers_own(truth_server, tmp_path):
    url = truth_server("--ttft-ms=200", "--itl-ms=20", "--quirk=role-first", "--quirk=bundled")
    run = bench(f"run {url} -p steady --rate 40 --warmup 1 --duration 2 --json", tmp_path)
    result, seen, requests = run.result, truth(url), run.table("requests")
    assert run.stdout == (run.folder / "summary.json").read_text()
    assert result["model"] == "truth"
    assert result["batches"] is None
    assert result["tail_ms"] is None
    assert result["errors"] == {}
    assert len(requests) == requests.id.nunique() == len(seen["arrivals_s"]) > result["requests"]["ok"]
    assert set(requests.phase) == {"warmup", "measured", "cooldown"}
    assert requests.due_s.max() < 4  # Cool-down ends with the measured requests, long before its 10 s.
    assert result["ttft_ms"]["p50"] == approx(np.median(seen["ttft_ms"]), rel=0.1)
    assert result["latency_ms"]["p50"] == approx(np.median(seen["latency_ms"]), rel=0.1)
    assert result["itl_ms"]["p50"] == approx(80, rel=0.1)
    assert result["tpot_ms"]["p50"] == approx(20, rel=0.1)
    assert np.median(np.abs(np.diff(seen["arrivals_s"]) - np.diff(np.sort(requests.due_s)))) < 0.005
    assert seen["connections"] < len(requests) / 2
    assert set(seen["bodies"][0]) == {"model", "messages", "max_tokens", "stream", "stream_options"}


@pytest.mark.load
def test_a_frozen_server_shows_in_the_tail_and_the_trial_stays_valid(truth_server, tmp_path):
    url = truth_server("--ttft-ms=100", "--stall-at-s=1", "--stall-s=2")
    run = bench(f"run {url} -p steady --output-tokens 1 --rate 100 --duration 5 --warmup 0", tmp_path)
    # Two seconds in five are frozen, so the slowest 40% spread evenly over 2 s of waiting.
    assert run.result["latency_ms"]["p90"] == approx(1600, abs=250)
    assert run.result["latency_ms"]["p99"] == approx(2050, abs=250)
    assert run.exit_code == 0
    assert run.result["valid"]
    assert not run.result["overloaded"]


@pytest.mark.load
def test_nothing_caps_the_requests_in_flight(truth_server, tmp_path):
    url = truth_server("--ttft-ms=2500")
    run = bench(f"run {url} {QUICK} --rate 300 --no-stream --api completions", tmp_path)
    assert truth(url)["peak_in_flight"] == run.result["requests"]["ok"] > 250
    assert run.result["ttft_ms"] is None
    assert run.result["itl_ms"] is None
    assert "short_window" in run.problems


@pytest.mark.load
def test_a_closed_loop_holds_its_concurrency_and_staggers_its_start(truth_server, tmp_path):
    url = truth_server("--ttft-ms=200", "--itl-ms=0")
    run = bench(f"run {url} --concurrency 5 --duration 2 --ignore-eos --extra-body '{{\"top_k\": 1}}'", tmp_path)
    seen = truth(url)
    assert seen["peak_in_flight"] == 5
    assert run.result["loop"] == "closed"
    assert run.result["throughput_rps"] == approx(5 / 0.2, rel=0.2)
    assert np.sort(run.table("requests").due_s)[1] > -0.95
    assert seen["bodies"][0]["ignore_eos"]
    assert seen["bodies"][0]["top_k"] == 1


@pytest.mark.load
@pytest.mark.parametrize(
    ("quirk", "cause"),
    [("overload", "http_503"), ("error-in-stream", "error_in_reply"), ("cut", "cut_stream"), ("hang", "timeout")],
)
def test_each_failure_is_counted_once_with_its_cause(truth_server, tmp_path, quirk, cause):
    url = truth_server(f"--quirk={quirk}")
    run = bench(f"run {url} {QUICK} --timeout 1", tmp_path)
    seen = truth(url)
    assert run.result["errors"] == {cause: seen["failed"]}
    assert run.result["error_rate"] == seen["failed"] / len(seen["arrivals_s"])
    assert cause in run.stdout


@pytest.mark.load
@pytest.mark.parametrize("quirk", ["close", "silent-close"])
def test_a_server_that_closes_its_connections_has_no_failures(truth_server, tmp_path, quirk):
    run = bench(f"run {truth_server(f'--quirk={quirk}')} {QUICK} --rate 100 --output-tokens 2", tmp_path)
    assert run.result["errors"] == {}
    assert run.result["requests"]["ok"] > 70


@pytest.mark.load
def test_buffering_and_short_answers_are_flagged(truth_server, tmp_path):
    buffered, short = truth_server("--quirk=buffered"), truth_server("--quirk=short")
    run = bench(f"compare {buffered} {short} {QUICK} --rounds 1", tmp_path)
    first, second = ({problem["code"] for problem in result["problems"]} for result in run.summary["results"])
    assert "buffered_stream" in first - second
    assert "output_length_mismatch" in second - first


@pytest.mark.slow
def test_all_failed_exits_4_and_neither_a_key_nor_markup_gets_through(truth_server, tmp_path):
    secrets = "--header 'Authorization: Bearer sk-hunter2' --extra-body '{\"token\": [\"pw-hunter2\"]}'"
    run = bench(f"run {truth_server('--quirk=echo-key')} {QUICK} {secrets} --prompt-tokens 1", tmp_path)
    assert run.exit_code == 4
    assert run.result["latency_ms"] is None
    assert run.result["error_rate"] == 1
    stored = [path.read_bytes() for path in run.folder.rglob("*") if path.is_file()]
    texts = [run.stdout, run.stderr, *run.table("requests").error_message]
    assert not any(b"hunter2" in data for data in [*stored, *map(str.encode, texts)])
    assert "\x1b" not in run.stdout
    assert r"\[31m\<b\>bad\</b\> \| key \[hidden\]" in (run.folder / "report.md").read_text()


@pytest.mark.load
def test_running_out_of_descriptors_is_the_generators_problem(truth_server, tmp_path):
    run = bench(
        f"run {truth_server('--ttft-ms=1200')} {QUICK} --rate 200",
        tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    assert run.exit_code == 4
    assert list(run.result["errors"]) == ["generator_limit"]
    assert "ulimit" in run.stdout


@pytest.mark.slow
def test_a_url_that_does_not_answer_exits_4(tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        run = bench(f"run http://127.0.0.1:{reserved.getsockname()[1]} --rate 1", tmp_path)
    assert run.exit_code == 4
    assert "does not answer" in run.stderr
    assert {each.name for each in run.folder.iterdir()} == {"junit.xml", "summary.md"}


@pytest.mark.load
def test_https_is_verified_and_its_connections_are_opened_ahead_and_reused(truth_server, tmp_path, pem):
    url = truth_server(f"--pem={pem}")
    assert "--ca-file" in bench(f"run {url} {QUICK}", tmp_path).stderr
    run = bench(f"run {url} {QUICK} --ca-file ca.pem --warmup 1", tmp_path)
    seen = httpx.get(f"{url}/truth", verify=False).json()
    assert run.result["errors"] == {}
    assert run.result["requests"]["ok"] > 20
    assert 8 < seen["connections_before_load"] <= seen["connections"] < len(seen["arrivals_s"]) / 2


@pytest.mark.load
def test_a_broken_tls_record_has_its_own_cause(truth_server, tmp_path, pem):
    run = bench(f"run {truth_server(f'--pem={pem}', '--quirk=bad-tls')} --insecure --rate 20 --requests 8", tmp_path)
    assert run.result["errors"] == {"tls": 2}
    assert run.result["requests"]["ok"] == 6
