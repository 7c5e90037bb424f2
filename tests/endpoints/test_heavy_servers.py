"""The other real servers, from their files in examples/targets. `make test-all-servers` installs all but vLLM."""

import json
import os
import re
import secrets
import statistics
import subprocess

import httpx
import pytest
from pytest import approx

from tests.support.commands import bench, free_port
from tests.support.paths import ROOT
from tests.support.real_servers import SERVERS, llama, started

pytestmark = pytest.mark.heavy_servers
TARGETS = ROOT / "examples/targets"
WHOLE = "-p steady --warmup 0 --cooldown 0"


def environment_of(server, **more):
    return os.environ | {"PATH": f"{SERVERS}/{server}/bin:{os.environ['PATH']}", "PYTHONPATH": str(ROOT), **more}


def log_of(run):
    return next(run.folder.rglob("server.log")).read_text()


def valid_result(run):
    assert run.exit_code == 0, run.stderr
    assert (run.result["valid"], run.result["errors"]) == (True, {})
    return run.result


@pytest.mark.parametrize(
    ("server", "target"),
    [
        ("mlserver", "mlserver.toml"),
        ("mlserver", "mlserver.toml:url=grpc://127.0.0.1:{port2}/v2/models/toy"),
        ("torchserve", "torchserve.toml:logs=logs"),
        ("ray", "ray-serve.toml"),
    ],
)
def test_the_mean_batch_is_the_one_that_the_model_saw(tmp_path, server, target):
    environment = environment_of(server, RAY_DEDUP_LOGS="0")
    run = bench(f"run {TARGETS}/{target} {WHOLE} --rate 60 --duration 15", tmp_path, env=environment)
    sizes = list(map(int, re.findall(r"batch of (\d+)", log_of(run))))
    found = valid_result(run)["batches"]["mean_size"] or run.result["timing"]["mean_size"]
    print(found, statistics.mean(sizes))
    assert found == approx(statistics.mean(sizes), rel=0.1)


def test_litserves_batch_log_holds_every_request(tmp_path):
    target = f"{TARGETS}/litserve.toml:log={tmp_path}/log.jsonl"
    result = valid_result(
        bench(f"run {target} {WHOLE} --rate 60 --duration 5", tmp_path, env=environment_of("litserve"))
    )
    assert result["batches"]["joined_fraction"] == 1


@pytest.fixture(scope="module")
def ollama_environment(tmp_path_factory):
    """It has the model `tiny`."""
    home, address = tmp_path_factory.mktemp("ollama"), f"127.0.0.1:{free_port()}"
    environment = environment_of("ollama", HOME=str(home), OLLAMA_HOST=address, OLLAMA_NO_CLOUD="1")
    (home / "Modelfile").write_text(f"FROM {SERVERS}/tiny.gguf\nPARAMETER num_thread 1\n")
    with started(["ollama", "serve"], f"http://{address}/api/version", environment):
        subprocess.run(["ollama", "create", "tiny"], cwd=home, env=environment, check=True, capture_output=True)
    return environment


@pytest.mark.parametrize("route", ["api/chat", "api/generate"])
def test_ollamas_own_times_show_the_queue_for_its_slots(tmp_path, ollama_environment, route):
    target = f"{TARGETS}/ollama.toml:parallel=2,url=http://127.0.0.1:{{port}}/{route}"
    flags = "-p steady --output-tokens 32 --concurrency 6 --duration 8"
    result = valid_result(bench(f"run {target} {flags}", tmp_path, env=ollama_environment))
    print(result["batches"], result["latency_ms"])
    assert result["timing"]["max_size"] == 2
    # With two slots and six users, a request is being computed for a third of its latency.
    assert result["batches"]["compute_ms"] == approx(result["latency_ms"]["mean"] / 3, rel=0.2)
    assert result["batches"]["queue_ms"] == approx(result["latency_ms"]["mean"] * 2 / 3, rel=0.2)


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_litellm_passes_on_the_tokens_of_the_server_behind_it(tmp_path, route):
    environment = environment_of("litellm", LITELLM_MASTER_KEY=f"sk-{secrets.token_hex(32)}")
    with llama("--parallel", "2") as url:
        keys = f"upstream={url}/v1,url=http://127.0.0.1:{{port}}/v1/{route},metrics_url={url}/metrics"
        flags = "-p steady --output-tokens 16 --concurrency 4 --requests 40"
        result = valid_result(bench(f"run {TARGETS}/litellm.toml:{keys} {flags}", tmp_path, env=environment))
    print(result["batches"], result["timing"])
    assert result["output_tokens"] == 40 * 16
    assert 1 < result["batches"]["mean_size"] <= 2


def test_tensorflow_decodes_a_tensor_of_every_type(tmp_path):
    command = ["python", str(ROOT / "tests/servers/tf_serving_stand_in.py"), "{port}"]
    url = "grpc://127.0.0.1:{port}/v1/models/m/versions/7:predict"
    (tmp_path / "tf.toml").write_text(f'url = "{url}"\n[start]\ncommand = {json.dumps(command)}')
    run = bench(
        "run tf.toml --rate 20 --requests 20 --inputs-per-request 2", tmp_path, env=environment_of("tf-serving")
    )
    assert valid_result(run)["requests"]["ok"] == 20
    *spec, inputs = json.loads(re.findall(r"(?m)^\[.*", log_of(run))[-1])
    assert (spec, len(inputs)) == (["m", 7, "serving_default"], 14)
    assert inputs == {name: [name, [2, 3]] for name in inputs}


def vllm(model, *flags):
    if not (python := os.environ.get("BATCHLENS_TEST_VLLM_PYTHON")):
        pytest.skip("set BATCHLENS_TEST_VLLM_PYTHON to the Python of an environment that has vLLM")
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--host", "127.0.0.1"]
    command += ["--port", str(port := free_port()), "--dtype", "float32", "--enforce-eager", *flags]
    settings = {"VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}
    return f"http://127.0.0.1:{port}", started(command, f"http://127.0.0.1:{port}/health", environment, 600)


def vllm_counter(url, name):
    return sum(map(float, re.findall(rf"(?m)^vllm:{name}{{.*}} (.*)", httpx.get(f"{url}/metrics").text)))


def test_vllm_fills_its_slots_over_each_api(tmp_path):
    url, server = vllm("HuggingFaceTB/SmolLM2-135M-Instruct", "--max-model-len", "1024", "--max-num-seqs", "4")
    with server:
        for route in ("chat/completions", "responses", "messages"):
            flags = f"-p steady --output-tokens 16 --concurrency 8 --requests 32 --out {route[:4]}"
            result = valid_result(bench(f"run {url}/v1/{route} {flags}", tmp_path))
            print(route, result["batches"], result["timing"], result["output_tokens"])
            assert result["timing"]["mean_size"] == approx(result["batches"]["mean_size"], rel=0.1)
            assert result["timing"]["max_size"] == 4


@pytest.mark.parametrize(
    ("model", "route", "flags", "inputs"),
    [
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "v2/rerank", "--inputs-per-request 4", 4),
        ("openai/whisper-tiny", "v1/audio/transcriptions", """--extra-body '{"language": "en"}'""", 1),
    ],
)
def test_vllm_counts_as_many_documents_and_recordings_as_we_do(tmp_path, model, route, flags, inputs):
    url, server = vllm(model)
    with server:
        run = bench(f"run {url}/{route} -p steady --concurrency 2 --requests 6 {flags}", tmp_path)
        print(run.stdout)
        assert valid_result(run)["requests"]["ok"] == 6
        assert vllm_counter(url, "request_success_total") == 7 * inputs  # One is the first check.
