"""Tests of the reference server on a real CUDA device. `make test-gpu` runs them."""

import random

import httpx
import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from targets.models.backends.self_check import TOLERANCES
from targets.models.llama import Llama
from targets.models.loading import load_model
from targets.scheduling.work import Job, Row
from targets.settings import InputError
from tests.support.commands import bench, eventually, serving
from tests.support.inference import CHUNKED, MODES, REQUESTS, assert_bfloat16_agrees_with_float32, embed, serve
from tests.support.virtual_clock import deployment_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]

CUDA = "device=cuda,kv_blocks=400"


@pytest.fixture(autouse=True)
def free_memory():
    """Release cached GPU memory after each test, for the servers that the next test starts."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def cpu_tokens():
    return serve("none:attention=plain", REQUESTS)[0]


@pytest.mark.parametrize("mode", [*MODES, CHUNKED, "continuous:cuda_graphs=false,", "continuous:block_size=5,"])
def test_paged_attention_in_float32_gives_the_tokens_of_the_plain_backend_on_the_cpu(mode, cpu_tokens):
    assert serve(f"{mode}{CUDA},dtype=float32,attention=paged", REQUESTS)[0] == cpu_tokens


def test_a_preempted_request_gets_the_same_tokens(cpu_tokens):
    tokens, batches = serve("continuous:device=cuda,kv_blocks=78,block_size=4,dtype=float32,attention=paged", REQUESTS)
    assert tokens == cpu_tokens
    assert any(batch.preemptions for batch in batches)


@pytest.mark.parametrize("mode", ["dynamic:", CHUNKED])
def test_the_plain_backend_needs_neither_cudnn_nor_the_math_kernel(mode, cpu_tokens):
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert serve(f"{mode}{CUDA},dtype=float32,attention=plain", REQUESTS)[0] == cpu_tokens
        assert_bfloat16_agrees_with_float32(f"{CUDA},attention=plain")


def test_the_1b_model_in_float32_gives_the_tokens_of_the_plain_backend():
    requests = [(random.Random(size).choices(range(100_000), k=size), 16) for size in (1, 100, 1025, 2500)]
    paged, plain = (
        serve(f"continuous:model=random-1b,{CUDA},dtype=float32,attention={name}", requests)[0]
        for name in ("paged", "plain")
    )
    assert paged == plain
    assert len(set(plain[1][-16:])) > 8  # A model that is stuck on one token would agree with anything.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_1b_model_passes_its_self_check_with_a_margin_and_sizes_its_cache_from_free_memory(dtype):
    free_bytes, _ = torch.cuda.mem_get_info()
    model = load_model(deployment_of(f"continuous:model=random-1b,device=cuda,dtype={dtype}"))
    assert model.traits.attention == "paged"
    assert model.self_check_error < TOLERANCES[getattr(torch, dtype)] / 2
    weight_bytes, token_bytes = 1.236e9 * 2, 16 * 2 * 8 * 64 * 2
    expected_tokens = min(0.8 * (free_bytes - weight_bytes) / token_bytes, 2**21)
    assert model.traits.kv_blocks * 16 == pytest.approx(expected_tokens, rel=0.05)


def test_cuda_defaults_to_bfloat16_and_agrees_with_the_cpu():
    assert_bfloat16_agrees_with_float32(f"{CUDA},attention=paged")
    models = [load_model(deployment_of(f"none:model=tiny-encoder,device={name}")) for name in ("cpu", "cuda")]
    exact, rough = (embed(model, [prompt for prompt, _ in REQUESTS]) for model in models)
    assert np.sum(exact * rough, axis=1).min() > 0.99


def test_a_decode_step_is_one_graph_with_one_transfer_each_way():
    model = load_model(deployment_of(f"continuous:{CUDA}"))
    rows = [Row(Job(key, "", 0, [1] * 9, 1, block_table=[key]), 8, 1, 1) for key in range(5)]
    with torch.profiler.profile(acc_events=True) as profile:
        model.run(rows)
    calls = [event.name for event in profile.events()]
    assert calls.count("cudaGraphLaunch") == 1
    assert calls.count("cudaMemcpyAsync") == 2
    assert model.last_step.graph_padding_tokens == 8 - 5


def test_a_cache_that_does_not_fit_is_refused_with_the_keys_to_change():
    with pytest.raises(InputError, match=r"does not fit on cuda .* lower kv_blocks"):
        load_model(deployment_of("none:device=cuda,kv_blocks=1000000,block_size=4096"))


def test_a_step_that_runs_out_of_memory_is_shed_and_the_server_keeps_serving():
    with serving("none:model=random-1b,device=cuda,kv_blocks=2048") as url:

        def complete(prompt_tokens):
            return httpx.post(f"{url}/v1/completions", json={"prompt": [7] * prompt_tokens}, timeout=60)

        before = complete(10)
        free_bytes, _ = torch.cuda.mem_get_info()
        ballast = torch.empty(free_bytes - 2**28, dtype=torch.uint8, device="cuda")
        shed, after = complete(32_000), complete(10)
        del ballast
    assert shed.status_code == 503
    assert shed.json()["error"]["code"] == "out_of_memory"
    assert after.json()["choices"] == before.json()["choices"]


def test_the_telemetry_of_a_cuda_server_includes_gpu_samples():
    with serving("continuous:device=auto") as url:
        [sample, *_] = eventually(lambda: httpx.get(f"{url}/telemetry").json()["records"])
    assert sample["type"] == "gpu"
    assert sample["device"] == "cuda"
    assert sample["memory_used_bytes"] > 0


def test_a_report_says_what_ran_and_how_much_of_a_step_was_on_the_gpu(tmp_path):
    run = bench("run continuous --model random-1b --device cuda --rate 100 --duration 3", tmp_path)
    assert "random-1b on cuda with paged attention" in run.stdout
    assert 0 < run.result["batches"]["graph_padding_ratio"] < 0.5
    batches = run.table("batches")
    assert batches.device_ms.between(0, (batches.end_s - batches.start_s) * 1000, inclusive="neither").all()


def test_a_graph_that_cannot_be_captured_leaves_the_plain_backend_working(monkeypatch, cpu_tokens, capsys):
    """This test is the last, because after a failed capture torch 2.11 never gives this process's memory back."""
    logits = Llama.logits
    # Synchronising with the device is an error during a graph capture, and at no other time.
    monkeypatch.setattr(Llama, "logits", lambda *given, **named: [logits(*given, **named), given[1][0].item()][0])
    assert serve(f"continuous:{CUDA},dtype=float32", REQUESTS)[0] == cpu_tokens
    assert "The plain backend runs instead" in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no second CUDA device")
def test_a_second_gpu_in_one_process_captures_graphs_of_its_own(cpu_tokens):
    for device in ("cuda:0", "cuda:1"):
        assert (
            serve(f"continuous:device={device},kv_blocks=400,dtype=float32,attention=paged", REQUESTS)[0] == cpu_tokens
        )
