"""A summary has one figure for one thing, and says truly why its run stopped."""

import dataclasses

import pytest
from msgspec.structs import replace
from pytest import approx

from harness.endpoints.reference import ReferenceTarget
from harness.runner.loop import run_study
from harness.settings import Plan
from harness.store.records import WorkerInfo
from harness.studies.compare import Compare, Measure
from harness.studies.gate import Gate
from harness.studies.study import Observer
from tests.support.simulated import STEADY, summary
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.trials import formula

NOISY = Machine(drift_sd=0.15, process_sd=0.02)


@pytest.fixture(scope="module")
def gate():
    machine = NOISY._replace(slowness={"b": 1.1})
    return summary(Gate, "a=none", "b=none", machine=machine, rate=30, budget=50, tolerance="latency.p50=10%")


@pytest.mark.slow
def test_dividing_a_gates_medians_gives_the_ratio_of_its_check(gate):
    before, after = (each.latency_ms.p50 for each in gate.results)
    check = gate.checks[0]
    assert gate.design.slices
    assert (check.baseline_value, check.candidate_value, check.value) == approx(
        (before, after, after / before), rel=0.002
    )


@pytest.mark.slow
def test_a_gate_has_one_interval_for_a_metric(gate):
    [comparison] = (each for each in gate.comparisons if each.metric == "latency.p50")
    check = gate.checks[0]
    assert (comparison.ratio, comparison.low, comparison.high) == (check.value, check.low, check.high)


@pytest.mark.slow
def test_dividing_a_comparisons_figures_gives_its_ratios_even_if_a_target_left_early():
    machine = NOISY._replace(slowness={"slow": 2})
    found = summary(Compare, "slow=none", "a=none", "b=none", machine=machine, rate=25)
    latencies = {each.target: each.latency_ms for each in found.results}
    assert found.design.slices
    for each in [*found.comparisons, found.rankings[0].margin]:
        name, _, percentile = each.metric.partition(".")
        if name == "latency":
            before, after = (getattr(latencies[label], percentile) for label in (each.baseline, each.candidate))
            assert each.ratio == approx(after / before, rel=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_sixfold_difference_is_never_unclear(seed):
    machine = Machine(drift_sd=0.3, stall_chance=0.1, slowness={"b": 1 / 6})
    study = Compare.prepare(["a=none", "b=none"], Plan.of(**STEADY, rate=30), Observer())
    found = study.judge(run_study(study, SimulatedPlayer(formula(step=10), seed, machine))).summary
    assert found.rankings[0].winner == "b"
    assert {each.outcome for each in found.comparisons if each.metric in ("latency.p50", "latency.p95")} == {"better"}


@pytest.mark.slow
def test_an_slo_at_its_limit_uses_its_whole_budget_and_blames_no_round_limit():
    """The mean of this M/D/1 queue is 10.302 ms, with the network."""
    found = summary(Measure, "none", rate=2, slo="latency.mean<10.302ms", budget="1h", duration=120)
    assert (found.verdict, found.design.stopped_by) == ("inconclusive", "budget")
    assert found.results[0].rounds > 20
    assert 3400 < found.design.load_s <= 3600
    assert "--rounds" not in found.checks[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(("slowness", "verdict", "share"), [(2, "fail", 0.6), (1.1, "inconclusive", 1)])
def test_a_gate_of_targets_that_cannot_be_up_together_stops_when_it_knows(monkeypatch, slowness, verdict, share):
    monkeypatch.setattr(ReferenceTarget, "max_up", 1)
    monkeypatch.setattr(ReferenceTarget, "restarts_quickly", False)
    found = summary(Gate, "a=none", "b=none", machine=Machine(slowness={"b": slowness}), rate=20)
    assert (found.verdict, found.design.kind, found.design.slices) == (verdict, "blocked", 0)
    assert found.design.load_s <= share * found.design.budget_s


@pytest.mark.slow
def test_traffic_that_needed_several_load_processes_is_not_sliced():
    workers = [WorkerInfo(name=name, clock_error_ms=0, requests=1, records=1) for name in "xy"]
    player = SimulatedPlayer(formula(step=10), machine=Machine(slowness={"b": 1.1}))

    def play(trials):
        return [dataclasses.replace(each, info=replace(each.info, workers=workers)) for each in player(trials)]

    plan = Plan.of(**STEADY, rate=30, tolerance="latency.p50=10%")
    digests = run_study(Gate.prepare(["a=none", "b=none"], plan, Observer()), play)
    later_traffic = [each for each in digests if each.info.round > 1 and each.info.role != "bursts"]
    assert {each.info.role for each in later_traffic} == {"measured"}
