"""Probes, and gates at production size, against the simulator's cost formula."""

import json

import pytest
from pytest import approx

from harness.analysis.bursts import BurstTimes
from harness.endpoints.reference import ReferenceTarget
from harness.plan.inputs import Pacing, read_inputs
from harness.plan.shapes import Shapes, Speed
from harness.report.answer import answer_of
from harness.settings import Plan
from harness.studies.compare import Compare
from harness.studies.gate import Gate
from harness.studies.probe import Probe
from harness.traffic.timing import Burst
from tests.support.simulated import DECODER, PRODUCTION, PRODUCTION_COST, simulate, summary
from tests.support.simulated_machine import Machine
from tests.support.trials import formula


def test_a_probe_of_streams_finds_the_formula_within_a_minute():
    study, digests = simulate(Probe, f"{DECODER},max_num_seqs=24", cost=PRODUCTION_COST, **PRODUCTION | {"rate": None})
    [curve] = study.judge(digests).summary.curves
    assert curve.prefill_ms_per_token == approx(0.08, rel=0.02)
    assert curve.step_ms == approx({each: 20 + 0.25 * each for each in (1, 2, 4, 8, 16, 24)}, rel=0.02)
    assert curve.max_batch == 24
    assert sum(each.info.load_s for each in digests) < 60


def test_a_probe_of_whole_replies_finds_the_formula():
    [curve] = summary(Probe, "dynamic:max_batch_size=8,max_wait_ms=0", cost=formula(step=10, sequence=1)).curves
    assert {1, 8} <= curve.step_ms.keys()
    assert curve.step_ms == approx({each: 10 + each for each in curve.step_ms}, rel=0.03)
    assert (curve.streams, curve.max_batch, curve.prefill_ms_per_token) == (False, 8, None)


@pytest.mark.parametrize("is_batched", [True, False])
def test_long_whole_replies_are_sized_by_their_decoding_and_not_by_the_prefills_of_short_ones(is_batched):
    def whole_ms(requests, prompt_tokens, output_tokens):
        step_ms = 20 + 0.25 * requests if is_batched else 20.25 * requests
        return requests * 0.08 * prompt_tokens + output_tokens * step_ms

    shapes = Shapes(0, 1500, 1950, 300, 390, 2000, 400)
    sizes = [(1, 1950, 16), (1, 1500, 300), (4, 1500, 16), (16, 1500, 16)]
    speed = Speed(shapes, [BurstTimes(Burst(*each), whole_ms=whole_ms(*each), output_tokens=each[2]) for each in sizes])
    assert speed.latency_s(16) == approx(whole_ms(16, 1500, 300) / 1000, rel=0.1)


@pytest.mark.parametrize("load", [0.1, 0.5, 0.75])
def test_streams_that_gain_nothing_from_a_batch_are_sized_as_processor_sharing(load):
    """Its mean latency is the time alone, divided by one minus the load."""
    alone_s = 36 * 0.020
    shapes = Shapes(0, 48, 48, 36, 36, 48, 36)
    bursts = [BurstTimes(Burst(each, 48, 16), first_ms=20, step_ms=20 * each, streams=each) for each in (1, 4, 16)]
    assert Speed(shapes, bursts).open_loop_latency_s(load / alone_s) == approx(alone_s / (1 - load), rel=0.01)


def gated(candidate, **settings):
    study, digests = simulate(Gate, f"a={DECODER}", f"b={candidate}", cost=PRODUCTION_COST, **PRODUCTION | settings)
    return answer_of(study.judge(digests).summary, study.manifest), digests


@pytest.fixture
def running_servers(monkeypatch):
    """The simulated targets are then planned for as URLs are."""
    monkeypatch.setattr(ReferenceTarget, "may_be_saturated", False)
    monkeypatch.setattr(ReferenceTarget, "restarts_quickly", False)


@pytest.mark.slow
def test_an_unchanged_server_passes_at_production_size():
    answer, _ = gated(DECODER)
    assert answer.verdict == "pass"
    assert answer.summary.design.load_s < 180
    assert min(each.requests.ok for each in answer.summary.results) > 50


def test_too_few_slots_fail_and_are_named():
    answer, _ = gated(f"{DECODER},max_num_seqs=8")
    assert answer.verdict == "fail"
    assert answer.summary.curves[1].max_batch == 8
    assert "at most 8 requests at once" in " ".join([answer.headline, *answer.reasons])


@pytest.mark.slow
def test_a_url_passes_with_no_more_at_once_than_its_load_brings(running_servers):
    answer, digests = gated(DECODER)
    largest = max(each.burst.requests for trial in digests for each in trial.bursts)
    hold = next(each.requests for each in digests if each.info.role == "measured")
    most_in_flight = max(((hold.due_s <= at_s) & (hold.ended_s > at_s)).sum() for at_s in hold.due_s)
    assert most_in_flight / 2 < largest <= 1.25 * most_in_flight
    assert answer.verdict == "pass"
    assert answer.summary.design.load_s < 180
    assert f"in bursts of up to {largest}" in answer.headline


def test_slower_steps_fail_a_url_on_cost(running_servers):
    answer, _ = gated(DECODER, machine=Machine(slowness={"b": 1.2}))
    assert (answer.summary.checks[0].rule, answer.summary.checks[0].verdict) == ("cost=10%", "fail")
    assert answer.summary.checks[0].value == approx(1.2, rel=0.01)


@pytest.mark.slow
def test_a_comparison_says_when_the_batch_limits_did_not_come_into_play():
    targets = [f"{DECODER},max_num_seqs={each}" for each in (6, 12)]
    cost = formula("decoder", step=2, sequence=0.1)
    [ranking] = summary(Compare, *targets, cost=cost, model=None, stream=None, rate=5).rankings
    assert ranking.winner is None
    assert "did not come into play" in ranking.reason


@pytest.mark.slow
def test_the_bursts_of_a_round_hold_no_more_requests_than_a_urls_rate_would_bring(running_servers):
    study, digests = simulate(Gate, "a=none", "b=none", rate=2, tolerance="cost=10%")
    sent = [len(each.records) for each in digests if each.info.role == "bursts" and each.info.round]
    assert 0 < max(sent) <= 2 * study.manifest.design.round_s


@pytest.mark.parametrize(("lengths", "expected"), [({}, 16), ({"max_tokens": 8}, 8)])
def test_logged_bodies_with_no_limit_on_their_replies_still_get_bursts_that_decode(tmp_path, lengths, expected):
    (log := tmp_path / "log.jsonl").write_text(json.dumps({"model": "m", "prompt": "Hello there"} | lengths))
    [profile] = read_inputs(["none"], Plan.of(replay=str(log), rate=1), Pacing(1)).profiles.values()
    assert Shapes.of(profile.for_bursts()).singles[-1].output_tokens == expected
