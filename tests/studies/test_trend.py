"""`bench trend` on stored runs."""

import json

import pytest
from pytest import approx

from harness.cli.trend import read_history
from harness.runner.ci import ci_job, commit
from tests.support.commands import bench
from tests.support.history import store_night
from tests.support.paths import ROOT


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


def test_a_change_that_came_with_a_new_machine_is_marked_and_does_not_fail(tmp_path):
    nights = [store_night(tmp_path, night, 8 if night < 5 else 12, processor=str(night < 5)) for night in range(1, 9)]
    history = read_history(nights, judges=True)
    assert (history.verdict, {each.machine_changed for each in history.changes}) == ("pass", {True})


def test_unlike_workloads_and_targets_that_alternate_stay_apart(tmp_path):
    for night, (label, rate_rps) in enumerate([("a", 20), ("b", 20), ("a", 40)] * 2, 1):
        store_night(tmp_path, night, label=label, rate_rps=rate_rps)
    history = read_history([tmp_path], judges=True)
    assert {each.name: len(each.points) for each in history.series} == dict.fromkeys(
        ["a on p (20/s)", "b on p (20/s)", "a on p (40/s)"], 2
    )
    assert history.verdict == "inconclusive"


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
