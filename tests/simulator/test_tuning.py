"""The simulator, the cost model and the search, against formulas and a second driver of the scheduler."""

import dataclasses
import json

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from harness import InputError
from harness.analysis.evidence import Evidence
from harness.analysis.verdicts.rules import parse_clause
from harness.report.tuning import answers, equivalent_configs
from harness.settings import Plan
from harness.simulator.clients import Arrival, Clients
from harness.simulator.cost_model import fit
from harness.simulator.search import Simulator
from harness.simulator.trial import Simulated
from harness.store.manifest import TERMS, Prediction, Simulation, TargetInfo
from harness.studies.search_space import varied
from harness.studies.tune import Tune
from harness.traffic.sessions import Turn
from targets.simulator import ModelTraits, SimulatedServer
from tests.support.commands import bench
from tests.support.paths import ROOT
from tests.support.traffic import workload
from tests.support.trials import evenly, formula, manifest_of, trial
from tests.support.virtual_clock import deployment_of, simulated

DECODER = "model=synthetic-decoder,fixed_ms=1,per_item_ms=0.05"
OWN_POLICY = ROOT / "examples/shortest_first.py:ShortestFirst"


def run(mode, cost, made):
    return Simulated(deployment_of(mode), cost, made, made.schedule(0, 1)[: 2000 if made.concurrency else None], 0)


@pytest.mark.parametrize("block_size", [4, 16])
def test_the_cache_holds_the_tokens_that_it_did_in_calibration_whatever_the_block(block_size):
    cost = replace(formula("decoder", step=1), kv_tokens=3 * (32 + 16))
    played = run(f"dynamic:{DECODER},block_size={block_size}", cost, workload("steady", concurrency=16))
    assert max(len(batch.requests) for batch in played.batches) == 3


@pytest.mark.slow
def test_the_mean_is_that_of_an_md1_queue():
    times_s = np.random.default_rng(0).exponential(0.02, 40_000).cumsum().tolist()
    traits = ModelTraits(kind="one-step", max_context_tokens=9, vocabulary_size=1, device="")
    server = SimulatedServer(deployment_of("none"), traits, lambda *_: 0.01)
    Clients(server, (Arrival(at_s, [Turn(1, 1)]) for at_s in times_s)).play()
    assert np.mean([each.last_output_s - each.arrived_s for each in server.visits]) == approx(0.015, rel=0.02)


@pytest.mark.parametrize(
    "mode",
    [
        "static:flush_after_ms=50,",
        "bucketed:",
        "adaptive:",
        "continuous:kv_blocks=40,",
        f"{OWN_POLICY}:",
        "none:queue_timeout_ms=50,",
    ],
)
def test_it_agrees_with_the_tests_own_driver_request_by_request(mode):
    theirs = simulated(mode + DECODER, "mixed-length", 50, 3)
    made = workload("mixed-length", rate_rps=50, duration_s=3, cooldown_s=1)
    ours = run(mode + DECODER, formula("decoder", step=1, sequence=0.05, prompt_token=0.02), made).trial(with_log=True)
    expected, found = (
        each.succeeded.set_index("id")[["latency_ms", "ttft_ms"]].sort_index() for each in (theirs, ours)
    )
    assert list(found.index) == list(expected.index)
    assert found.to_numpy() == approx(expected.to_numpy(), abs=1e-6)
    assert Evidence([ours]).joined.transport.to_numpy() == approx(np.full(len(found), 0.2), abs=1e-5)


def test_the_peak_is_the_batch_over_its_cost():
    made = dataclasses.replace(workload("steady", concurrency=16), fills_queue=True)
    assert run("dynamic:max_batch_size=8", formula(step=4, sequence=0.6), made).trial().peak_rps == approx(
        8 / 0.0088, rel=0.01
    )


@pytest.mark.parametrize(
    ("mode", "rate_rps", "kind", "cost_ms", "exponent"),
    [
        (
            "dynamic:model=synthetic,max_batch_size=64,exponent=0.6,per_item_ms=2",
            900,
            None,
            {"step": 4, "sequence": 2},
            0.6,
        ),
        (f"continuous:{DECODER}", 200, "decoder", {"step": 1, "sequence": 0.05, "prompt_token": 0.02}, 1),
    ],
)
def test_the_fit_recovers_a_models_formula(mode, rate_rps, kind, cost_ms, exponent):
    found = fit([simulated(mode, "mixed-length", rate_rps, 3, model_kind=kind)], needs_sizes=True)
    assert found.cost_ms == approx(dict.fromkeys(TERMS, 0) | cost_ms, abs=1e-4)
    assert found.exponent == exponent
    assert found.held_out_error == approx(0, abs=1e-4)
    assert found.overhead_ms[25] == approx(0.2, abs=1e-4)


def test_a_step_after_idle_time_has_a_wake_cost_that_the_fit_recovers():
    truth = formula(step=4, sequence=0.6, wake=2)
    lone = run("none", truth, workload("steady", rate_rps=1, duration_s=10)).trial()
    assert lone.succeeded.latency_ms.median() == approx(4 + 0.6 + 2 + 0.2)
    busy = run("dynamic:max_wait_ms=0", truth, workload("steady", rate_rps=150, duration_s=5)).trial(with_log=True)
    assert fit([busy], needs_sizes=True).cost_ms == approx(truth.cost_ms, abs=1e-4)


@pytest.mark.parametrize(
    "made",
    [
        lambda: simulated("dynamic:model=synthetic", "steady", 20, 2),
        lambda: simulated("none:model=synthetic", "steady", 100, 3),
        lambda: trial(evenly(0.1)),
    ],
)
def test_too_few_batches_or_sizes_are_refused(made):
    with pytest.raises(InputError, match="needs 100 of 2 sizes"):
        fit([made()], needs_sizes=True)


def searched(vary, cost, slo):
    settings = {text: deployment_of(text) for text in varied(["dynamic"], Plan.of(vary=vary), 100)}
    return Simulator(cost, {"": [parse_clause(slo)]}, 0), settings


@pytest.mark.slow
def test_the_search_prefers_no_wait_drops_overloaded_settings_and_flags_extrapolation():
    simulator, settings = searched(
        ["max_batch_size=2,32", "max_wait_ms=0,30"], formula(sizes=6, step=4, sequence=0.6), "latency.p95<40ms"
    )
    best, patient, *small = simulator.at_rates(settings, [workload("steady", rate_rps=450)])
    assert best.target == "dynamic:max_batch_size=32,max_wait_ms=0"
    assert best.margin > 0.5
    assert not best.extrapolated
    assert patient.margin < 0
    assert patient.extrapolated
    assert [each.margin for each in small] == [None, None]


@pytest.mark.slow
def test_without_a_rate_the_search_finds_that_of_the_formula():
    """Only a batch size of 1 is fast enough here, and its mean latency is 20 ms at 66.7 requests a second."""
    simulator, settings = searched(
        ["max_batch_size=1,2", "max_wait_ms=500"], formula(sequence=9.9), "latency.mean<20ms"
    )
    best = simulator.for_rate(
        settings, lambda rps: [workload("steady", rate_rps=rps)], [workload("steady", concurrency=1, duration_s=1)]
    )[0]
    assert best.target == "dynamic:max_batch_size=1,max_wait_ms=500"
    assert best.rate_rps == approx(66.7, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("latencies_s", "verdict", "words"),
    [
        ((0.03, 0.02), "pass", "Use b. Live, it met the SLO with 50% to spare"),
        ((0.08, 0.06), "fail", "b, missed latency.p95<40ms by 50%"),
    ],
)
def test_the_pick_rests_on_the_live_trials_whatever_was_predicted(latencies_s, verdict, words):
    trials = [
        trial(evenly(each, 200), target=label, round=n)
        for label, each in zip("ab", latencies_s, strict=True)
        for n in range(5)
    ]
    flattering = Prediction(
        target="a",
        rate_rps=None,
        figures={"latency.p95": 1, "peak_rps": 9},
        margin=0.9,
        extrapolated=False,
        peak_extrapolated=False,
    )
    simulation = Simulation(cost=formula(), predictions=[flattering], simulation_s=0)
    manifest = replace(manifest_of("tune", ["latency.p95<40ms"], labels="ab", rounds=5), simulation=simulation)
    summary = Tune(manifest).judge(trials).summary
    assert summary.verdict == verdict
    assert words in " ".join(answers(summary))
    assert summary.tuning.confirmed[1].predicted["latency.p95"] == 1


def test_the_pick_is_never_beaten_on_every_figure_by_another_setting_that_ran():
    """b is faster in every figure, but has too few rounds for a verdict of its own."""
    trials = [trial(evenly(0.03, 200), target="a", round=n) for n in range(5)] + [trial(evenly(0.02, 200), target="b")]
    simulation = Simulation(cost=formula(), predictions=[], simulation_s=0)
    manifest = manifest_of("tune", ["latency.p95<40ms"], labels="ab", rounds=5)
    confirmed = Tune(replace(manifest, simulation=simulation)).judge(trials).summary.tuning.confirmed
    assert [(each.target, each.verdict) for each in confirmed] == [("b", "inconclusive"), ("a", "pass")]


def test_a_key_goes_to_the_modes_that_have_it_and_impossible_pairs_are_left_out():
    found = varied(
        ["dynamic:preferred_batch_sizes=4", "x=static", "none"],
        Plan.of(vary=["max_batch_size=4,8", "preferred_batch_sizes=4,8"]),
        9,
    )
    pairs = [f"dynamic:preferred_batch_sizes={liked},max_batch_size={size}" for liked, size in ((4, 4), (4, 8), (8, 8))]
    assert found == [*pairs, "static", "none"]


def test_a_setting_is_handed_over_in_each_servers_units():
    found = {
        each.server: " ".join(each.lines)
        for each in equivalent_configs(
            TargetInfo(
                label="", settings={"mode": "dynamic", "max_batch_size": 8, "max_wait_ms": 2.5, "max_queue_size": 100}
            )
        )
    }
    assert "max_queue_delay_microseconds: 2500" in found["Triton"]
    assert "batchSize: 8" in found["TorchServe"]
    assert "batch_timeout_micros { value: 2500 }" in found["TF Serving"]
    assert "jobQueueSize: 100" in found["TorchServe"]
    assert "max_enqueued_batches { value: 13 }" in found["TF Serving"]


@pytest.mark.load
def test_a_calibration_from_before_paged_attention_is_accepted_with_a_warning(tmp_path):
    flags = "-p steady --rate 30 --duration 2 --warmup 0.2 --rounds 1 --vary max_num_seqs=4,8"
    old = bench(f"compare continuous {flags} --out old", tmp_path).folder
    for path in [old / "manifest.json", *old.glob("trials/*/trial.json")]:
        new_keys = ("attention", "attention_failure", "cuda_graphs", "kv_memory_fraction")
        record = json.loads(path.read_text())
        for keys in [record, *(target["settings"] for target in record.get("targets", []))]:
            for key in new_keys:
                keys.pop(key, None)
        path.write_text(json.dumps(record))
    done = bench(f"tune continuous {flags} --slo 'latency.p50<5s' --calibration old", tmp_path)
    assert done.summary["tuning"]["simulated"] >= 2
    assert "measured before paged attention" in " ".join(done.stdout.split())


@pytest.mark.load
def test_tune_confirms_its_pick_live_and_a_sweep_can_calibrate_it(tmp_path):
    flags = "--model synthetic -p steady --rate 400 --no-stream --duration 2 --warmup 0.2"
    flags += " --rounds 1 --vary max_wait_ms=0,30"
    sweep = bench(f"compare dynamic {flags} --out sweep", tmp_path)
    assert [each["target"] for each in sweep.summary["results"]] == ["dynamic:max_wait_ms=0", "dynamic:max_wait_ms=30"]
    done = bench(f"tune dynamic:max_wait_ms=30 {flags} --slo 'latency.p50<20ms' --calibration sweep", tmp_path)
    tuning = done.summary["tuning"]
    assert done.exit_code == 0
    assert tuning["best"] == "dynamic:max_wait_ms=0"
    assert "max_queue_delay_microseconds: 0" in bench("report out --verbose", tmp_path).stdout
    assert tuning["cost"]["cost_ms"]["step"] == approx(4, rel=0.25)
    assert tuning["cost"]["cost_ms"]["sequence"] == approx(0.6, rel=0.25)
    assert bench("report out", tmp_path).stdout == done.stdout
    missed = bench(f"tune dynamic:max_wait_ms=30 {flags} --slo 'latency.p50<2ms' --out missed", tmp_path)
    assert missed.exit_code == 1
    assert missed.summary["tuning"]["best"] is None
    assert "missed latency.p50<2ms by" in " ".join(missed.stdout.split())
    assert (
        bench(
            f"tune dynamic {flags} --slo 'latency.p50<2ms' --model tiny-encoder --calibration sweep --out other",
            tmp_path,
        ).exit_code
        == 2
    )


@pytest.mark.load
def test_a_live_tune_stops_once_its_pick_has_passed(tmp_path):
    flags = "--model synthetic -p steady --rate 200 --no-stream --duration 1 --warmup 0.2 --vary max_wait_ms=0,5"
    done = bench(f"tune dynamic {flags} --slo 'latency.p50<500ms' --budget 200", tmp_path)
    assert done.exit_code == 0
    assert done.summary["design"]["stopped_by"] == "decided"
    assert max(each["rounds"] for each in done.summary["results"]) <= 8
    assert "Not all of the trials" not in done.stdout
