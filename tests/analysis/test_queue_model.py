"""The queue model and its fit, against formulas and against the reference server's own scheduler."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.analysis.overload import unfilled_fraction
from harness.analysis.queue_model import QueueModel, Traffic
from harness.plan.shapes import Shapes, Speed
from harness.settings import Plan
from harness.studies.compare import Measure
from harness.studies.study import Observer
from harness.traffic.timing import Timing
from tests.support.simulated import DECODER, PRODUCTION, PRODUCTION_COST, STEADY, play_sizing, simulate
from tests.support.simulated_machine import SimulatedPlayer
from tests.support.trials import formula, record, trial


def alike(count, prompt_tokens, output_tokens, turns=1, think_s=0.0):
    rows = np.arange(count * turns)
    lengths = (np.full(len(rows), float(each)) for each in (prompt_tokens, output_tokens))
    return Traffic(np.zeros(len(rows)), np.where(rows % turns, think_s, np.nan), *lengths, rows)


def test_a_request_alone_takes_its_prefill_and_its_steps():
    times_ms = QueueModel(0.02, 0.001, 0.0001, overhead_s=0.005).play(alike(1, 1000, 11))
    assert [times_ms[name][0] for name in ("ttft", "tpot", "latency")] == pytest.approx([126, 21, 336])


def test_a_step_that_prefills_pays_a_fixed_time_too():
    model = QueueModel(0.02, 0.001, 0.0001, slots=1, prefill_s=0.2)
    times_ms = model.play(alike(1, 1000, 11))
    assert [times_ms[name][0] for name in ("ttft", "tpot")] == pytest.approx([321, 21])
    assert model.peak_rps(alike(1, 1000, 11)) == pytest.approx(1 / 0.531)


@pytest.mark.parametrize("context_token_ms", [0, 0.002])
def test_bursts_give_the_costs_of_the_model(context_token_ms):
    cost = formula("decoder", step=20, sequence=2, prefill=150, prompt_token=0.08, context_token=context_token_ms)
    study = Measure.prepare([DECODER], Plan.of(**STEADY | PRODUCTION), Observer())
    sizing = play_sizing(study, SimulatedPlayer(cost))
    shapes = Shapes.of(study.next(sizing)[0].workload)
    model = Speed(shapes, [each for trial in sizing for each in trial.bursts]).model
    found = model.step_s, model.stream_s, model.prefill_s, model.prompt_token_s, model.context_token_s
    assert found == pytest.approx((0.02, 0.002, 0.15, 0.00008, context_token_ms / 1000), rel=0.03)


def test_the_simulator_plays_a_conversation_turn_by_turn():
    settings = {"turns": 3, "think": "2s", "prompt_tokens": 100, "output_tokens": 10, "rate": 0.02, "arrivals": "even"}
    [hold] = simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION | settings | {"warmup": 0, "duration": 50})[
        1
    ]
    assert hold.records.prompt_tokens.tolist() == [100, 210, 320]
    assert hold.records.id.tolist() == ["0", "0_2", "0_3"]
    assert (hold.records.due_s - hold.records.ended_s.shift())[1:].tolist() == pytest.approx([2, 2], abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize(("kv_tokens", "room"), [(2**20, 60), (100_000, 48), (None, 0)])
def test_the_streams_of_bursts_count_only_as_far_as_the_kv_cache_holds_them(hold, kv_tokens, room):
    """A stream holds about 1,650 tokens."""
    alone = dataclasses.replace(hold, info=replace(hold.info, burst_streams=None)).queue_fit.most_streams
    fit = dataclasses.replace(hold, info=replace(hold.info, burst_streams=60, kv_tokens=kv_tokens)).queue_fit
    assert fit.most_streams == pytest.approx(max(alone, room), abs=1)


def test_a_later_turn_is_due_one_think_time_after_the_answer():
    assert QueueModel(0.1, 0, 0).play(alike(1, 1, 10, turns=3, think_s=2))["due"] == pytest.approx([0, 3000, 6000])


@pytest.mark.parametrize(("gap_cv", "latency_ms"), [(1, 1500), (0, 1000)])
def test_one_slot_is_a_queue_whose_mean_wait_is_known(gap_cv, latency_ms):
    run = QueueModel(0.1, 0, 0, slots=1).long_run(alike(10, 1, 10), 0.5, gap_cv)
    assert run.times_ms["latency"].mean() == pytest.approx(latency_ms, rel=0.02)


def test_steps_that_cost_only_by_the_stream_are_processor_sharing():
    """Its mean latency is the work divided by the idle fraction, whatever the distribution of the work."""
    run = QueueModel(1e-9, 0.005, 0).long_run(alike(10, 1, 200, turns=2, think_s=3), 0.25, 1)
    assert run.times_ms["latency"].mean() == pytest.approx(1000 / (1 - 0.5), rel=0.04)


@pytest.fixture(scope="module")
def hold():
    return simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION)[1][-1]


@pytest.mark.slow
def test_the_fit_finds_the_step_costs_from_the_records_alone(hold):
    [model] = hold.queue_fit.model.replicas
    assert (model.step_s, model.stream_s, model.prompt_token_s) == pytest.approx((0.02, 0.00025, 0.00008), rel=0.1)
    assert model.slots == np.inf


@pytest.mark.slow
def test_the_fit_finds_a_limit_of_slots_that_was_reached():
    _, digests = simulate(Measure, f"{DECODER},max_num_seqs=20", cost=PRODUCTION_COST, **PRODUCTION | {"rate": 1.7})
    assert digests[-1].queue_fit.model.slots == 20


@pytest.mark.slow
def test_the_fit_finds_a_token_budget_that_splits_the_prompts():
    _, digests = simulate(Measure, f"{DECODER},max_num_batched_tokens=512", cost=PRODUCTION_COST, **PRODUCTION)
    assert digests[-1].queue_fit.model.replicas[0].token_budget == 512


@pytest.mark.slow
def test_the_fit_is_not_misled_by_turns_that_were_dropped_before_they_told_their_lengths():
    hold = simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION | {"rate": 0.24, "turns": 4})[1][-1]
    records, end_s = hold.records.astype({"prompt_tokens": float}), hold.measured.ended_s.max()
    records = records[records.first_output_s < end_s].assign(requested_prompt_tokens=np.nan)
    records.loc[records.ended_s > end_s, ["error", "prompt_tokens"]] = "cancelled", np.nan
    [model] = Digest(hold.info, records).queue_fit.model.replicas
    assert (model.step_s, model.stream_s, model.prompt_token_s) == pytest.approx((0.02, 0.00025, 0.00008), rel=0.15)


def test_a_turn_that_follows_at_once_waits_for_the_step_that_has_begun():
    traffic = alike(2, 1, 10, turns=2)._replace(output_tokens=np.array([10.0, 10, 100, 10]))
    assert QueueModel(0.1, 0, 0).play(traffic)["ttft"][1] == pytest.approx(200, abs=1)


@pytest.mark.slow
def test_no_model_fits_when_a_third_of_the_streams_come_from_a_slower_replica(hold):
    records, factor = hold.records, np.where(hold.records.index % 3, 1, 1.5)
    last_s = records.first_output_s + factor * (records.last_output_s - records.first_output_s)
    slower = records.assign(last_output_s=last_s, ended_s=last_s, itl_ms=records.itl_ms * factor)
    assert Digest(hold.info, slower).queue_fit is None


@pytest.mark.slow
def test_no_model_is_fitted_to_arrivals_of_an_unknown_kind(hold):
    assert dataclasses.replace(hold, info=replace(hold.info, gap_cv=None)).queue_fit is None


@pytest.mark.parametrize(("warmup_s", "unfilled"), [(135, 0), (30, 1)])
def test_a_hold_of_conversations_is_filling_until_their_last_turn_is_reached(warmup_s, unfilled):
    timing = Timing(warmup_s, 30, 0)
    records = [
        record(f"{start_s}_{turn}" if turn > 1 else start_s, due_s, 0.01, turn=turn, phase=timing.phase(due_s))
        for start_s in range(-warmup_s, 30)
        for turn in range(1, 11)
        if (due_s := start_s + 15 * (turn - 1)) < 30
    ]
    assert unfilled_fraction(trial(records, timing=timing, gap_cv=0)) == pytest.approx(unfilled / 2, abs=0.01)
