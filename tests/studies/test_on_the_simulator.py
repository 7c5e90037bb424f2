"""Whole studies, run by the runner's own loop on the simulator, against queueing formulas."""

import socket
import subprocess

import pytest
from msgspec.structs import replace
from pytest import approx

from harness.settings import Plan
from harness.studies.capacity import CapacitySearch
from harness.studies.compare import Compare
from harness.studies.gate import Gate
from harness.studies.study import Observer
from harness.studies.tune import Tune
from tests.support.simulated import STEADY, simulate, summary
from tests.support.trials import formula


@pytest.fixture(autouse=True)
def no_socket_or_process(monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(subprocess, "Popen")


@pytest.mark.slow
def test_a_comparison_probes_the_peak_and_finds_the_mean_of_an_md1_queue():
    found = summary(Compare, "none", "dynamic:max_wait_ms=0", load=0.5, duration=60)
    alone, batched = found.results
    assert alone.peak_rps == approx(100, rel=0.01)
    assert alone.rate_rps == approx(50, rel=0.01)
    assert alone.latency_ms.mean == approx(15.2, rel=0.05)
    assert found.rankings[0].winner == batched.target


@pytest.mark.slow
@pytest.mark.parametrize(
    ("candidate", "verdict"), [("dynamic:max_wait_ms=5", "pass"), ("dynamic:max_wait_ms=20", "fail")]
)
def test_a_gate_passes_the_same_setting_and_fails_a_slower_one(candidate, verdict):
    assert summary(Gate, "dynamic:max_wait_ms=5", candidate, rate=100).verdict == verdict


@pytest.mark.slow
def test_every_trial_of_a_gate_has_its_role():
    _, digests = simulate(Gate, "none", "none", rate=30, rounds=2, duration=5, tolerance="throughput=10%")
    assert {each.info.role for each in digests if not each.info.round} == {"bursts", "probe"}
    assert {each.info.role for each in digests if each.info.round == 1} == {"bursts", "measured", "saturating"}


@pytest.mark.slow
def test_a_capacity_search_stays_below_the_rate_of_the_formula():
    """The mean of an M/D/1 queue with a service time of 10 ms reaches 20 ms at 66.7 requests a second."""
    [found] = summary(CapacitySearch, "none", slo="latency.mean<20.2ms").capacity
    assert 50 < found.max_rps < 66.7


@pytest.mark.slow
def test_tuning_recovers_the_cost_of_a_step_and_chooses_no_wait():
    found = summary(
        Tune,
        "dynamic:max_wait_ms=30",
        cost=formula(step=4, sequence=0.6),
        vary="max_wait_ms=0,30",
        rate=200,
        slo="latency.p50<20ms",
    )
    assert found.tuning.cost.cost_ms["step"] == approx(4, rel=0.01)
    assert found.tuning.best == "dynamic:max_wait_ms=0"


@pytest.mark.slow
def test_a_study_asks_only_for_the_trials_that_it_has_no_digest_of():
    first, digests = simulate(Compare, "none", "static", rate=20, rounds=2)
    again = Compare.prepare(["none", "static"], Plan.of(**STEADY, rate=20, rounds=2), Observer())
    for _ in range(2):
        [last] = again.next(digests[:-1])
        assert (last.target.label, last.round) == (digests[-1].info.target, digests[-1].info.round)
    assert again.next(digests) == []
    assert Compare(replace(first.manifest)).judge(digests).summary == first.judge(digests).summary
