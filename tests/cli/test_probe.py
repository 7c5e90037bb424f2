"""`bench probe` against the reference server, whose costs are a known formula."""

import pytest
from pytest import approx

import harness
from tests.support.commands import bench

pytestmark = pytest.mark.load


def test_a_decoders_curve_gives_its_prefill_its_steps_and_its_slots(tmp_path):
    mode = "continuous:model=synthetic-decoder,fixed_ms=10,per_item_ms=1,per_token_ms=0.1,max_num_seqs=6"
    run = bench(f"probe {mode} --prompt-tokens 400 --output-tokens 16 --budget 6 --out out", tmp_path)
    [curve] = run.summary["curves"]
    assert run.exit_code == 0
    assert curve["max_batch"] == 6
    assert curve["prefill_ms_per_token"] == approx(0.1, rel=0.1)
    assert curve["step_ms"] == approx({str(size): 10 + 1.1 * size for size in (1, 2, 4, 6)}, rel=0.1)
    assert bench("report out", tmp_path).stdout == run.stdout


def test_from_python_whole_replies_give_their_call_times_and_their_batch_limit(tmp_path):
    mode = "dynamic:model=synthetic,fixed_ms=40,per_item_ms=5,max_batch_size=8,max_wait_ms=2"
    outcome = harness.probe(mode, budget=6, out=tmp_path / "out")
    [curve] = outcome.summary.curves
    assert outcome.exit_code == 0
    assert curve.max_batch == 8
    assert curve.prefill_ms_per_token is None
    assert {1, 8} <= set(curve.step_ms)
    assert curve.step_ms == approx({size: 40 + 5 * size for size in curve.step_ms}, rel=0.15)
