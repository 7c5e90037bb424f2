"""The default output of every command fits one screen, and keeps what the verdict rests on."""

import pytest
from msgspec.structs import replace

from harness.report import screen
from harness.report.answer import answer_of
from harness.report.names import short_names
from harness.store.manifest import TargetInfo
from harness.store.result import Problem
from harness.store.summary import Finding
from harness.studies.capacity import CapacitySearch
from harness.studies.compare import Compare, Measure
from harness.studies.gate import Gate
from harness.studies.probe import Probe
from tests.support.answers import hand_made, written
from tests.support.reports import stored
from tests.support.routed import behind_a_router, one_slow
from tests.support.screen import assert_fits
from tests.support.simulated import PRODUCTION, PRODUCTION_COST, simulate
from tests.support.tenant_mixes import CHAT_RULE, mixed
from tests.support.trials import formula

LONG = "continuous:model=synthetic-decoder,fixed_ms=20,per_item_ms=0.25,per_token_ms=0.08"
# A request is as long as at production size, in a fifth of the steps.
COARSE = PRODUCTION | {"cost": formula("decoder", step=100, sequence=1.25, prompt_token=0.08), "output_tokens": "40-80"}


@pytest.fixture(autouse=True)
def short_long_runs(monkeypatch):
    monkeypatch.setattr("harness.analysis.queue_model.LONG_RUN_REQUESTS", 4000)


def on_screen(summary, manifest, path="report.html"):
    """The text, which fits, with its wrapped lines joined."""
    text = screen.render(answer_of(summary, manifest), path, 100)
    assert_fits(text)
    return text.replace("\n  ", " ")


def simulated(study_class, *targets, **settings):
    study, digests = simulate(study_class, *targets, **settings)
    summary = study.judge(digests).summary
    return on_screen(summary, study.manifest), summary


@pytest.mark.slow
def test_the_demo_has_every_mode_and_each_class_of_length():
    traffic = {"model": "synthetic-decoder", "profile": "mixed-length", "stream": None, "rate": 25, "rounds": 2}
    modes = "none", "static", "dynamic", "continuous"
    text, summary = simulated(Compare, *modes, cost=formula("decoder", step=2, sequence=0.1), duration=3, **traffic)
    rows = [line for line in text.splitlines() if line.startswith(modes)]
    assert len(rows) == 4
    short = next(each for each in summary.results[-1].groups if each.name == "short")
    assert f" {short.latency_ms.p95:.1f}" in rows[-1]
    assert "Finding for none: Batches average 1.0 requests" in text
    assert "faster model" not in text


def test_a_failed_gate_gives_its_size_and_cause_and_each_full_name_once():
    text, summary = simulated(Gate, LONG, f"{LONG},max_num_seqs=8", **COARSE)
    assert f"changed by {summary.checks[0].value - 1:+.1%}" in text
    assert "at most 8 requests at once" in text
    assert "The candidate is max_num_seqs=8, and the baseline continuous." in text
    assert text.count(LONG) == 2
    assert summary.checks[0].target == f"{LONG},max_num_seqs=8"


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "verdict"), [("2s", "pass"), ("150ms", "fail")])
def test_an_slo_run_is_not_advised_to_get_a_faster_model(limit, verdict):
    text, summary = simulated(Measure, LONG, slo=f"ttft.p90<{limit}", **COARSE)
    assert (summary.verdict, text.count(LONG)) == (verdict, 1)
    assert f"ttft.p90 was {summary.checks[0].value:.0f} ms" in text
    assert any("faster model" in each.advice for each in summary.findings)
    assert "faster model" not in text
    assert ("Next: To meet ttft.p90<150ms" in text) == (verdict == "fail")


@pytest.mark.slow
def test_a_search_for_capacity_shows_the_percentile_that_its_slo_names():
    text, summary = simulated(CapacitySearch, LONG, slo="ttft.p80<1s", launch_rate=6, **COARSE | {"rate": None})
    confirmation = next(line for line in reversed(text.splitlines()) if " round" in line and line.endswith("met"))
    assert "p80 ms" in text
    assert f" {summary.checks[0].value:,.0f} " in confirmation
    assert f"takes {summary.capacity[0].replicas} replicas" in text


def test_a_probe_fits():
    text, _ = simulated(Probe, LONG, cost=PRODUCTION_COST, **PRODUCTION | {"rate": None})
    assert "a step takes 20." in text


def test_a_large_sweep_keeps_its_best_point():
    summary, manifest, _ = hand_made("sweep", "no verdict")
    points = [replace(summary.sweep[0], point={"rate": rate}, meets_slo=True) for rate in range(1, 65)]
    summary.sweep = [replace(each, is_best=each.point["rate"] == 50) for each in points]
    text = on_screen(summary, manifest)
    assert any(line.endswith(" best") for line in text.splitlines())
    assert "more in the report" in text


@pytest.mark.slow
def test_tenants_who_retry_fit(tmp_path):
    made = mixed(tmp_path, bulk_rps=0.7, duration_s=40, give_up_after="ttft=3s", retries=1)
    outcome = stored(tmp_path / "out", [made], command="run", slos=[CHAT_RULE])
    assert_fits(outcome.text)
    assert "Finding: bulk's prefills" in outcome.text


@pytest.mark.slow
def test_a_fleet_fits_and_names_its_slow_replica(tmp_path):
    outcome = stored(tmp_path, [behind_a_router(one_slow())], command="run")
    assert_fits(outcome.text)
    assert "Next: For replica r1" in outcome.text


@pytest.mark.parametrize("count", [1, 6, 40])
def test_caveats_outlast_findings_and_none_is_dropped_without_a_word(count):
    summary, manifest, _ = hand_made("run", "pass")
    summary.results[0].problems = [Problem(f"new{n}", f"caveat {n} " + "is long " * 20) for n in range(count)]
    about = {"target": "a", "profile": "p", "message": "It is " + "slow " * 50, "advice": "Mend it.", "evidence": {}}
    summary.findings = [Finding(code=code, **about) for code in ("slow_replica", "overload", "retry_storm", "drift")]
    text = on_screen(summary, manifest)
    shown = text.count("Note: caveat")
    assert shown == count or f"the other {count - shown} notes" in text
    assert shown >= min(count, 6)


def test_a_hundred_failed_clauses_fit():
    summary, manifest, _ = hand_made("run", "fail")
    summary.checks = [replace(summary.checks[0], rule=f"latency.p50<{n}ms", limit=n) for n in range(1, 101)]
    assert "latency.p50 was 50.0 ms, 50.0 times the limit of latency.p50<1ms" in on_screen(summary, manifest)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["none", "dynamic:max_wait_ms=2"], ["none", "dynamic:max_wait_ms=2"]),
        ([LONG], ["continuous"]),
        ([LONG, LONG.replace("=20", "=24")], ["fixed_ms=20", "fixed_ms=24"]),
        (["none", LONG, f"{LONG},kv_blocks=9"], ["none", "continuous", "continuous:kv_blocks=9"]),
        (["s.toml:extra=0", "s.toml:extra=0-2"], ["s.toml:extra=0", "s.toml:extra=0 (copy 2)"]),
        ([LONG, f"{LONG}-2"], ["continuous", "continuous (copy 2)"]),
        (["v", "v-2"], ["v", "v-2"]),
        (["https://llm.example.com/team/search/v1/chat/completions"], ["llm.example.com"]),
        ([f"https://llm.example.com/{each}/v1/chat/completions" for each in ("old", "new")], ["old", "new"]),
        ([f"/home/someone/work/{each}/targets/server.toml" for each in ("main", "fix")], ["main", "fix"]),
        ([f"{LONG},a=1,b=2", f"{LONG},b=2,a=1"], ["continuous #1", "continuous #2"]),
    ],
)
def test_short_names_come_from_what_differs(labels, expected):
    names = short_names([TargetInfo(label=label, settings={"n": n}) for n, label in enumerate(labels)])
    assert [names.get(label, label) for label in labels] == expected


def test_files_for_programs_keep_the_full_name_and_those_for_people_give_it(tmp_path):
    summary, manifest, evidence = hand_made("run", "pass")
    manifest.targets[0].label = summary.results[0].target = summary.checks[0].target = LONG
    evidence[LONG, "p"] = evidence.pop(("a", "p"))
    folder = written(tmp_path, summary, manifest, evidence).folder
    assert f'"{LONG}"' in (folder / "summary.json").read_text()
    assert f'classname="{LONG} on p"' in (folder / "junit.xml").read_text()
    for name in ("summary.md", "report.html"):
        text = (folder / name).read_text()
        assert "PASS: continuous meets" in text
        assert f"continuous is {LONG}" in text
