"""Figures within their limits that must not pass, and figures that are known to be off."""

import pytest
from pytest import approx

from harness.store.manifest import Origin
from harness.studies.gate import Gate
from tests.support.trials import evenly, manifest_of, summary_of, trial

EMPTY = {"chunks": 0, "output_tokens": 4}
FORCED_BUT_SHORT = {"requested_output_tokens": 500, "output_tokens": 2, "is_length_forced": True}
TRUNCATED = {"requested_prompt_tokens": lambda n: 100 + n, "prompt_tokens": lambda n: min(128, 100 + n)}
SOME_EMPTY = {"chunks": lambda n: int(n % 10 > 0)}
THROTTLED = {"error": lambda n: None if n % 50 else "http_429", "hit_quota": lambda n: not n % 50}


def rounds_of(latency_s=0.05, target="a", **fields):
    return [trial(evenly(latency_s, **fields), round=number, target=target) for number in range(1, 6)]


def slo_summary(rounds, *slos):
    return summary_of(*rounds, command="run", slos=slos, rounds=5)


@pytest.mark.slow
@pytest.mark.parametrize("fields", [{}, EMPTY, SOME_EMPTY, FORCED_BUT_SHORT, TRUNCATED, THROTTLED])
def test_an_slo_passes_only_on_the_work_that_was_asked_for(fields):
    summary = slo_summary(rounds_of(**fields), "latency.p95<1s", "error_rate<5%")
    assert [check.verdict for check in summary.checks] == ["inconclusive" if fields else "pass"] * 2
    assert not summary.results[0].overloaded


@pytest.mark.slow
def test_empty_replies_are_no_goodput_and_no_measurement():
    summary = slo_summary(rounds_of(**EMPTY), "latency.p95<1s")
    assert (summary.results[0].goodput_rps, summary.verdict) == (0, "invalid")


@pytest.mark.slow
@pytest.mark.parametrize("fields", [SOME_EMPTY, TRUNCATED])
def test_a_candidate_that_does_less_work_passes_no_gate(fields):
    rounds = [*rounds_of(), *rounds_of(0.04, "b", **fields)]
    summary = summary_of(*rounds, command="gate", tolerances=["latency.p95=10%"], rounds=5)
    assert summary.verdict == "inconclusive"


@pytest.mark.slow
def test_a_target_with_empty_replies_wins_no_comparison():
    [ranking] = summary_of(*rounds_of(), *rounds_of(0.01, "b", **SOME_EMPTY), rounds=5).rankings
    assert (ranking.order, ranking.winner) == (["b", "a"], None)


@pytest.mark.slow
def test_a_tail_that_the_generators_pauses_made_is_not_given_and_fails_nothing():
    rounds = rounds_of(lambda n: 0.01 + 0.03 * (n % 50 == 0), lag_s=lambda n: 0.03 * (n % 50 == 0))
    summary = slo_summary(rounds, "latency.p99<20ms")
    assert (summary.results[0].latency_ms.p95, summary.results[0].latency_ms.p99) == (approx(10, rel=0.01), None)
    assert summary.verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(("processor", "verdict"), [("the same", "fail"), ("another", "inconclusive")])
def test_sides_from_different_kinds_of_machine_decide_no_gate(processor, verdict):
    manifest = manifest_of("gate", tolerances=["latency.p50=10%"], rounds=5)
    manifest.machine = {"processor": "the same"}
    manifest.targets[0].origin = Origin("", {"processor": processor})
    assert Gate(manifest).judge([*rounds_of(), *rounds_of(0.1, "b")]).summary.verdict == verdict
