"""The recovery from a spike, on a simulated server that takes 50 ms for each request, one at a time.

Clients give up after 0.5 s, so in a storm every request that the server starts is about to be abandoned.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

from harness.analysis.digest import Digest
from harness.analysis.verdicts.rules import parse_clause
from harness.plan.spike import Spiked, SpikeTimes
from harness.report.answer import answer_of
from harness.settings import Plan
from harness.simulator.trial import Simulated
from harness.studies.capacity import CapacitySearch
from harness.studies.compare import Measure
from harness.studies.recovery_search import RecoverySearch
from harness.studies.search_plan import search_inputs
from harness.traffic.timing import Timing
from tests.support.simulated import STEADY, simulate, store
from tests.support.trials import formula, manifest_of

COST, PEAK_RPS = formula(step=50), 20
CLIENTS = {"retries": 2, "give_up_after": "500ms"}
SEARCH = {"slo": "latency.p50<150ms", "rate": 12, "duration": 8, "rounds": 5, "launch_rate": 12}
LENGTHS = "[[lengths]]\nprompt_tokens = 8\noutput_tokens = 1\n"


@pytest.fixture(scope="module")
def searched():
    study, digests = simulate(CapacitySearch, "none", cost=COST, **CLIENTS | SEARCH)
    return study, digests, answer_of(study.judge(digests).summary, study.manifest)


def recovery_from(capacity_rps, target="none", slos=(), max_rate_rps=None, **clients):
    """The search alone, which is far quicker than a whole study."""
    inputs = search_inputs([target], Plan.of(**STEADY | clients), 1)
    profile, deployment = inputs.profiles["steady"], inputs.targets[0].deployment

    def played(workload):
        return Simulated(deployment, COST, workload, workload.schedule(0, 1), 0, math.inf).trial()

    steady = profile.at_rate(capacity_rps)
    manifest = manifest_of("capacity", max_rate_rps=max_rate_rps)
    search = RecoverySearch.of(capacity_rps, [played(steady)], list(map(parse_clause, slos)), manifest)
    while step := search.next_step(PEAK_RPS, attempts=3):
        factor = step.spike_rps / step.rate_rps
        search = search.after(played(Spiked.of(profile.at_rate(step.rate_rps), SpikeTimes.of(steady, 0), factor)))
    return search.conclusion()


def storms_in(summary):
    return [each for each in summary.findings if each.code == "retry_storm"]


def served_long_after_a_spike(rate_rps):
    """The truth: the share of users served in the last third of a run that is twice as long as the search's."""
    inputs = search_inputs(["none"], Plan.of(**STEADY | CLIENTS | {"arrivals": "even"}), 1)
    workload = replace(inputs.profiles["steady"].at_rate(rate_rps), timing=Timing(0, 90, 5))
    schedule = workload.schedule(0, 1)
    spike = schedule[:100].copy()
    spike["due_s"] = np.linspace(-2, 0, 100)
    schedule = np.concatenate([spike, schedule])
    users = Simulated(inputs.targets[0].deployment, COST, workload, schedule, 0, math.inf).trial().measured
    return users.ok[users.due_s > 60].mean()


@pytest.mark.slow
def test_the_recovery_rate_is_below_the_capacity_and_near_that_of_long_runs(searched):
    [found] = searched[2].summary.capacity
    assert found.recovers_at_rps < found.recovery.fails_at_rps <= found.max_rps
    assert served_long_after_a_spike(found.recovers_at_rps) == 1
    assert served_long_after_a_spike(1.15 * found.recovers_at_rps) < 0.5


@pytest.mark.slow
def test_a_launch_rate_above_the_recovery_rate_is_called_out(searched):
    answer = searched[2]
    assert answer.summary.capacity[0].recovery.replicas == 2
    assert "recovers only at" in answer.headline
    assert any("above the recovery rate" in each for each in answer.reasons)


@pytest.mark.slow
def test_the_advised_queue_limit_lets_it_recover_from_its_full_capacity(searched):
    before = searched[2]
    [storm] = storms_in(before.summary)
    limit = int(storm.evidence["queue_limit"])
    assert f" {limit} " in before.next_step
    capacity_rps = before.summary.capacity[0].max_rps
    after = recovery_from(capacity_rps, f"none:max_queue_size={limit}", **CLIENTS)
    assert (after.at_least_rps, after.fails_at_rps, after.reason) == (capacity_rps, None, None)


@pytest.mark.slow
def test_the_spikes_change_nothing_of_the_capacity_and_the_folder_gives_the_same(searched, tmp_path):
    study, digests, answer = searched
    without = study.judge([each for each in digests if each.info.role != "recovery"]).summary
    assert (without.checks, without.results) == (answer.summary.checks, answer.summary.results)
    assert without.capacity[0].curve == answer.summary.capacity[0].curve
    assert without.capacity[0].recovers_at_rps is None
    assert "--budget" in without.capacity[0].recovery.reason
    stored = store(tmp_path / "run", study, digests).read_trials().values()
    rebuilt = CapacitySearch(study.manifest).judge(list(map(Digest.of, stored))).summary
    assert rebuilt.capacity[0].recovery == answer.summary.capacity[0].recovery


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (CLIENTS | {"max_rate_rps": 12}, "--max-rate leaves no room"),
        (CLIENTS | {"max_rate_rps": 18}, "within --max-rate did not overload"),
        ({"retries": 2}, "give --give-up-after"),
    ],
)
def test_what_was_not_established_has_a_reason(settings, cause):
    found = recovery_from(12, **settings)
    assert found.at_least_rps is None
    assert cause in found.reason
    assert all(each.spike_rps <= settings.get("max_rate_rps", math.inf) + 1e-9 for each in found.trials)


def test_patient_clients_only_leave_a_backlog():
    """The spike leaves 80 requests, which 8 a second of spare speed clear in 10 s."""
    found = recovery_from(12, slos=["latency.p95<300ms"], retries=2)
    assert (found.at_least_rps, found.reason) == (12, None)
    assert found.trials[-1].recovery_s == pytest.approx(10, abs=1.5)
    assert not found.trials[-1].was_retried


def test_only_the_raised_tenant_spikes(tmp_path):
    tenants = "".join(f"[[tenants]]\nname = '{name}'\nprofile = 'steady'\nrate = 2\n" for name in ("chat", "bulk"))
    (tmp_path / "mix.toml").write_text(tenants)
    plan = Plan.of(**STEADY | CLIENTS | {"profile": str(tmp_path / "mix.toml"), "tenant": "chat"})
    [profile] = search_inputs(["none"], plan, 1).profiles.values()
    schedule = Spiked.of(profile.at_rate(3), SpikeTimes(10, 20, 0), factor=5).schedule(0, 1)
    in_spike = schedule["due_s"] < 10
    assert np.bincount(schedule["length_class"][in_spike]).tolist() == [150, 20]
    assert np.bincount(schedule["length_class"][~in_spike]).tolist() == [60, 40]


@pytest.mark.parametrize(
    ("target", "rate_rps", "is_storm"),
    [("none", 15, True), ("none", 4, False), ("none:max_queue_size=3", 15, False), ("none", 40, False)],
)
def test_a_run_names_a_storm_only_if_it_outlasts_the_spike_at_a_rate_that_was_held(
    tmp_path, target, rate_rps, is_storm
):
    spikes = "arrivals = 'even'\n[spikes]\nevery_s = 20\nstart_s = 4\nlength_s = 1\nfactor = 6\n"
    (tmp_path / "spiky.toml").write_text(spikes + LENGTHS)
    settings = {"profile": str(tmp_path / "spiky.toml"), "rate": rate_rps, "rounds": 1, "duration": 20}
    study, digests = simulate(Measure, target, cost=COST, **CLIENTS | settings)
    assert bool(storms_in(study.judge(digests).summary)) == is_storm
