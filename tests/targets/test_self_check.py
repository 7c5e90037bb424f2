"""A faulty paged backend must never serve. The faults are injected into the CPU backend, which needs no GPU."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from targets.models.backends import cpu, self_check
from targets.models.backends.packing import Bucket, graph_buckets
from targets.models.loading import load_model
from targets.settings import InputError
from tests.support.commands import bench
from tests.support.inference import REQUESTS, SMOL, serve
from tests.support.virtual_clock import deployment_of

KERNEL = cpu.decode_attention


def reads_the_wrong_blocks(queries, cache, block_tables, *others):
    KERNEL(queries, cache, block_tables[::-1].copy(), *others)


def swaps_the_kv_heads(queries, cache, *others):
    half = len(cache) // 2
    KERNEL(queries, np.concatenate([cache[:half][::-1], cache[half:][::-1]]), *others)


def leaves_out_the_newest_token(queries, cache, block_tables, table_starts, lengths, *others):
    KERNEL(queries, cache, block_tables, table_starts, np.maximum(lengths - 1, 0), *others)


def fills_the_cache_with_nans(queries, cache, *others):
    cache[:] = np.nan
    KERNEL(queries, cache, *others)


def raises(*_):
    raise RuntimeError("no kernel image is available\nfor this device")


FAULTS = [reads_the_wrong_blocks, swaps_the_kv_heads, leaves_out_the_newest_token, fills_the_cache_with_nans, raises]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_correct_backend_passes_the_self_check(dtype):
    traits = load_model(deployment_of(f"continuous:dtype={dtype},kv_blocks=1,block_size=1")).traits
    assert traits.attention == "paged"
    assert traits.attention_failure is None
    assert traits.kv_blocks == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_backend_causes_a_warning_and_a_fallback_with_correct_tokens(fault, monkeypatch, capsys):
    monkeypatch.setattr(cpu, "decode_attention", fault)
    assert serve("continuous", REQUESTS[:4])[0] == serve("none:attention=plain", REQUESTS[:4])[0]
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith("warning: paged attention failed its self-check")


@pytest.mark.download
@pytest.mark.parametrize("fault", [KERNEL, *FAULTS[:3]])
def test_the_check_distinguishes_a_fault_from_bfloat16_rounding_on_real_weights(fault, monkeypatch):
    monkeypatch.setattr(cpu, "decode_attention", fault)
    model = load_model(deployment_of(f"none:model={SMOL},dtype=bfloat16,kv_blocks=8"))
    assert model.traits.attention == ("paged" if fault is KERNEL else "plain")


def test_a_sampler_that_picks_another_token_fails_the_check(monkeypatch):
    monkeypatch.setattr(cpu.CpuBackend, "sample", lambda _, logits: logits.argmin(-1))
    assert "sampled a token other than" in load_model(deployment_of("none")).traits.attention_failure


def test_asking_for_paged_attention_makes_a_failure_an_error(monkeypatch):
    monkeypatch.setattr(cpu, "decode_attention", raises)
    with pytest.raises(InputError, match=r"no kernel image is available\): set attention=plain"):
        load_model(deployment_of("none:attention=paged"))


def test_a_dtype_without_a_paged_backend_uses_the_plain_one_unless_paged_is_required():
    traits = load_model(deployment_of("none:dtype=float16")).traits
    assert traits.attention == "plain"
    assert traits.attention_failure is None
    with pytest.raises(InputError, match="there is no paged attention for float16 on cpu"):
        load_model(deployment_of("none:dtype=float16,attention=paged"))


def test_an_unknown_backend_is_refused_with_the_choices():
    with pytest.raises(InputError, match="unknown value for attention 'triton': choose from auto, paged, plain"):
        deployment_of("none:attention=triton")


@pytest.mark.parametrize("max_rows", [1, 3, 64, 1000])
def test_the_check_replays_every_graph(max_rows):
    buckets = graph_buckets(max_rows, 8192, tile_tokens=16)
    steps = self_check.check_steps(300, 1000, 40, 16, [(bucket.rows, bucket.tokens) for bucket in buckets])
    chosen = {next((each for each in buckets if each.holds(Bucket.needed_for(rows, 16))), None) for rows in steps}
    assert chosen >= set(buckets)


def test_the_relative_error_ignores_a_constant_shift_of_the_logits():
    expected = torch.tensor([[103.0, 97.0], [1.0, -1.0]])
    assert self_check.relative_error(torch.tensor([[4.0, -4.0], [8.0, 6.0]]), expected) == pytest.approx(1 / 3)


@pytest.mark.kernels
def test_starting_numba_does_not_change_the_thread_count_of_torch():
    program = """
import torch
from targets.models.loading import load_model
from targets.settings import parse_setup
load_model(parse_setup("none:threads=1").models["tiny-decoder"])
print(torch.get_num_threads())
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "3"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"


@pytest.mark.load
def test_the_report_says_that_the_plain_backend_ran_and_why(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('Numba is broken here')")
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    run = bench("run continuous --rate 20 --duration 1 -v", tmp_path, env=os.environ | {"PYTHONPATH": python_path})
    assert run.result["attention"] == "plain"
    assert run.result["valid"]
    assert "attention_fallback" in run.problems
    assert "Numba is broken here" in json.dumps(run.result["problems"])
    printed = " ".join(run.stdout.split())
    assert "tiny-decoder on cpu with plain attention" in printed
    assert "failed its self-check" in printed
