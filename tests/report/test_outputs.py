"""Every output of a results folder, with markup injected wherever text from a user or server can appear."""

import csv
import io
import json
import os
import pty
import re
import subprocess
from collections import defaultdict
from itertools import pairwise
from xml.etree.ElementTree import parse

import pytest
from markdown_it import MarkdownIt
from pytest import approx

from harness.analysis.evidence import Evidence
from harness.analysis.timeline import around, over_the_run
from harness.report.notes import coded_notes
from harness.report.perfetto import export
from harness.store.folder import ResultsFolder
from harness.store.result import BatchStatistics
from tests.support.commands import BENCH, bench, free_port
from tests.support.reports import DECODER, nasty_report, stored
from tests.support.screen import left_on_a_terminal
from tests.support.trials import evenly, trial
from tests.support.virtual_clock import simulated


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    return nasty_report(tmp_path_factory.mktemp("nasty"))


@pytest.mark.slow
def test_text_stays_text_in_markdown_junit_csv_and_the_terminal(nasty):
    for name in ("report.md", "summary.md"):
        page = MarkdownIt().enable("table").render((nasty.folder / name).read_text())
        assert "&lt;img src=x" in page
        assert re.findall(r"<(?:img|a|script)\b|<em>d<", page) == []
    assert "<img src=x" in parse(nasty.folder / "junit.xml").find("*/testcase").get("classname")
    for path in nasty.folder.glob("*.csv"):
        for delimiter in ",;":
            cells = [
                cell
                for row in csv.reader(io.StringIO(path.read_text("utf-8-sig")), delimiter=delimiter)
                for cell in row
            ]
            assert [cell for cell in cells if cell.startswith(("=", "@"))] == []
    assert "[b]c[/b]" in nasty.text
    assert "\x1b" not in nasty.text
    assert "\x1b" not in nasty.verbose_text
    for text in (nasty.text, nasty.verbose_text):
        assert max(map(len, text.splitlines()[:-1])) <= 80
    assert [path.name for path in nasty.folder.parent.iterdir()] == ["out"]


@pytest.mark.slow
def test_the_csv_has_the_summarys_figures(nasty):
    rows = list(csv.DictReader(io.StringIO((nasty.folder / "results.csv").read_text("utf-8-sig"))))
    expected = [(each.latency_ms.p50, each.requests.ok) for each in nasty.summary.results]
    assert [(float(row["latency_ms.p50"]), int(row["requests.ok"])) for row in rows] == expected


@pytest.mark.slow
def test_a_chrome_trace_has_every_request_and_batch_in_slices_that_nest(nasty):
    results = ResultsFolder(nasty.folder)
    made, lanes = results.trial_folders()[2].read(), defaultdict(list)
    for event in json.loads(export(results, "3").read_text())["traceEvents"]:
        if event["ph"] == "X" and event["args"]:
            lanes[event["pid"], event["tid"]].append(event)
    requests = {
        event["args"]["id"]: event["dur"] / 1000
        for (process, _), lane in lanes.items()
        if process == 2
        for event in lane
    }
    assert requests == approx(made.requests.set_index("id").latency_ms.to_dict(), abs=0.002)
    assert len(lanes[1, 1000]) == len(made.batches)
    assert all(one["ts"] + one["dur"] <= other["ts"] for lane in lanes.values() for one, other in pairwise(lane))


@pytest.mark.slow
def test_the_time_axis_has_the_spikes_and_conserves_requests():
    rounds = [simulated("dynamic:model=synthetic", "spiky", 160, 10, number) for number in (1, 2)]
    table = over_the_run(Evidence(rounds))
    in_spike = (table.index % 5 > 1) & (table.index % 5 < 2)
    assert table.offered_rps.mean() * 20 == approx(sum(len(each.measured) for each in rounds))
    assert table.offered_rps[in_spike].mean() == approx(400, rel=0.1)
    assert table.offered_rps[~in_spike].mean() == approx(100, rel=0.1)
    assert table.mean_size[in_spike].mean() > 1.5 * table.mean_size[~in_spike].mean()


def test_the_moments_around_a_request_add_up_to_its_split():
    evidence = Evidence([made := simulated(f"dynamic:{DECODER}", "mixed-length", 60, 5)])
    slow = evidence.succeeded.nlargest(1, "busy_wait").iloc[0]
    moment = around(made, made.split, int(slow.row))
    own, [it] = moment.batches[moment.batches.is_own], moment.requests[moment.requests.is_self].itertuples()
    assert it.due_ms == approx(0, abs=1e-3)
    assert it.started_ms == approx(own.start_ms.min(), abs=1e-3)
    assert it.ended_ms == approx(slow.latency_ms, abs=1e-3)
    assert (own.end_ms - own.start_ms).sum() == approx(slow.compute + slow.padding, abs=1e-3)


def test_a_percentile_on_few_samples_is_marked(tmp_path):
    few, many = (
        stored(tmp_path / str(count), [trial(evenly(0.05, count))], command="run").text for count in (999, 1000)
    )
    assert "50.0*" in few
    assert "*" not in many


@pytest.mark.load
def test_folders_side_by_side_are_compared_only_on_like_workloads(tmp_path):
    for name, latency_s in (("old", 0.1), ("new", 0.05), ("other", 0.01)):
        stored(tmp_path / name, [trial(evenly(latency_s + n / 1000, 100), round=n) for n in (1, 2, 3)], command="run")
    manifest = tmp_path / "other/manifest.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"profiles": [{"name": "p", "settings": {"rate": 5}}]})
    )
    summary = bench("report old new other --out out", tmp_path).summary
    assert [(each["target"], each["profile"]) for each in summary["results"]] == [
        ("old", "p"),
        ("new", "p"),
        ("other", "p-2"),
    ]
    assert [each["winner"] for each in summary["rankings"]] == ["new"]


@pytest.mark.load
def test_the_live_view_shows_the_load_at_80_columns_without_colour(tmp_path):
    ours, theirs = pty.openpty()
    command = [BENCH, "run", "dynamic", "--model=synthetic", "--rate=100", "--duration=5", "--out=out"]
    environment = os.environ | {"NO_COLOR": "1", "COLUMNS": "80", "TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        shown = subprocess.run(["cat"], stdin=ours, capture_output=True).stdout.decode()
    os.close(ours)
    rates = re.findall(r"([\d.]+)/s, \d+ in flight, latency p50 [\d.]+ p99 \S+ ms, 0 failed, batch 1\.\d", shown)
    assert float(rates[-1]) == approx(100, rel=0.5)
    assert " s left" in shown
    assert re.findall(r"\x1b\[[0-9;]*[349]\dm", shown) == []
    lines = re.sub(r"\x1b\[[0-9;?]*\w", "", shown).splitlines()
    assert max(len(line) for line in lines if "To confirm" not in line) <= 80  # A command stays whole, for copying.
    report = bench("report out", tmp_path, env=environment).stdout
    assert left_on_a_terminal(shown) == report.strip()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["dies.toml", "http://127.0.0.1:{port}"])
def test_a_server_that_cannot_be_loaded_still_leaves_ci_its_files(tmp_path, target):
    (tmp_path / "dies.toml").write_text('url = "http://127.0.0.1:{port}"\n[start]\ncommand = ["false"]')
    environment = os.environ | {"GITHUB_STEP_SUMMARY": str(tmp_path / "step.md")}
    run = bench(f"run {target.format(port=free_port())} --rate 1", tmp_path, env=environment)
    message = parse(run.folder / "junit.xml").find("*/testcase/error").get("message")
    assert (run.exit_code, "before it was ready" in message or "does not answer" in message) == (4, True)
    assert "INVALID" in (tmp_path / "step.md").read_text()


def test_a_run_of_only_errors_says_nothing_of_what_the_server_exposes(tmp_path):
    result = stored(tmp_path, [trial(evenly(0.1, 50, error="http_400"))], command="run").summary.results[0]
    result.batches = BatchStatistics(source="metrics", server="vLLM")
    assert [note for _, note in coded_notes(result) if "exposed" in note] == []
