"""A real llama-server and a real Triton, which `make test-servers` installs under `.servers/`."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
from pytest import approx

from tests.support.commands import bench, eventually, free_port
from tests.support.paths import ROOT

pytestmark = pytest.mark.servers
SERVERS = ROOT / ".servers"
LLAMA = f"{ROOT}/examples/targets/llama.toml:gguf={SERVERS}/tiny.gguf,threads=1"
ENVIRONMENT = os.environ | {"PATH": f"{SERVERS}/triton/bin:{SERVERS}/llama/bin:{os.environ['PATH']}"}
TRITON_ENVIRONMENT = ENVIRONMENT | {"LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}


def living(name):
    return {each.pid for each in psutil.process_iter(["name"]) if each.info["name"] == name}


def test_llama_cpps_batches_are_its_slots_and_its_closed_connections_are_not_errors(tmp_path):
    before = living("llama-server")
    flags = "-p steady --prompt-tokens 4 --output-tokens 12 --concurrency 8 --requests 1000 --rounds 1"
    run = bench(f"compare {LLAMA},parallel=1 {LLAMA},parallel=4 {flags}", tmp_path, env=ENVIRONMENT)
    one, four = run.summary["results"]
    assert [(each["requests"]["ok"], each["errors"]) for each in (one, four)] == [(1000, {})] * 2
    assert one["batches"]["mean_size"] == approx(1, rel=0.08)
    assert four["batches"]["mean_size"] == approx(4, rel=0.08)
    assert one["batches"]["queue_depth_max"] == 7
    assert four["batches"]["queue_depth_max"] == 4
    assert one["batches"]["queue_ms"] is None
    assert one["tail_ms"] is None
    assert one["batches"]["joined_fraction"] is None
    # With one slot and eight users, a request is being computed for an eighth of its latency.
    assert one["batches"]["compute_ms"] == approx(one["latency_ms"]["mean"] / 8, rel=0.25)
    assert living("llama-server") - before == set()
    assert "listening" in next(run.folder.rglob("server.log")).read_text()


@contextmanager
def triton(*flags):
    ports = free_port(), free_port()
    command = [
        "python",
        ROOT / "tests/servers/triton_target.py",
        f"--port={ports[0]}",
        f"--metrics-port={ports[1]}",
        *flags,
    ]
    url, metrics_url = (f"http://127.0.0.1:{port}" for port in ports)

    def is_ready():
        try:
            return httpx.get(f"{url}/v2/models/toy/ready").is_success
        except httpx.TransportError:
            return False

    with psutil.Popen(command, env=TRITON_ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_ready, 120)
            yield url, f"{metrics_url}/metrics"
        finally:
            family = [process, *process.children(recursive=True)]
            process.send_signal(signal.SIGTERM)
            for each in psutil.wait_procs(family, 10)[1]:
                each.kill()


@pytest.fixture(scope="module")
def toy():
    with triton() as urls:
        yield urls


@pytest.mark.parametrize(("flags", "inputs"), [("--api kserve --metrics-url {}", 1), ("--api kserve-binary", 3)])
def test_tritons_batches_match_its_own_statistics(toy, tmp_path, flags, inputs):
    def statistics():
        [model] = httpx.get(f"{toy[0]}/v2/models/toy/stats").json()["model_stats"]
        return {each["batch_size"]: each["compute_infer"]["count"] for each in model["batch_stats"]}, model[
            "inference_stats"
        ]

    sizes_before, times_before = statistics()
    run = bench(
        f"run {toy[0]} --model toy {flags.format(toy[1])} --concurrency 8 --requests 400 --inputs-per-request {inputs}",
        tmp_path,
    )
    sizes, times = statistics()
    sizes[inputs] -= 1  # Subtract the preflight request.
    sizes = {size: more for size, count in sizes.items() if (more := count - sizes_before.get(size, 0))}
    batches = run.result["batches"]
    assert run.result["requests"]["ok"] == 400
    assert batches["size_counts"] == {str(size): count for size, count in sizes.items()}
    assert batches["mean_size"] == approx(400 * inputs / sum(sizes.values()))
    assert batches["queue_ms"] == approx((times["queue"]["ns"] - times_before["queue"]["ns"]) / 400e6, rel=0.05)
    assert (batches["queue_depth_mean"] is not None) == ("metrics" in flags)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--api kserve --model nope", "unknown model"),
        ("--model toy", "check the URL, --api"),
        ("--api kserve --model toy --inputs-per-request 17", "batch-size must be <= 16"),
    ],
)
def test_a_mistake_is_one_message_in_tritons_own_words(toy, tmp_path, flags, words):
    run = bench(f"run {toy[0]} --rate 1 {flags}", tmp_path)
    assert run.exit_code == 2
    assert words in run.stderr
    assert not run.folder.exists()


def test_a_triton_that_bench_starts_takes_its_setting_and_leaves_no_process(tmp_path):
    before, target = living("tritonserver"), ROOT / "tests/servers/triton.toml"
    run = bench(
        f"compare {target}:delay_us=0 {target}:delay_us=100000 --rate 50 --requests 150 --rounds 1",
        tmp_path,
        env=TRITON_ENVIRONMENT,
    )
    eager, patient = (each["batches"] for each in run.summary["results"])
    assert eager["mean_size"] < 2.5
    assert patient["mean_size"] == approx(6, abs=1.5)
    assert patient["queue_ms"] == approx(60, abs=20)
    assert living("tritonserver") <= before


def test_tritons_traces_give_the_split_that_its_statistics_sum_to(tmp_path):
    with triton(f"--trace={tmp_path}/trace", "--max-queue-delay-us=20000") as (url, _):
        run = bench(f"run {url}/v2/models/toy --triton-trace trace --rate 100 --requests 333", tmp_path)
        [model] = httpx.get(f"{url}/v2/models/toy/stats").json()["model_stats"]
    batches, times = run.result["batches"], model["inference_stats"]
    assert batches["joined_fraction"] == 1
    assert batches["mean_size"] == approx(333 / (model["execution_count"] - 1), rel=0.02)
    assert batches["queue_ms"] == approx(times["queue"]["ns"] / times["queue"]["count"] / 1e6, rel=0.02)
    assert "max_queue_delay_microseconds" in run.summary["findings"][0]["advice"]


def test_timing_alone_shows_that_llama_cpp_queues_for_its_slots(tmp_path):
    flags = "-p steady --output-tokens 32 --concurrency 12 --duration 5 --no-telemetry"
    run = bench(f"run {LLAMA},parallel=4 {flags}", tmp_path, env=ENVIRONMENT)
    assert run.result["batches"]["mean_size"] == approx(4, rel=0.1)
    assert "Raise --parallel" in run.summary["findings"][0]["advice"]


def test_llama_cpp_counts_the_asked_length_and_caches_the_earlier_turns(tmp_path):
    flags = "-p steady --prompt-tokens 151 --output-tokens 8 --turns 3 --concurrency 1 --requests 60"
    first, _, last = bench(f"run {LLAMA},parallel=1 {flags}", tmp_path, env=ENVIRONMENT).result["groups"]
    assert first["prompt_tokens"] == approx(151, rel=0.03)
    assert last["cached_fraction"] > 0.5 > first["cached_fraction"]
