"""Sides that did unequal work, or that ran at other times."""

import pytest
from pytest import approx

from harness.cli.report import rebuild
from harness.settings import Plan
from harness.store.folder import ResultsFolder
from harness.studies.gate import Gate
from harness.studies.study import Observer
from tests.support.reports import stored
from tests.support.trials import evenly, manifest_of, summary_of, trial


def streamed(target, tokens, tpot_s, **fields):
    """Five rounds in which 24 tokens were asked for."""
    fields |= {"requested_output_tokens": 24, "output_tokens": tokens, "chunks": tokens}
    fields |= {"first_output_s": lambda n: n / 20 + 0.01, "itl_ms": [1000 * tpot_s] * (tokens - 1)}
    records = evenly(0.01 + tpot_s * (tokens - 1), 200, **fields)
    return [trial(records, target=target, round=number) for number in range(1, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("is_forced", [False, True])
def test_a_side_that_stops_early_wins_nothing_and_is_ranked_per_token(is_forced):
    sides = [
        *streamed("a", 3, 0.004, is_length_forced=is_forced),
        *streamed("b", 24, 0.002, is_length_forced=is_forced),
    ]
    [ranking] = summary_of(*sides, rounds=5).rankings
    assert (ranking.winner, ranking.metric, ranking.order) == (None, "tpot.p50", ["b", "a"])
    assert ranking.margin.ratio == approx(0.5)
    assert "less work" in ranking.reason
    assert ("though --ignore-eos was given" in ranking.reason) == is_forced


@pytest.mark.slow
def test_a_baseline_that_stops_early_does_not_fail_a_faster_server():
    sides = [*streamed("a", 3, 0.004), *streamed("b", 24, 0.002)]
    summary = summary_of(*sides, command="gate", tolerances=["latency.p50=25%", "tpot.p50=25%"], rounds=5)
    assert [each.verdict for each in summary.checks] == ["inconclusive", "pass"]
    assert "the baseline may have done less work" in summary.checks[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(("slowness", "verdicts"), [(1.22, {"pass", "inconclusive"}), (2.5, {"fail"})])
@pytest.mark.parametrize("settings", [{}, {"tolerance": "latency.p50=10%"}])
def test_a_stored_baseline_allows_for_a_machine_that_is_slower_today(tmp_path, slowness, verdicts, settings):
    for name, latency_s in (("old", 0.1), ("new", 0.1 * slowness)):
        trials = [trial(evenly(latency_s, 200), round=number) for number in range(1, 6)]
        ResultsFolder.create(tmp_path / name, "").write_run(manifest_of("run", rounds=5), trials)
    study = Gate.prepare([str(tmp_path / "old"), str(tmp_path / "new")], Plan.of(**settings), Observer())
    summary = study.judge(study.stored).summary
    assert summary.verdict in verdicts
    assert summary.checks[0].value == approx(slowness)
    assert summary.checks[0].high / slowness > 1.25


@pytest.mark.slow
def test_two_runs_that_replaced_spoiled_trials_are_valid_side_by_side(tmp_path):
    for name in "ab":
        trials = [trial(evenly(0.1, 200, lag_s=0.05 if each == 2 else 0), round=each) for each in range(1, 7)]
        assert stored(tmp_path / name, trials, command="run", slos=["latency.p50<1s"], rounds=6).exit_code == 0
    outcome = rebuild([tmp_path / "a", tmp_path / "b"], tmp_path / "both")
    assert outcome.exit_code == 0
    assert [(each.valid, each.rounds) for each in outcome.summary.results] == [(True, 5)] * 2


@pytest.mark.slow
def test_one_shortfall_of_the_baseline_does_not_excuse_another_of_the_candidate():
    asked = {"is_length_forced": True, "requested_prompt_tokens": lambda n: 1000 + 5 * n}
    baseline = streamed("a", 12, 0.002, prompt_tokens=lambda n: 1000 + 5 * n, **asked)
    candidate = streamed("b", 12, 0.002, prompt_tokens=lambda n: min(1200, 1000 + 5 * n), **asked)
    [check] = summary_of(*baseline, *candidate, command="gate", tolerances=["latency.p50=25%"], rounds=5).checks
    assert check.verdict == "inconclusive"
    assert "cut prompts to 1,200" in check.reason
