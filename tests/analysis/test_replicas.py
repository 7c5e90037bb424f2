"""Fleets whose replicas, speeds and routing are known."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import asdict, replace
from pytest import approx

from harness.analysis.digest import Digest
from harness.analysis.fleet import clusters
from harness.stats.factors import relative_factors
from tests.support.routed import (
    ITEM_MS,
    STEP_MS,
    at_random,
    behind_a_router,
    in_turn,
    killed,
    mode,
    one_slow,
    replicas_of,
)
from tests.support.trials import evenly, summary_of, trial

OF_A_FLEET = {"slow_replica", "failing_replica", "lost_replica", "new_replica", "uneven_routing"}


def fleet_findings(*trials):
    return {each.code: each for each in summary_of(*trials).findings if each.code in OF_A_FLEET}


def changed(made, **columns):
    return Digest(made.info, made.records.assign(**columns))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seen", "source"),
    [
        ({}, "header"),
        ({"streamed": False}, "header"),
        ({"header": False, "scraped": True}, "timing"),
        ({"header": False, "scraped": True, "streamed": False}, "metrics"),
    ],
)
def test_the_first_finding_names_the_slow_replica(seen, source):
    summary = summary_of(behind_a_router(one_slow(), **seen))
    first, *others = summary.findings
    assert summary.results[0].fleet.source == source
    assert (first.code, first.replica) == ("slow_replica", "r1")
    assert first.message.startswith("Replica r1 is slow")
    assert first.evidence["ratio"] == approx(1.5, abs=0.12)
    assert not any("faster model" in each.message for each in others)


@pytest.mark.slow
def test_from_timing_alone_the_slow_replica_is_named_by_one_of_its_requests():
    first = summary_of(behind_a_router(one_slow(), header=False)).findings[0]
    assert first.code == "slow_replica"
    assert "X-Request-ID r1-" in first.message
    assert "estimated from timing" in first.message


@pytest.mark.slow
def test_each_replicas_figures_are_those_of_its_own_log_and_formula():
    result = summary_of(behind_a_router(one_slow())).results[0]
    for replica, (name, own), factor in zip(result.replicas, one_slow().items(), (1, 1.5, 1), strict=True):
        truth = summary_of(own).results[0]
        assert (replica.name, replica.requests) == (name, truth.requests)
        assert replica.share == approx(truth.requests.scheduled / result.requests.scheduled)
        assert replica.tpot_ms.p50 == approx(truth.tpot_ms.p50, rel=0.01)
        assert replica.mean_size == approx(truth.batches.mean_size, rel=0.03)
        assert replica.estimated_tail_ms.busy_wait == approx(truth.tail_ms.busy_wait, abs=5)
        assert sum(filter(None, asdict(replica.estimated_tail_ms).values())) == approx(
            sum(asdict(truth.tail_ms).values()), rel=0.01
        )
        assert replica.step_ms == approx({n: factor * (STEP_MS + ITEM_MS * n) for n in replica.step_ms}, abs=0.2)
        assert replica.slowness.low <= factor * 1.01 and factor * 0.99 <= replica.slowness.high
    assert result.timing.step_ms is None


@pytest.mark.slow
def test_two_slow_replicas_of_three_are_both_found():
    made = behind_a_router(replicas_of([mode(1.4), mode(), mode(1.6)]))
    message = fleet_findings(made)["slow_replica"].message
    assert message.startswith("Replica r2 is slow")
    assert "r0 (1.4" in message


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "weight", "codes"), [(1.5, 1, ["slow_replica"]), (1, 3, ["uneven_routing"])])
def test_replicas_that_answer_in_one_step_are_told_slow_from_crowded(factor, weight, codes):
    modes = [f"none:model=synthetic,fixed_ms={40 * each},per_item_ms=0" for each in (factor, 1)]
    replicas = replicas_of(modes, lambda number, *_: int(number % (weight + 1) == 0), rate_rps=26)
    made = behind_a_router(replicas, streamed=False)
    result = summary_of(made).results[0]
    assert result.replicas[0].slowness.ratio == approx(factor, abs=0.12)
    assert list(fleet_findings(made))[:1] == codes


@pytest.mark.slow
def test_a_replica_that_only_prefills_slowly_is_slow_to_its_first_token():
    made = behind_a_router(replicas_of([mode(), mode(prefill_factor=3)], rate_rps=4))
    assert "Replica r1 is slow: at the same load, a first token" in fleet_findings(made)["slow_replica"].message


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3, 5, 8])
def test_timing_alone_counts_a_healthy_fleet_places_its_streams_and_blames_none(count):
    made = behind_a_router(replicas_of([mode()] * count, at_random(count), 6 * count, seed=count), header=False)
    placed = pd.crosstab(made.placement.names, made.records.truth)
    assert len(placed) == count
    assert placed.max(axis=1).sum() == placed.sum(axis=None) > 0.7 * len(made.records)
    assert not fleet_findings(made)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("rate_rps", [2, 5, 9])
def test_on_replicas_that_are_often_idle_timing_is_right_or_declines(rate_rps, seed):
    made = behind_a_router(replicas_of([mode()] * 4, at_random(4), rate_rps, seed), header=False)
    placed = pd.crosstab(made.placement.names, made.records.truth) if made.placement else pd.DataFrame()
    assert len(placed) in (0, 4)
    assert placed.max(axis=1).sum() >= 0.95 * placed.to_numpy().sum()
    assert not fleet_findings(made)


def test_a_long_trial_is_clustered_in_pieces_with_the_same_result(monkeypatch):
    made = behind_a_router(one_slow(), header=False)
    whole = clusters.find_clusters(made)
    monkeypatch.setattr(clusters, "STREAMS_AT_ONCE", 50)
    assert clusters.find_clusters(made).replicas.equals(whole.replicas)


@pytest.fixture(scope="module")
def single():
    return behind_a_router(replicas_of([mode()], rate_rps=10), header=False)


def test_one_server_is_no_fleet_even_if_half_of_its_streams_come_late(single):
    delay_s = 0.004 * (single.records.index % 2)
    late = {name: single.records[name] + delay_s for name in ("first_output_s", "last_output_s", "ended_s")}
    assert single.placement is None
    assert changed(single, **late).placement is None


def test_two_addresses_of_one_server_are_no_replicas(single):
    assert changed(single, address=(single.records.index % 2).astype(str)).placement is None


def test_addresses_name_replicas_unless_their_streams_share_steps():
    made = behind_a_router(one_slow(), header=False)
    assert changed(made, address=made.records.truth).placement.source == "address"
    proxies = np.random.default_rng(0).choice(["a", "b"], len(made.records))
    placement = changed(made, address=proxies).placement
    assert (placement.source, placement.count) == ("timing", 3)


def test_models_with_workers_of_their_own_are_no_replicas():
    made = behind_a_router(one_slow(), header=False)
    assert changed(made, model=made.records.truth).placement is None


@pytest.mark.slow
def test_a_larger_model_is_not_a_slow_replica():
    made = behind_a_router(one_slow())
    assert not fleet_findings(changed(made, model=np.where(made.records.truth == "r1", "large", "small")))


def test_behind_a_router_whose_replicas_are_unknown_the_model_is_not_blamed():
    made = behind_a_router(one_slow(), header=False, streamed=False)
    [finding] = summary_of(Digest(replace(made.info, router="nginx"), made.records)).findings
    assert "may be one slow replica" in finding.advice


def test_a_header_that_names_each_request_is_not_used():
    result = summary_of(trial(evenly(0.01, 100, replica=str))).results[0]
    assert result.replicas == []
    assert "replica_header_unused" in [each.code for each in result.problems]


@pytest.mark.slow
@pytest.mark.parametrize("seen", [{}, {"streamed": False}, {"header": False, "scraped": True, "streamed": False}])
def test_a_healthy_replica_with_three_times_the_weight_is_crowded_and_not_slow(seen):
    replicas = replicas_of([mode()] * 3, lambda number, *_: max(0, number % 5 - 2), rate_rps=22)
    found = fleet_findings(behind_a_router(replicas, **seen))
    assert list(found) == ["uneven_routing"]
    assert found["uneven_routing"].message.startswith("Replica r0 got")
    assert found["uneven_routing"].evidence["share"] == approx(0.6, abs=0.03)


@pytest.mark.slow
def test_random_routing_queues_requests_beside_free_slots_and_taking_turns_does_not():
    modes = [mode(more=",max_num_seqs=6")] * 3
    found = fleet_findings(behind_a_router(replicas_of(modes, at_random(3), rate_rps=11)))
    assert "while another had room" in found["uneven_routing"].message
    assert not fleet_findings(behind_a_router(replicas_of(modes, in_turn(3), rate_rps=9)))


@pytest.mark.slow
@pytest.mark.parametrize("header", [True, False])
def test_a_killed_replica_is_named_with_its_time_and_its_cost(header):
    replicas = replicas_of([mode()] * 3, lambda number, due_s, _: number % 3 if due_s < 7 else 1 + number % 2)
    made, cut = killed(behind_a_router(replicas, header=header), "r0", 7)
    [found] = fleet_findings(made).values()
    assert found.code == "lost_replica"
    assert found.evidence == {"from_s": approx(7), "failed": cut}
    assert "r0" in found.message
    assert f"7 s into the window (00:00:07 UTC), and did not come back. That cost {cut} requests" in found.message


@pytest.mark.slow
def test_a_replica_that_was_drained_and_one_that_came_late_are_both_named():
    def route(number, due_s, _):
        up = [each for each in range(3) if not (each == 0 and 2 < due_s < 9) and not (each == 2 and due_s < 10)]
        return up[number % len(up)]

    found = fleet_findings(behind_a_router(replicas_of([mode()] * 3, route)))
    assert found["lost_replica"].evidence == approx({"from_s": 3, "until_s": 9, "failed": 0}, abs=0.8)
    assert found["new_replica"].evidence["until_s"] == approx(10, abs=0.5)
    assert "Replica r2 began to serve only 10 s into the window" in found["new_replica"].message


@pytest.mark.parametrize(
    ("failing", "codes"), [(lambda n: n % 30 == 1, ["failing_replica"]), (lambda n: n % 10 == 1, [])]
)
def test_errors_blame_a_replica_only_if_they_gather_there(failing, codes):
    records = evenly(0.01, 900, replica=lambda n: f"r{n % 3}", error=lambda n: "http_500" if failing(n) else None)
    found = fleet_findings(trial(records))
    assert list(found) == codes
    assert all(
        "Replica r1 failed 30 of its 300 requests, mostly with http_500" in each.message for each in found.values()
    )


@pytest.mark.slow
def test_rounds_are_pooled_only_if_their_replicas_have_names():
    def rounds(header):
        made = behind_a_router(one_slow(), header=header)
        return made, Digest(replace(made.info, round=2), made.records)

    assert summary_of(*rounds(header=True)).results[0].fleet.placed_fraction == 1
    assert summary_of(*rounds(header=False)).results[0].fleet.placed_fraction == approx(0.5, abs=0.02)


@pytest.mark.slow
def test_a_factors_interval_covers_the_truth_though_its_group_has_more_work():
    covered = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        groups = np.arange(200) % 2
        work = rng.uniform(1, 10, 200) + 8 * groups
        costs = (1 + 0.3 * groups) * (5 + work) * rng.lognormal(0, 0.1, 200)
        found = relative_factors(groups, costs, work[:, None])[1]
        covered += found.low < 1.3 < found.high
        assert found.value == approx(1.3, rel=0.12)
    assert covered >= 17


def test_a_slow_replica_is_found_among_more_requests_than_are_sampled():
    records = evenly(lambda n: 0.0015 if n % 3 == 1 else 0.001, 9000, replica=lambda n: f"r{n % 3}")
    found = fleet_findings(trial(records))["slow_replica"]
    assert (found.replica, found.evidence["ratio"]) == ("r1", approx(1.5, rel=0.02))


@pytest.mark.parametrize(
    ("is_refused", "codes"), [(lambda n: 300 < n < 400, []), (lambda n: True, ["failing_replica"])]
)
def test_one_burst_of_refusals_blames_no_replica_but_steady_ones_do(is_refused, codes):
    errors = [("http_503" if n % 6 == 1 and is_refused(n) else None) for n in range(900)]
    records = evenly(0.01, 900, replica=lambda n: f"r{n % 3}", error=errors.__getitem__)
    assert list(fleet_findings(trial(records))) == codes


def test_retries_that_succeed_elsewhere_do_not_hide_a_failing_replica():
    was_retried = [n % 3 == 1 and n % 15 != 1 for n in range(900)]
    records = evenly(
        0.01,
        900,
        replica=lambda n: f"r{n % 3}",
        error=lambda n: "http_500" if was_retried[n] else None,
        phase=lambda n: "retried" if was_retried[n] else "measured",
    )
    assert fleet_findings(trial(records))["failing_replica"].evidence["error_rate"] == approx(0.8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "tenant", "length_class"])
def test_replicas_with_work_of_their_own_are_not_compared(kind):
    """The one with most of the requests has long ones, and the other gets its own only now and then."""
    is_long = [n % 300 > 60 for n in range(900)]
    fields = {kind: lambda n: f"kind {is_long[n]}", "replica": lambda n: f"r{is_long[n]:d}"}
    records = evenly(
        lambda n: 0.05 if is_long[n] else 0.01, 900, output_tokens=lambda n: 10 + 40 * is_long[n], **fields
    )
    summary = summary_of(trial(records))
    assert [(each.pool, each.slowness) for each in summary.results[0].replicas] == [(0, None), (1, None)]
    assert not OF_A_FLEET.intersection(each.code for each in summary.findings)


def test_a_replica_that_gives_only_whole_replies_leaves_the_others_their_estimate():
    made = behind_a_router(one_slow())
    is_whole = made.records.truth == "r2"
    result = summary_of(changed(made, first_output_s=made.records.first_output_s.mask(is_whole))).results[0]
    assert [bool(each.mean_size) for each in result.replicas] == [True, True, False]


def test_a_replica_that_went_between_rounds_is_named():
    rounds = [trial(evenly(0.01, 200, replica=lambda n, k=k: f"r{n % k}"), round=3 - k) for k in (2, 1)]
    summary = summary_of(*rounds)
    assert [each.share for each in summary.results[0].replicas] == [0.75, 0.25]
    assert summary.findings[0].message.startswith("Replica r1 served nothing in round 2.")


def test_failures_that_name_no_replica_count_once_though_two_went_together():
    has_failed = [500 <= n < 540 for n in range(900)]
    names = [None if has_failed[n] else f"r{n % 3 if n < 500 else 0}" for n in range(900)]
    records = evenly(0.001, 900, replica=names.__getitem__, error=lambda n: "http_502" if has_failed[n] else None)
    replicas = summary_of(trial(records)).results[0].replicas
    assert [[absence.failed for absence in each.absences] for each in replicas] == [[], [20], [20]]
