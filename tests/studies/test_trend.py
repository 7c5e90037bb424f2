"""`bench trend` on stored runs."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from pytest import approx

from harness.cli.trend import read_history
from harness.report.outputs import write_failure
from harness.runner.ci import ci_job, commit
from harness.store.folder import ResultsFolder
from tests.support.commands import bench
from tests.support.history import store_night, store_plain_night
from tests.support.paths import ROOT
from tests.support.trials import manifest_of


@pytest.mark.slow
def test_a_slowdown_from_the_eighth_run_is_named_and_fails_the_job(tmp_path):
    for night in range(1, 13):
        store_night(tmp_path / "runs", night, *((10, "new") if night >= 8 else (8, "old")))
    next(store_night(tmp_path / "runs", 13).glob("trials/*/requests.parquet")).write_bytes(b"")
    run = bench("trend runs --fail-on-change --out out", tmp_path)
    changes = {each["metric"]: each for each in run.summary["changes"]}
    assert (run.exit_code, {each["folder"] for each in changes.values()}) == (1, {"runs/night-8"})
    median = changes["latency.p50"]
    assert (median["ratio"], median["part"], median["part_ms"]) == (
        approx(1.25, abs=0.02),
        "compute",
        approx(2, abs=0.1),
    )
    assert all(
        words in " ".join(run.stdout.split())
        for words in ("commit 08abcdef", "fixed_ms 8 → 10", "Skipped runs/night-13")
    )
    assert 'href="./night-8/report.html"' in (tmp_path / "runs/index.html").read_text()
    assert json.loads(bench("trend runs --json", tmp_path).stdout)["verdict"] is None


@pytest.mark.slow
def test_a_change_that_came_with_a_new_machine_is_marked_and_does_not_fail(tmp_path):
    nights = [store_night(tmp_path, night, 8 if night < 5 else 12, processor=str(night < 5)) for night in range(1, 9)]
    history = read_history(nights, judges=True)
    assert (history.verdict, {each.machine_changed for each in history.changes}) == ("pass", {True})


@pytest.mark.slow
def test_unlike_workloads_and_targets_that_alternate_stay_apart(tmp_path):
    for night, (label, rate_rps) in enumerate([("a", 20), ("b", 20), ("a", 40)] * 2, 1):
        store_night(tmp_path, night, label=label, rate_rps=rate_rps)
    history = read_history([tmp_path], judges=True)
    assert {each.name: len(each.points) for each in history.series} == dict.fromkeys(
        ["a on p (20/s)", "b on p (20/s)", "a on p (40/s)"], 2
    )
    assert history.verdict == "inconclusive"


def sizes(history):
    return {each.name: len(each.points) for each in history.series}


@pytest.mark.slow
def test_gates_and_runs_at_their_default_loads_are_two_series_which_old_and_new_folders_share(tmp_path):
    for night in range(1, 13):
        command, load, latency_s = ("gate", 0.2, 0.01) if night <= 6 else ("run", 0.8, 0.02)
        is_old = night % 2
        settings = {"load": None if is_old else load}
        rate_rps = 100 * load + night / 10
        store_plain_night(tmp_path, night, command, "main", rate_rps, settings, probes=is_old, latency_s=latency_s)
    history = read_history([tmp_path], judges=True)
    names = ["base on p (0.2 of its peak)", "main on p (0.2 of its peak)", "main on p (0.8 of its peak)"]
    assert sizes(history) == dict.fromkeys(names, 6)
    assert (history.verdict, history.changes) == ("pass", [])


@pytest.mark.parametrize(("load", "pace"), [(None, "20/s"), (0.8, "0.8 of its peak")])
def test_a_profile_keeps_its_own_rate_unless_a_load_is_given(tmp_path, load, pace):
    folder = ResultsFolder(store_plain_night(tmp_path, 1, settings={"load": load}, probes=True))
    manifest = folder.read_manifest()
    manifest.profiles[0].settings["stages"] = [{"duration_s": 10, "rate": 20}]
    folder.write_manifest(manifest)
    assert sizes(read_history([tmp_path])) == {f"main on p ({pace})": 1}


def spoil_night(parent, night, how):
    if how == "failed requests":
        store_plain_night(parent, night, error="http_500")
    elif how == "invalid":
        store_plain_night(parent, night, latency_s=0.6, lag_s=0.5)
    elif how == "no server":
        write_failure(ResultsFolder(parent / f"night-{night}"), manifest_of("run"), "it never came up")
    elif how == "no trial":
        shutil.rmtree(next(store_plain_night(parent, night).glob("trials/*")))
    else:
        next(store_plain_night(parent, night).rglob(how)).write_bytes(b"")


SPOILED_WITH_A_DATE = ["failed requests", "invalid", "no trial", "requests.parquet"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [*SPOILED_WITH_A_DATE, "manifest.json", "no server"])
def test_latest_nights_that_measured_nothing_leave_no_pass_standing(tmp_path, how):
    for night in range(1, 7):
        store_plain_night(tmp_path, night)
    for night in (7, 8, 9):
        spoil_night(tmp_path, night, how)
    history = read_history([tmp_path], judges=True)
    assert history.verdict == "invalid"
    assert [each.folder for each in history.unmeasured] == [str(tmp_path / f"night-{night}") for night in (7, 8, 9)]


@pytest.mark.slow
@pytest.mark.parametrize("how", SPOILED_WITH_A_DATE)
def test_only_a_later_run_of_the_same_series_makes_up_for_a_spoiled_night(tmp_path, how):
    for night in range(1, 8):
        store_plain_night(tmp_path, night, label="other" if night == 3 else "main")
    spoil_night(tmp_path, 8, how)
    store_plain_night(tmp_path, 9, rate_rps=40)
    store_plain_night(tmp_path, 10, label="other")
    assert read_history([tmp_path], judges=True).verdict == "invalid"
    store_plain_night(tmp_path, 20)
    assert read_history([tmp_path], judges=True).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("latest", "flag", "exit_code", "verdict", "red"),
    [
        ({}, "--fail-on-change", 0, "pass", []),
        ({"latency_s": 0.02}, "--fail-on-change", 1, "fail", ["failure"]),
        (None, "--fail-on-change", 3, "inconclusive", ["failure"]),
        ({"error": "http_500"}, "--fail-on-change", 4, "invalid", ["error"]),
        ({"latency_s": 0.02}, "", 0, None, []),
    ],
)
def test_the_exit_code_headline_junit_and_page_agree(tmp_path, latest, flag, exit_code, verdict, red):
    for night in range(1, 4 if latest is None else 7):
        store_plain_night(tmp_path / "runs", night)
    for night in () if latest is None else (7, 8, 9):
        store_plain_night(tmp_path / "runs", night, **latest)
    run = bench(f"trend runs {flag} --out runs/out", tmp_path)
    headline = " ".join(run.stdout.split("\n\n")[-2].split())
    assert (run.exit_code, run.summary["verdict"]) == (exit_code, verdict)
    assert headline.startswith(f"{verdict.upper()}: " if verdict else "latency.p50 has changed")
    suite = ElementTree.parse(run.folder / "junit.xml").find("testsuite")
    faults = [each for each in suite.find("testcase") if each.tag != "system-out"]
    assert [(each.tag, each.get("message")) for each in faults] == [(tag, headline) for tag in red]
    assert (int(suite.get("failures")), int(suite.get("errors"))) == (red.count("failure"), red.count("error"))
    for page in (run.folder / "report.html", tmp_path / "runs/index.html"):
        assert f'class="answer {verdict or ""}"' in page.read_text()
        assert f"<h1>{headline}</h1>" in re.sub(r"</?(?!h1)\w[^>]*>", "", page.read_text())
    assert headline.partition(" ")[0] in (run.folder / "summary.md").read_text()
    for folders in ([tmp_path / "runs"], list((tmp_path / "runs").iterdir())):  # A trend's own folder is no run.
        assert read_history(folders, judges=bool(flag)).verdict == verdict


@pytest.mark.slow
def test_every_run_of_release_1_is_read():
    history = read_history([folder := ROOT / "tests/released/format-1"])
    unread = {each.name for each in folder.iterdir()} - {each.folder.rpartition("/")[2] for each in history.runs}
    assert (unread, bool(history.series)) == ({"side-by-side"}, True)


@pytest.mark.parametrize(
    ("environment", "job"),
    [
        (
            {"GITHUB_SHA": "c", "GITHUB_RUN_ID": "7", "GITHUB_REPOSITORY": "a/b"},
            "https://github.com/a/b/actions/runs/7",
        ),
        ({"GIT_COMMIT": "c", "BUILD_URL": "https://me:hunter2@ci.example/7?token=x"}, "https://ci.example/7"),
    ],
)
def test_the_commit_and_the_job_are_taken_without_secrets(environment, job):
    assert (commit(environment), ci_job(environment)) == ("c", job)
