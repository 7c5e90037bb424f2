"""SLOs and capacity on requests of ten seconds, on the simulator.

The true figures come from `benchmarks/error_rates.py long-truth`, which plays the same server for hours.
"""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from harness.analysis.digest import Digest
from harness.errors import InputError
from harness.runner.loop import run_study
from harness.settings import Plan
from harness.studies.capacity import CapacitySearch
from harness.studies.compare import Compare, Measure
from harness.studies.stored import read_stored
from harness.studies.study import Observer
from tests.support.simulated import (
    DECODER,
    PRODUCTION,
    PRODUCTION_COST,
    STEADY,
    Listener,
    play_sizing,
    simulate,
    store,
    summary,
)
from tests.support.simulated_machine import SimulatedPlayer
from tests.support.tenant_mixes import mix_file
from tests.support.trials import formula

SLO = ["ttft.p95<1s", "tpot.p95<50ms"]
CAPACITY_RPS, TPOT_P95_MS = 2.5, {1.9: 38.7}
CONVERSATION_CAPACITY_RPS = 0.27


def at_production_size(study_class, target=DECODER, **settings):
    study, digests = simulate(study_class, target, cost=PRODUCTION_COST, **PRODUCTION | {"slo": SLO} | settings)
    return study.judge(digests).summary, sum(each.info.load_s for each in digests)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_an_slo_below_the_capacity_passes_in_one_hold_with_the_steady_tpot(seed):
    found, load_s = at_production_size(Measure, rate=1.9, seed=seed)
    tpot = found.checks[1]
    assert (found.verdict, found.results[0].rounds) == ("pass", 1)
    assert load_s < 240
    assert tpot.value == pytest.approx(TPOT_P95_MS[1.9], rel=0.05)
    assert tpot.value == pytest.approx(found.results[0].tpot_ms.p95, rel=0.002)
    assert tpot.low < TPOT_P95_MS[1.9] < tpot.high


@pytest.mark.slow
def test_an_slo_above_the_capacity_fails_in_one_hold():
    found, load_s = at_production_size(Measure, rate=1.25 * CAPACITY_RPS)
    assert (found.verdict, found.checks[1].verdict) == ("fail", "fail")
    assert load_s < 270


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_limit_at_the_true_value_does_not_pass_near_saturation(seed):
    """At 90% of the peak, the tail of TTFT comes from a few long busy periods, which even hours may lack."""
    found, _ = at_production_size(Measure, rate=3.06, slo="ttft.p95<1950ms", rounds=1, seed=seed)
    assert found.verdict == "inconclusive"


@pytest.mark.slow
def test_one_hold_passes_an_error_rate_but_not_a_time_that_the_model_lacks():
    found, _ = at_production_size(Measure, rounds=1, slo=["error_rate<5%", "itl.p50<1s"])
    assert [each.verdict for each in found.checks] == ["pass", "inconclusive"]


@pytest.mark.slow
def test_a_group_whose_requests_all_fail_is_judged_without_the_model():
    settings = PRODUCTION | {"profile": "mixed-length", "prompt_tokens": None, "output_tokens": None, "length_scale": 8}
    settings |= {"rate": 1, "rounds": 1, "slo": "latency.mean[length=long]<60s"}
    study, [*sizing, hold] = simulate(Measure, DECODER, cost=PRODUCTION_COST, **settings)
    records = hold.records.copy()
    records.loc[records.length_class == "long", ["error", "error_message"]] = "http_500"
    assert study.judge([*sizing, Digest(hold.info, records)]).summary.verdict != "pass"


@pytest.mark.slow
def test_a_search_steps_down_from_a_modelled_rate_that_fails_by_errors():
    """Its first step misses. The model then chooses a rate at which the server sheds load."""
    settings = STEADY | PRODUCTION | {"rate": 2.6, "slo": SLO}
    study, player = CapacitySearch.prepare([DECODER], Plan.of(**settings), Observer()), SimulatedPlayer(PRODUCTION_COST)

    def with_errors(hold):
        if not 2.15 < (hold.info.rate_rps or 0) < 2.5:
            return hold
        errors = hold.records.error.mask(hold.records.index % 4 == 0, "http_503")
        return Digest(hold.info, hold.records.assign(error=errors, error_message=errors))

    digests = run_study(study, lambda trials: list(map(with_errors, player(trials))))
    [capacity] = study.judge(digests).summary.capacity
    assert 1.8 < capacity.max_rps <= 2.15


@pytest.mark.slow
def test_a_short_window_of_a_server_that_is_still_filling_passes_nothing():
    """Its own TPOT is far within the limit, which the steady one misses."""
    found, _ = at_production_size(Measure, rate=2.9, warmup=1, duration=8, cooldown=0, slo="tpot.mean<48ms")
    assert found.checks[0].value < 40
    assert found.verdict == "inconclusive"


@pytest.mark.slow
def test_a_given_duration_still_gets_a_warm_up_of_two_latencies():
    _, digests = simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION | {"duration": 20})
    timing = digests[-1].info.timing
    assert timing.duration_s == 20
    # Prefills take 24% of the time, and by Little's law a step has twice as many streams as a reply has seconds.
    latency_s = (0.12 + 300 * 0.02 / 0.76) / (1 - 300 * 0.00025 * 2 / 0.76)
    assert timing.warmup_s == pytest.approx(2 * latency_s, rel=0.1)


@pytest.mark.slow
def test_capacity_starts_from_a_prediction_and_confirms_a_rate_within_six_minutes():
    found, load_s = at_production_size(CapacitySearch, rate=None)
    [capacity] = found.capacity
    assert (capacity.verdict, capacity.limited_by) == ("pass", "tpot.p95<50ms")
    assert 0.85 * CAPACITY_RPS < capacity.max_rps < CAPACITY_RPS < capacity.upper_rps
    assert capacity.predicted_rps == pytest.approx(CAPACITY_RPS, rel=0.05)
    assert [each.missed for each in capacity.curve] == [None, None]
    assert load_s < 330


@pytest.mark.slow
def test_a_first_rate_far_from_the_limit_is_corrected_by_what_it_measures():
    [capacity] = at_production_size(CapacitySearch, rate=1)[0].capacity
    assert 0.85 * CAPACITY_RPS < capacity.max_rps < CAPACITY_RPS
    assert len(capacity.curve) <= 4


@pytest.mark.slow
def test_a_search_that_meets_its_slo_at_the_highest_allowed_rate_gives_a_lower_bound():
    [capacity] = at_production_size(CapacitySearch, rate=None, max_rate=1.5)[0].capacity
    assert (capacity.at_least_rps, capacity.limited_by, capacity.upper_rps) == (1.5, "--max-rate", None)


@pytest.mark.slow
def test_the_budget_that_a_refusal_asks_for_is_enough():
    with pytest.raises(InputError, match="give --budget") as refusal:
        at_production_size(CapacitySearch, rate=None, budget="2m")
    budget = re.search(r"--budget (\w+)", str(refusal.value))[1]
    assert at_production_size(CapacitySearch, rate=None, budget=budget)[0].verdict == "pass"


@pytest.mark.slow
def test_the_time_is_said_before_the_load():
    listener = Listener()
    study = Measure.prepare([DECODER], Plan.of(**STEADY | PRODUCTION | {"slo": SLO}), listener)
    digests = run_study(study, SimulatedPlayer(PRODUCTION_COST))
    said_s = re.search(r"probably know after about (\d+) s", "\n".join(listener.lines))[1]
    assert float(said_s) == pytest.approx(sum(each.info.load_s for each in digests), rel=0.2)


@pytest.mark.slow
def test_many_short_prompts_are_not_taken_to_keep_the_server_busy_with_prefills():
    """A reply takes 2 s, and each prompt shares the step that gives its first token."""
    hold = first_hold(prompt_tokens=16, output_tokens=70, rate=20)
    assert 4 <= hold.timing.warmup_s <= 6


@pytest.mark.slow
def test_a_hold_goes_on_unbroken_until_its_rounds_are_enough():
    """The model does not cover `itl`, which therefore needs five rounds."""
    study, digests = simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION | {"rate": 0.5, "slo": "itl.p50<1s"})
    [hold] = [each for each in digests if each.info.role == "measured"]
    [check] = study.judge(digests).summary.checks
    assert (check.verdict, check.rounds, hold.info.rounds) == ("pass", 5, 5)
    assert hold.info.timing.duration_s == 5 * study.manifest.profiles[0].settings["duration_s"]


@pytest.mark.slow
def test_a_look_at_a_server_that_has_answered_nothing_decides_nothing():
    study = Measure.prepare([DECODER], Plan.of(**STEADY | PRODUCTION | {"slo": SLO}), Observer())
    sizing = play_sizing(study, SimulatedPlayer(PRODUCTION_COST))
    [planned] = study.next(sizing)
    info = replace(sizing[-1].info, role="measured", round=1, slices=[], expected_requests=0, gap_cv=1, rate_rps=2)
    assert not planned.looks.is_answered(Digest(info, sizing[-1].records[:0]))


@pytest.mark.slow
def test_a_gate_repeats_the_first_round_of_a_stored_hold_that_went_on(tmp_path):
    settings = PRODUCTION | {"rate": 0.5, "slo": "itl.p50<1s", "rounds": 2}
    study, digests = simulate(Measure, DECODER, cost=PRODUCTION_COST, **settings)
    assert (digests[-1].info.rounds, study.manifest.stopped_by) == (2, "rounds")
    store(tmp_path / "stored", study, digests)
    [hold] = read_stored(str(tmp_path / "stored")).holds("steady")
    assert hold.info.timing.duration_s == study.manifest.profiles[0].settings["duration_s"]
    assert hold.measured.due_s.max() < hold.info.timing.duration_s
    assert hold.is_valid


@pytest.mark.slow
def test_a_stall_that_the_model_knows_nothing_of_denies_the_pass():
    """One request in 25 waits 2 s more, which is too few for the hold's own p95 but may be more in the long run."""
    study, [*sizing, hold] = simulate(Measure, DECODER, cost=PRODUCTION_COST, **PRODUCTION | {"slo": SLO, "rounds": 1})
    assert study.judge([*sizing, hold]).summary.verdict == "pass"
    earlier_s = hold.records.due_s - np.where(hold.records.index % 25, 0, 2)
    stalled = Digest(hold.info, hold.records.assign(due_s=earlier_s, sent_s=earlier_s))
    ttft = study.judge([*sizing, stalled]).summary.checks[0]
    assert (ttft.verdict, ttft.value < 1000) == ("inconclusive", True)


@pytest.mark.slow
def test_conversations_are_searched_within_ten_minutes():
    found, load_s = at_production_size(CapacitySearch, rate=None, turns=4)
    [capacity] = found.capacity
    assert 0.85 * CONVERSATION_CAPACITY_RPS < capacity.max_rps < CONVERSATION_CAPACITY_RPS < capacity.upper_rps
    assert capacity.conversations.requests_per_s == pytest.approx(4 * capacity.max_rps, rel=0.02)
    assert load_s < 540


@pytest.mark.slow
def test_two_batch_limits_are_compared_at_a_load_where_they_differ():
    small, large = f"small={DECODER},max_num_seqs=2", f"large={DECODER},max_num_seqs=8"
    found = summary(Compare, small, large, cost=PRODUCTION_COST, **PRODUCTION | {"rate": None})
    assert found.rankings[0].winner == "large"


@pytest.mark.parametrize("profile", ["spiky", "stages"])
def test_a_rate_that_varies_gets_a_warm_up_and_a_timeout_that_fit(tmp_path, profile):
    """A reply takes over two minutes, which is the timeout for quick requests."""
    (stages := tmp_path / "stages.toml").write_text(
        "[[stages]]\nlength_s = 40\nrate = 0.1\nto_rate = 0.2\n[[lengths]]\nprompt_tokens = 8\noutput_tokens = 8"
    )
    pace = {"profile": "spiky", "rate": 0.1} if profile == "spiky" else {"profile": str(stages), "rate": None}
    hold = first_hold(output_tokens=6000, **pace)
    assert hold.timing.warmup_s > 2 * 6000 * 0.02
    assert hold.timeout_s > 2 * 6000 * 0.02
    assert hold.timing.duration_s % 5 == 0 if profile == "spiky" else hold.timing.duration_s == 40


def test_a_trace_of_long_requests_gets_a_timeout_that_fits_and_no_warm_up(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("timestamp,prompt_tokens,output_tokens\n0,50,6000\n9,50,6000\n")
    hold = first_hold(profile=str(trace), prompt_tokens=None, output_tokens=None, rate=None)
    assert hold.timing.warmup_s == 0
    assert hold.timeout_s > 2 * 6000 * 0.02


def first_hold(**settings):
    study = Measure.prepare([DECODER], Plan.of(**STEADY | PRODUCTION | settings), Observer())
    [hold] = study.next(play_sizing(study, SimulatedPlayer(PRODUCTION_COST)))
    return hold.workload


def test_the_warm_up_of_conversations_reaches_their_last_turn():
    plan = Plan.of(profile="steady", turns=10, think="15s", rate=2, slo="latency.p95<100ms")
    study = Measure.prepare(["continuous"], plan, Observer())
    [hold] = study.next(play_sizing(study, SimulatedPlayer(PRODUCTION_COST)))
    assert hold.workload.timing.warmup_s >= 9 * 15


@pytest.mark.parametrize("duration", ["9m", "10m"])
def test_one_long_hold_decides_an_slo_on_either_side_of_ten_minutes(duration):
    found = summary(Measure, "none", rate=2, duration=duration, slo="latency.p95<100ms")
    assert (found.verdict, found.results[0].rounds) == ("pass", 1)


@pytest.mark.slow
def test_a_raised_tenant_gets_its_capacity_from_the_model_of_the_mix(tmp_path):
    """Two tenants of the same lengths fill the server together, so chat has what bulk's one a second leaves."""
    profile = mix_file(tmp_path, bulk=(1000, 2000, 200, 400), bulk_rps=1, chat_rps=1)
    lengths = dict.fromkeys(["prompt_tokens", "output_tokens", "rate"])
    slo = ["ttft.p95[tenant=chat]<1s", "tpot.p95[tenant=chat]<50ms"]
    target = f"{DECODER},scheduling_policy=fcfs"
    found, load_s = at_production_size(CapacitySearch, target, profile=str(profile), tenant="chat", slo=slo, **lengths)
    [capacity] = found.capacity
    assert capacity.tenant == "chat"
    assert capacity.estimated_rps == pytest.approx(CAPACITY_RPS - 1, rel=0.15)
    assert 0.7 * (CAPACITY_RPS - 1) < capacity.max_rps < CAPACITY_RPS - 1
    assert load_s < 600


def on_a_small_model(study_class, **settings):
    """A request takes 0.64 s alone, and about 2 s near the capacity."""
    cost = formula("decoder", step=6, sequence=0.25, prompt_token=0.03)
    lengths = {"prompt_tokens": "400-600", "output_tokens": "80-120", "slo": "tpot.p95<30ms"}
    return simulate(study_class, DECODER, cost=cost, **PRODUCTION | lengths | settings)


@pytest.mark.slow
def test_a_search_fits_its_holds_to_requests_that_are_long_only_under_load():
    """Holds of ten minutes give a TPOT p95 of 28.3 ms at 17 a second, and 30.5 ms at 17.5."""
    study, digests = on_a_small_model(CapacitySearch, rate=None)
    [found] = study.judge(digests).summary.capacity
    assert found.verdict == "pass"
    assert 0.85 * 17.4 < found.max_rps < 17.4
    assert found.estimated_rps == pytest.approx(17.4, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(("rate_rps", "is_long"), [(2, False), (16, True)])
def test_a_run_has_long_holds_only_if_its_load_makes_the_requests_long(rate_rps, is_long):
    study, digests = on_a_small_model(Measure, rate=rate_rps)
    hold = digests[-1]
    latency_s = hold.succeeded.latency_ms.mean() / 1000
    assert (latency_s > 1) == (study.manifest.design.first_pass == 1) == is_long
    assert hold.info.timing.warmup_s > 1.5 * latency_s
    assert study.judge(digests).summary.verdict == "pass"
