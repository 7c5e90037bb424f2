"""Cost curves, verdicts and capacity through a router. The truth is a simulated fleet of real schedulers."""

import dataclasses
from functools import partial

import pytest
from msgspec.structs import replace

from harness.analysis.curves import answered_in
from harness.analysis.queue_fit import fit_queue
from harness.errors import InputError
from harness.plan.shapes import Shapes, Speed
from harness.report.answer import answer_of
from harness.report.exhibits import of_curves
from harness.store.summary import Capacity, ReplicaLoss
from harness.studies.calibration import _from_curve
from harness.studies.capacity import CapacitySearch
from harness.studies.compare import Measure
from harness.studies.gate import Gate
from harness.studies.probe import Probe
from harness.studies.replica_needs import replicas_for
from tests.support.simulated_fleet import Fleet, steady_figures_ms, through_router
from tests.support.trials import formula

# A request is as long as at production size, in a fifth of the steps.
COARSE = {"cost": formula("decoder", step=100, sequence=1.25, prompt_token=0.08), "output_tokens": "40-80"}
TPOT_MS = 225
SLO = ["ttft.p95<2s", f"tpot.p95<{TPOT_MS}ms"]
ONE_SLOW = (1, 1, 1.5)
QUICK = {"cost": formula(step=50), "server": "none", "model": "synthetic", "stream": False, "rate": 30, "duration": 4}
QUICK |= {"prompt_tokens": 8, "output_tokens": 1, "slo": "latency.mean<200ms"}
coarse = partial(through_router, **COARSE)


@pytest.fixture(autouse=True)
def short_long_runs(monkeypatch):
    monkeypatch.setattr("harness.analysis.queue_model.LONG_RUN_REQUESTS", 4000)


def answer(study, digests):
    return answer_of(study.judge(digests).summary, study.manifest)


@pytest.fixture(scope="module")
def probed():
    return through_router(Probe, Fleet(slowness=ONE_SLOW), rate=None)


@pytest.mark.slow
def test_a_probe_gives_each_replica_its_own_curve_and_names_the_slow_one(probed):
    found = answer(*probed)
    whole, *replicas = found.summary.curves
    assert (whole.replica, whole.is_mixed, whole.step_ms, whole.max_batch) == (None, True, None, 192)
    for curve, slowness in zip(replicas, ONE_SLOW, strict=True):
        steps_ms = {2**each: slowness * (20 + 0.25 * 2**each) for each in range(7)}
        assert curve.step_ms == pytest.approx(steps_ms, rel=0.01)
        assert (curve.prefill_ms_per_token, curve.max_batch) == pytest.approx((0.08 * slowness, 64), rel=0.01)
    assert found.reasons == ["Replica replica-2 is slow: a step of 64 takes 54.0 ms, against 36.0 ms on the others."]
    assert [len(table.rows) for table in of_curves(found.summary)[0].tables] == [3, 1]


@pytest.mark.parametrize(("slowness", "is_mixed"), [((1, 1, 1), True), ((1,), False)])
def test_without_a_header_a_fleet_is_not_given_the_steps_of_one_server(slowness, is_mixed):
    [curve] = answer(*through_router(Probe, Fleet(slowness=slowness, has_header=False), rate=4)).summary.curves
    assert (curve.is_mixed, curve.step_ms is None) == (is_mixed, is_mixed)


@pytest.mark.slow
def test_the_peak_of_a_fleet_is_that_of_its_slowest_replica_on_each(probed):
    _, digests = probed
    long_prompt_tokens = digests[0].bursts[0].burst.prompt_tokens
    speed = Speed(Shapes(0, 1500, long_prompt_tokens, 300, 390, 2000, 400), answered_in(digests))
    request_s = 1.5 * (1500 * 0.00008 + 300 * 0.036 / 64)
    assert (speed.replicas, speed.peak_rps) == pytest.approx((3, 3 / request_s), rel=0.02)
    with pytest.raises(InputError, match="several replicas"):
        _from_curve(speed, None)


@pytest.mark.slow
@pytest.mark.parametrize(("slowness", "verdict"), [((1, 1, 1), "pass"), (ONE_SLOW, "fail")])
def test_a_gate_through_a_router_fails_for_one_slow_replica(slowness, verdict):
    settings = {"rate": 2, "output_tokens": 20, "prompt_tokens": 200, "tolerance": "cost=10%", "duration": 2}
    assert answer(*through_router(Gate, Fleet(), Fleet(slowness=slowness), **settings)).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "pace", "rule", "is_sticky"),
    [
        ("least_connections", {"rate": 4}, "least_busy", False),
        ("round_robin", {"rate": 1.2, "turns": 2}, "repeating", False),
        ("hash", {"rate": 1.2, "turns": 2}, "random", True),
    ],
)
def test_a_hold_shows_the_speed_of_each_replica_and_the_routing(policy, pace, rule, is_sticky):
    fleet = coarse(Measure, Fleet(policy, ONE_SLOW), **pace)[1][-1].queue_fit.model
    assert [each.step_s for each in fleet.replicas] == pytest.approx([0.1, 0.1, 0.15], rel=0.1)
    assert (fleet.routing.rule, fleet.routing.is_sticky) == (rule, is_sticky)


@pytest.mark.slow
def test_a_few_streams_that_were_not_placed_do_not_spoil_the_fit():
    hold = coarse(Measure, Fleet(), rate=6)[1][-1]

    def fit_without(every):
        names = hold.placement.names.where(hold.records.index % every != every - 1)
        return fit_queue(hold, dataclasses.replace(hold.placement, names=names))

    assert fit_without(20).model.replicas == hold.queue_fit.model.replicas
    assert fit_without(2) is None


@pytest.mark.slow
def test_the_capacity_of_a_fleet_and_of_its_survivors_is_just_below_the_truth():
    study, digests = coarse(CapacitySearch, Fleet(), rate=None, slo=SLO, launch_rate=18)
    found = answer(study, digests)
    [capacity] = found.summary.capacity
    assert sum(each.info.load_s for each in digests) < 400
    for fleet, rate_rps in (Fleet(), capacity.max_rps), (Fleet(slowness=(1, 1)), capacity.one_lost.max_rps):
        held_ms, missed_ms = (steady_figures_ms(fleet, each * rate_rps, 150, **COARSE)[1] for each in (1, 1.3))
        assert held_ms < TPOT_MS < missed_ms
    # Three replicas hold between 6 and 6.75 a second.
    assert (capacity.fleet_size, capacity.replicas, capacity.replicas_with_spare) == (3, 9, 10)
    assert (capacity.replicas_basis, capacity.one_lost.basis, capacity.one_lost.survives) == (
        "even_split",
        "model",
        False,
    )
    assert "on these 3 replicas together" in found.next_step


@pytest.mark.slow
def test_an_slo_run_passes_in_one_hold_and_says_whether_it_survives_a_loss():
    found = answer(*coarse(Measure, Fleet(), rate=3.5, slo=SLO))
    [loss] = found.summary.one_lost
    assert (found.verdict, found.summary.results[0].rounds, loss.survives) == ("pass", 1, True)
    assert steady_figures_ms(Fleet(slowness=(1, 1)), 3.5, 100, **COARSE)[1] < TPOT_MS
    assert found.reasons[1].startswith("If it lost one of its 3 replicas, it would still hold 3.5")


@pytest.mark.slow
def test_without_a_model_the_survivors_are_given_the_load_that_each_was_seen_to_hold():
    found = answer(*through_router(Measure, Fleet(), **QUICK))
    [loss] = found.summary.one_lost
    assert (loss.basis, loss.survives) == ("live", None)
    assert loss.max_rps == pytest.approx(20, rel=0.02)
    assert "pass at 45" in found.reasons[1]


@pytest.mark.slow
def test_a_fleet_that_names_no_replica_is_not_sized_as_one_overloaded_server():
    _, digests = through_router(Measure, Fleet(slowness=(1,) * 6, has_header=False), rate=8, duration=5)
    hold = digests[-1]
    assert hold.info.timing.warmup_s == pytest.approx(2 * hold.succeeded.latency_ms.mean() / 1000, rel=0.3)


@pytest.mark.slow
def test_a_router_whose_replicas_were_not_told_apart_gets_no_count():
    study, digests = through_router(CapacitySearch, Fleet(has_header=False), **QUICK, max_rate=30, launch_rate=100)
    found = answer(study, [dataclasses.replace(each, info=replace(each.info, router="nginx")) for each in digests])
    [capacity] = found.summary.capacity
    assert (capacity.max_rps, capacity.fleet_size, capacity.replicas, capacity.one_lost) == (30, None, None, None)
    assert any("no count of replicas" in each for each in found.reasons)


@pytest.mark.parametrize(("wanted_rps", "replicas"), [(2, 1), (3, 2), (5.6, 2), (5.8, 3), (9, 3), (9.1, 4), (30, 10)])
def test_a_count_of_replicas_agrees_with_what_the_fleet_and_its_survivors_hold(wanted_rps, replicas):
    """Three hold 9 a second, and two hold 5.6."""
    names = {"target": "a", "profile": "p", "fleet_size": 3}
    loss = ReplicaLoss(**names, held_rps=9, basis="model", max_rps=5.6)
    unknown = dict.fromkeys(["at_least_rps", "launch_rate_rps", "headroom", "replicas", "verdict"])
    assert (
        replicas_for(wanted_rps, 9, Capacity(**names, **unknown, max_rps=9, limited_by="", one_lost=loss)) == replicas
    )
