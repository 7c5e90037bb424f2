"""The next step follows from what decided the run, and a finding is shown only if it would help."""

import pytest
from msgspec.structs import replace

from harness.report import notes
from harness.report.answer import answer_of
from harness.store.summary import STAYS_UP, Finding
from tests.support.answers import hand_made, written

COMPUTING = "largest_part", {"compute_ms": 95, "busy_wait_ms": 5}
QUEUEING = "largest_part", {"compute_ms": 60, "busy_wait_ms": 40}
LEAK = "drift", {"server_memory_bytes_first": 63e6, "server_memory_bytes_last": 68e6}
SLOWING = "drift", {"ttft.p50_first": 100, "ttft.p50_last": 3000}
SLOW_AT_FIRST = "drift", {"ttft.p50_first": 1500, "ttft.p50_last": 3000}
SLOWING_A_LITTLE = "drift", {"ttft.p50_first": 60, "ttft.p50_last": 70}
PAUSED = "largest_part", {"compute_ms": 60, "paused_ms": 40}
STALLS, FULL = ("prefill_stall", {}), ("batches_at_cap", {})


def with_finding(command, outcome, finding, metric="latency"):
    summary, manifest, _ = hand_made(command, outcome)
    if command == "run" and summary.checks:
        value = 2000 if outcome == "fail" else 50
        summary.checks = [replace(summary.checks[0], rule=f"{metric}.p50<1s", metric=f"{metric}.p50", value=value)]
    code, evidence = finding
    said = {"message": "It is seen. Act on it.", "advice": "Act on it."}
    summary.findings = [Finding(code=code, target="a", profile="p", evidence=evidence, **said)]
    return summary, manifest


@pytest.mark.parametrize(
    ("metric", "finding", "helps"),
    [
        ("ttft", COMPUTING, False),
        ("tpot", COMPUTING, True),
        ("ttft", QUEUEING, True),
        ("ttft", LEAK, False),
        ("ttft", SLOWING, True),
        ("ttft", SLOW_AT_FIRST, False),
        ("ttft", SLOWING_A_LITTLE, False),
        ("ttft", PAUSED, False),
        ("tpot", PAUSED, True),
        ("ttft", STALLS, False),
        ("itl", STALLS, True),
        ("ttft", FULL, True),
        ("tpot", FULL, False),
    ],
)
def test_a_missed_clause_gets_only_advice_on_its_own_metric(metric, finding, helps):
    answer = answer_of(*with_finding("run", "fail", finding, metric))
    assert bool(notes.top_findings(answer.summary)) == helps
    assert ("Act on it." if helps else f"To meet {metric}.p50<1s") in answer.next_step
    assert not helps or "It is seen." in answer.reasons


@pytest.mark.parametrize(("finding", "helps"), [(COMPUTING, False), (FULL, False), (STALLS, False), (LEAK, True)])
def test_a_pass_gets_warnings_and_no_tuning(tmp_path, finding, helps):
    summary, manifest = with_finding("run", "pass", finding)
    outcome = written(tmp_path, summary, manifest, hand_made("run", "pass")[2])
    files = [(outcome.folder / name).read_text() for name in ("report.md", "report.html")]
    assert ["Act on it." in text for text in (outcome.text, outcome.verbose_text, *files)] == [helps] * 4
    assert "It is seen." in outcome.verbose_text
    assert "Act on it." in (outcome.folder / "summary.json").read_text()


@pytest.mark.parametrize(("code", "helps"), [("batches_at_cap", False), ("buffering_proxy", False), ("overload", True)])
def test_failed_requests_get_no_advice_on_speed(code, helps):
    summary, manifest = with_finding("run", "fail", (code, {}))
    summary.checks = [replace(summary.checks[0], rule="error_rate<2%", metric="error_rate", unit="fraction", value=0.1)]
    assert ("Act on it." in answer_of(summary, manifest).next_step) == helps


@pytest.mark.parametrize(("tenant", "helps"), [("chat", True), ("bulk", False)])
def test_advice_for_one_tenant_is_not_given_for_anothers_clause(tenant, helps):
    summary, manifest = with_finding("run", "fail", ("noisy_tenant", {}))
    summary.findings[0].tenant = "chat"
    summary.checks[0].metric += f"[tenant={tenant}]"
    assert ("Act on it." in answer_of(summary, manifest).next_step) == helps


@pytest.mark.parametrize("metric", ["throughput", "goodput"])
def test_a_rate_above_the_one_offered_takes_more_load(metric):
    summary, manifest = with_finding("run", "fail", FULL)
    offered_rps = summary.results[0].offered_rps
    figures = {"unit": "per_s", "value": offered_rps, "limit": 2 * offered_rps}
    summary.checks = [replace(summary.checks[0], rule=f"{metric}>{2 * offered_rps}", metric=metric, **figures)]
    assert "raise the load" in answer_of(summary, manifest).next_step


def test_a_profile_without_a_rate_comes_before_one_that_was_cut_short():
    summary, manifest, _ = hand_made("capacity", "fail")
    cut_short = {"profile": "q", "verdict": "pass", "max_rps": 100, "at_least_rps": 100, "limited_by": "--max-rate"}
    summary.capacity.append(replace(summary.capacity[0], **cut_short))
    assert answer_of(summary, manifest).next_step.startswith("For a on p: No rate")


def test_a_gate_leaves_out_what_the_baseline_has_too():
    summary, _ = with_finding("gate", "fail", FULL)
    summary.findings.append(replace(summary.findings[0], target="b"))
    assert notes.top_findings(summary) == []
    del summary.findings[0]
    assert [each.target for each in notes.top_findings(summary)] == ["b"]


def test_an_inconclusive_run_is_told_the_time_that_settles_every_clause():
    summary, manifest, _ = hand_made("run", "inconclusive")
    [check] = summary.checks
    summary.checks = [replace(check, rounds=5, needed_rounds=n, reason=f"take --rounds {n}") for n in (6, 40, 9)]
    assert answer_of(summary, manifest).next_step.endswith("--rounds 40.")
    summary.checks.append(replace(check, can_pass=False, reason="no time would do"))
    assert answer_of(summary, manifest).next_step.endswith("no time would do.")


def test_a_gate_that_failed_by_a_crash_is_not_told_to_raise_its_tolerance():
    summary, manifest, _ = hand_made("gate", "fail")
    summary.checks.append(replace(summary.checks[1], rule=STAYS_UP, metric=None, unit=None, value=None))
    answer = answer_of(summary, manifest)
    assert "crash" in answer.headline
    assert "crash" in answer.next_step


@pytest.mark.parametrize("outcome", ["pass", "inconclusive"])
def test_a_gate_gives_the_change_that_is_nearest_to_its_tolerance(outcome):
    summary, manifest, _ = hand_made("gate", outcome)
    summary.checks[0] = replace(summary.checks[0], value=1.02, low=1, high=1.04, limit=1.1)
    summary.checks[1] = replace(summary.checks[1], value=1.12, low=1.01, high=1.24, limit=1.25)
    size = "latency.p50 changed by +12.0% (interval +1.0% to +24.0%), where +25.0% is allowed"
    assert size in answer_of(summary, manifest).main_reasons[0]


def test_a_tie_is_not_followed_by_tuning_for_one_side():
    summary, manifest = with_finding("compare", "no verdict", FULL)
    summary.rankings = [replace(summary.rankings[0], winner=None, groups=[["b", "a"]], reason="they are alike")]
    assert answer_of(summary, manifest).next_step.startswith("This run does not tell b and a apart")


@pytest.mark.parametrize(("limit", "step"), [("--max-rate", "raise --max-rate"), ("generator", "add --workers")])
def test_a_search_that_was_cut_short_names_what_to_lift(limit, step):
    summary, manifest, _ = hand_made("capacity", "pass")
    summary.capacity = [replace(summary.capacity[0], at_least_rps=100, limited_by=limit)]
    assert step in answer_of(summary, manifest).next_step


def test_of_two_searches_the_better_target_is_planned_for():
    summary, manifest, _ = hand_made("capacity", "pass")
    summary.capacity.append(replace(summary.capacity[0], target="b", max_rps=150))
    assert answer_of(summary, manifest).next_step.startswith("For b: Plan for at most 150 ")
