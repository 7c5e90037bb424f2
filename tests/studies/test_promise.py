"""A pass is a promise: default gates on the simulator, with candidates that are worse in ways that hide easily."""

import dataclasses

import numpy as np
import pytest
from msgspec.structs import replace

from harness.plan.design import Sized, gate_design
from harness.plan.inputs import Pacing, read_inputs
from harness.report.answer import answer_of
from harness.runner.loop import run_study
from harness.settings import Plan
from harness.studies.gate import Gate
from tests.support.simulated import DECODER, PRODUCTION, PRODUCTION_COST, Listener, play_sizing
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.trials import formula

SMALL = {"profile": "steady", "prompt_tokens": "1000", "output_tokens": "8", "rate": 10}
SMALL_COST = formula("decoder", step=2, sequence=0.1, prompt_token=0.02)


def prepared(settings=SMALL):
    listener = Listener()
    return Gate.prepare([f"a={DECODER}", f"b={DECODER}"], Plan.of(**settings), listener), listener.lines


def gated(change=None, settings=SMALL, cost=SMALL_COST, machine=None, seed=0):
    """`change` edits the records of each of the candidate's trials."""
    player, rng = SimulatedPlayer(cost, seed, machine or Machine()), np.random.default_rng(seed)

    def changed(trial):
        if not change or trial.info.target == "a":
            return trial
        records = trial.records.copy()
        change(records, trial.info, rng)
        return dataclasses.replace(trial, records=records, batches=None, visits=None)

    study, _ = prepared(settings)
    digests = run_study(study, lambda trials: list(map(changed, player(trials))))
    return study.judge(digests).summary


def verdicts(summary):
    return {each.metric: each.verdict for each in summary.checks}


def delay(records, delays_s):
    for name in ("first_output_s", "last_output_s", "ended_s"):
        records[name] += delays_s


def fail(records, chosen):
    records.loc[chosen, ["error", "error_message"]] = "http_500"


@pytest.mark.slow
def test_the_design_does_not_depend_on_the_noise_of_the_measured_load_and_is_printed_before_it():
    study, lines = prepared()
    digests = play_sizing(study, SimulatedPlayer(SMALL_COST))
    design, said = study.manifest.design, list(lines)
    assert f"steady: a pass needs {', '.join(design.tolerances['steady'])}" in said
    noisy = SimulatedPlayer(SMALL_COST, machine=Machine(drift_sd=0.3, stall_chance=0.2))
    while trials := study.next(digests):
        digests += noisy(trials)
    assert study.manifest.design == design
    assert [each.rule for each in study.judge(digests).summary.checks if each.metric] == design.tolerances["steady"]


def test_two_running_servers_get_twice_the_budget_in_rounds_of_the_same_length():
    inputs = read_inputs(["http://127.0.0.1:1", "http://127.0.0.1:2"], Plan.of(**SMALL), Pacing(3, 165, holds=14))
    sized = [Sized(inputs.known_workloads["steady"], latency_s=0.05)]
    design = gate_design(inputs, sized, spent_s=0, has_stored_side=False)
    assert (design.budget_s, design.looks[-1], design.round_s) == (330, 16, 165 / 8)


def test_the_checks_do_not_depend_on_the_noise_while_the_run_is_sized():
    tolerances = []
    for seed, drift_sd in enumerate((0, 0.1, 0.3)):
        study, _ = prepared()
        play_sizing(study, SimulatedPlayer(SMALL_COST, seed, Machine(drift_sd=drift_sd)))
        tolerances.append(study.manifest.design.tolerances["steady"])
    assert tolerances[0] == tolerances[1] == tolerances[2]


@pytest.mark.slow
def test_a_pass_names_the_very_checks_that_were_printed():
    study, lines = prepared()
    digests = run_study(study, SimulatedPlayer(SMALL_COST))
    answer = answer_of(study.judge(digests).summary, study.manifest)
    [printed] = (line.partition("a pass needs ")[2].split(", ") for line in lines if "a pass needs" in line)
    assert [(each.rule, each.verdict) for each in answer.summary.checks] == [(each, "pass") for each in printed]
    assert {each.partition("=")[0].partition(".")[0] for each in printed} == {
        "cost",
        "tpot",
        "latency",
        "ttft",
        "error_rate",
    }
    assert all(each in answer.headline for each in printed)


@pytest.mark.slow
def test_a_doubled_tail_with_the_same_median_does_not_pass():
    def change(records, info, rng):
        delay(records, 0.06 * (rng.random(len(records)) < 0.1) * (info.role != "bursts"))

    summary = gated(change)
    assert summary.verdict != "pass"
    assert verdicts(summary)["latency.p95"] != "pass"


def test_a_slower_prefill_fails_at_production_size():
    slower = replace(PRODUCTION_COST, cost_ms=PRODUCTION_COST.cost_ms | {"prompt_token": 0.08 * 1.29})
    players = {"a": SimulatedPlayer(PRODUCTION_COST), "b": SimulatedPlayer(slower)}
    study, _ = prepared(PRODUCTION)
    digests = run_study(study, lambda trials: [players[each.target.label]([each])[0] for each in trials])
    cost = study.judge(digests).summary.checks[0]
    assert (cost.metric, cost.verdict) == ("cost", "fail")
    assert cost.point.startswith("prefill")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_fifteen_percent_slower_does_not_pass_on_a_noisy_machine(seed):
    machine = Machine(drift_sd=0.1, process_sd=0.02, stall_chance=0.05, slowness={"b": 1.15})
    assert gated(machine=machine, seed=seed).verdict != "pass"


@pytest.mark.slow
def test_slower_tokens_fail_behind_a_long_first_token():
    def change(records, info, rng):
        records["itl_ms"] *= 1.5
        records["last_output_s"] += 0.5 * (records.last_output_s - records.first_output_s)
        records["ended_s"] = records.last_output_s

    summary = gated(change, SMALL | {"rate": 1}, formula("decoder", step=2, prompt_token=0.3))
    assert summary.verdict == verdicts(summary)["cost"] == "fail"


@pytest.mark.slow
def test_errors_that_come_only_while_it_is_busy_fail():
    def change(records, info, rng):
        at_once = records.groupby("due_s").due_s.transform("size")
        fail(records, (at_once > 4) & (rng.random(len(records)) < 0.3))

    assert verdicts(gated(change))["error_rate"] == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cost"),
    [
        (SMALL, SMALL_COST),
        (PRODUCTION, PRODUCTION_COST),
        (SMALL | {"rate": 4}, SMALL_COST),
    ],
)
def test_failing_three_requests_in_a_hundred_does_not_pass(settings, cost):
    summary = gated(lambda records, info, rng: fail(records, rng.random(len(records)) < 0.03), settings, cost)
    assert verdicts(summary)["error_rate"] != "pass"


def apology(records, info, rng):
    records["last_output_s"] = records["ended_s"] = records.first_output_s
    records[["first_output_s", "output_tokens", "prompt_tokens"]] = np.nan
    records["chunks"] = 1
    records["itl_ms"] = [np.zeros(0)] * len(records)


def cut_prompts(records, info, rng):
    records["prompt_tokens"] = records.prompt_tokens.clip(upper=128)


@pytest.mark.slow
@pytest.mark.parametrize("change", [apology, cut_prompts])
def test_a_candidate_that_does_less_work_passes_nothing_on_speed(change):
    summary = gated(change)
    assert summary.verdict != "pass"
    assert "pass" not in [each.verdict for each in summary.checks if each.unit == "ratio"]


@pytest.mark.slow
def test_a_candidate_that_does_not_say_how_much_it_read_passes_nothing_on_speed():
    def change(records, info, rng):
        records["prompt_tokens"] = np.nan

    assert verdicts(gated(change))["cost"] == "inconclusive"


@pytest.mark.slow
def test_clean_bursts_do_not_dilute_the_errors_of_the_traffic():
    def change(records, info, rng):
        fail(records, (records.index == 30) & (info.role == "measured"))

    assert verdicts(gated(change, PRODUCTION, PRODUCTION_COST))["error_rate"] == "inconclusive"


@pytest.mark.slow
def test_a_burst_that_is_admitted_slowly_fails_though_each_step_is_as_quick():
    def change(records, info, rng):
        delay(records, 0.1 * (records.groupby("due_s").due_s.transform("size") > 4))

    cost = gated(change).checks[0]
    assert (cost.verdict, cost.point.split()[0]) == ("fail", "burst")


def test_a_low_rate_gets_more_time_in_place_of_a_lower_percentile():
    study, _ = prepared(SMALL | {"rate": 2.5})
    play_sizing(study, SimulatedPlayer(SMALL_COST))
    assert "latency.p95=50%" in study.manifest.design.tolerances["steady"]
    assert study.manifest.design.budget_s == 220
