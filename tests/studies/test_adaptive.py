"""Studies that take turns in slices and stop when they know, on a simulated machine whose speed drifts."""

import pytest
from pytest import approx

from harness.errors import InputError
from harness.settings import Plan
from harness.studies.compare import Compare, Measure
from harness.studies.gate import Gate
from tests.support.simulated import STEADY, Listener, play_sizing, simulate, summary
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.trials import formula

NOISY = Machine(drift_sd=0.1, process_sd=0.02)
MEDIAN = {"rate": 30, "tolerance": "latency.p50=10%"}


@pytest.mark.slow
@pytest.mark.parametrize(("slowness", "verdict"), [(1, "pass"), (1.25, "fail")])
def test_a_default_gate_decides_in_spite_of_drift(slowness, verdict):
    found = summary(Gate, "a=none", "b=none", machine=NOISY._replace(slowness={"b": slowness}))
    assert found.verdict == verdict
    assert found.checks[0].verdict == verdict
    assert found.design.stopped_by == "decided"
    assert found.design.load_s < 110


@pytest.mark.slow
def test_a_gate_at_its_tolerance_stops_at_its_budget():
    found = summary(Gate, "a=none", "b=none", machine=Machine(slowness={"b": 1.1}), budget=40, **MEDIAN)
    assert found.verdict == "inconclusive"
    assert found.design.stopped_by == "budget"
    assert 25 < found.design.load_s <= 41


@pytest.mark.slow
def test_two_identical_processes_still_get_the_margin_for_a_process():
    check = summary(Gate, "a=none", "b=none", **MEDIAN).checks[0]
    assert check.value == approx(1)
    assert check.high > 1.025


@pytest.mark.slow
def test_slices_do_not_hide_a_candidate_that_cannot_sustain_the_load():
    """The candidate serves 83 requests a second, of the 92 that arrive. The baseline serves 200."""
    machine = Machine(slowness={"a": 0.5, "b": 1.2})
    found = summary(Gate, "a=none", "b=none", machine=machine, rate=92, tolerance="latency.p50=10000%")
    assert {check.rule: check.verdict for check in found.checks}["no_overload"] == "fail"


@pytest.mark.slow
def test_a_result_describes_the_holds_and_the_slices_and_no_burst():
    study, digests = simulate(Gate, "a=none", "b=none", machine=Machine(slowness={"b": 1.1}), budget=40, **MEDIAN)
    own = [each for each in digests if each.info.target == "a"]
    assert {each.info.role for each in own} == {"bursts", "measured", "sliced"}
    requests = sum(len(each.succeeded) for each in own if each.info.role != "bursts")
    assert study.judge(digests).summary.results[0].requests.ok == requests


@pytest.mark.slow
@pytest.mark.parametrize(("step_ms", "slice_s"), [(15, 5), (0.5, 0.25)])
def test_a_spike_that_builds_a_backlog_is_played_whole(step_ms, slice_s):
    """A spike brings 125 requests a second, and a cycle lasts 5 s."""
    _, digests = simulate(Gate, "none", "none", cost=formula(step=step_ms), profile="spiky", **MEDIAN | {"rate": 50})
    sliced = [each.info for each in digests if each.info.role == "sliced"]
    assert {part.end_s - part.start_s for each in sliced for part in each.slices} == {slice_s}
    assert {each.timing.duration_s % 5 for each in sliced} == {0}


@pytest.mark.slow
def test_fresh_plays_no_slices():
    design = summary(Gate, "a=none", "b=none", fresh=True, **MEDIAN).design
    assert design.kind == "fresh"
    assert design.slices == 0


@pytest.mark.slow
@pytest.mark.parametrize(("slowness", "stopped_by"), [(1.1, "rounds"), (2, "decided")])
def test_given_rounds_are_a_limit(slowness, stopped_by):
    found = summary(Gate, "a=none", "b=none", machine=Machine(slowness={"b": slowness}), rounds=6, duration=3, **MEDIAN)
    assert found.design.stopped_by == stopped_by
    assert [each.rounds == 6 for each in found.results] == [stopped_by == "rounds"] * 2


@pytest.mark.slow
def test_a_comparison_groups_the_ties_and_names_the_leaders():
    machine = NOISY._replace(slowness={"slow": 1.5})
    [ranking] = summary(Compare, "slow=none", "a=none", "b=none", machine=machine, rate=30).rankings
    assert list(map(set, ranking.groups)) == [{"a", "b"}, {"slow"}]
    assert set(ranking.leaders["latency.p50"]) == {"a", "b"}
    assert ranking.winner is None


@pytest.mark.parametrize(("limit_ms", "verdict", "rounds"), [(100, "pass", 5), (5, "fail", 2)])
def test_a_clear_slo_stops_as_early_as_it_may(limit_ms, verdict, rounds):
    found = summary(Measure, "none", rate=30, slo=f"latency.p50<{limit_ms}ms")
    assert found.verdict == verdict
    assert found.results[0].rounds == rounds


def said_before_the_measured_load(study_class, *targets, **settings):
    study = study_class.prepare(targets, Plan.of(**STEADY | settings), listener := Listener())
    play_sizing(study, SimulatedPlayer(formula(step=10)))
    return " ".join(listener.lines)


def test_a_clause_that_cannot_pass_in_time_is_named_before_the_measured_load():
    said = said_before_the_measured_load(Measure, "none", rate=1, slo="latency.p99<1s")
    assert "this takes at most 3 min" in said
    assert "latency.p99<1s can fail but cannot pass, as that needs 459 requests" in said
    assert "give --budget" in said


def test_a_tolerance_within_the_margin_for_a_process_is_named_before_the_measured_load():
    said = said_before_the_measured_load(Gate, "none", "none", rate=30, tolerance="latency.p50=2%")
    assert "latency.p50=2% cannot pass for an unchanged server" in said


def test_a_budget_that_cannot_hold_one_round_is_refused():
    with pytest.raises(InputError, match="more than --budget"):
        simulate(Gate, "none", "none", rate=30, duration=60, budget=30, cost=formula(step=1))


@pytest.mark.slow
def test_slices_longer_than_planned_do_not_end_a_gate_early():
    machine = Machine(slowness={"b": 1.1})
    found = summary(Gate, "a=none", "b=none", cost=formula(step=300), machine=machine, **MEDIAN | {"rate": 1.2})
    assert found.design.slices > 0
    assert found.design.load_s > 65
