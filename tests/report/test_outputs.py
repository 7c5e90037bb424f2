"""Every output of a results folder, with markup injected wherever text from a user or server can appear."""

import csv
import io
import json
import os
import pty
import re
import shutil
import subprocess
from collections import defaultdict
from itertools import pairwise
from xml.etree.ElementTree import parse

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from pytest import approx

from harness.analysis.evidence import Evidence
from harness.analysis.timeline import around, over_the_run
from harness.cli.report import rebuild
from harness.report.perfetto import export
from harness.store.folder import ResultsFolder
from tests.support.commands import BENCH, bench
from tests.support.trials import evenly, manifest_of, queued, trial
from tests.support.virtual_clock import simulated

NASTY = "=1+1;@x </script><img src=x onerror=alert(1)><a href='//e'>a</a>"
NASTY += " [b]c[/b] *d*|[e](f) $g$ &amp; ../../h\x1b[2J\ufffe"
DECODER = "model=synthetic-decoder,fixed_ms=1,per_item_ms=0.05"


def stored(path, trials, **asked):
    results = ResultsFolder.create(path, "")
    results.write_run(replace(manifest_of(**asked), arguments=["compare", NASTY]), trials)
    return rebuild([results.path])


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    trials = [
        simulated(f"{mode}:{DECODER},queue_timeout_ms=150", "mixed-length", 40, 5, number, target=target, model=NASTY)
        for mode, target in (("none", NASTY), ("continuous", "b"))
        for number in (1, 2)
    ]
    for each in trials:
        each.records["length_class"] = each.records.length_class.replace("long", NASTY)
        each.records["error_message"] = each.records.error_message.replace("http_503", NASTY)
        each.batches["trigger"] = each.batches.trigger.replace("full", NASTY)
    return stored(
        tmp_path_factory.mktemp("nasty") / "out",
        trials,
        labels=[NASTY, "b"],
        slos=["latency.p90<200ms"],
        analysis_rounds=[2],
    )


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
    assert max(map(len, nasty.text.splitlines()[:-1])) <= 80
    assert [path.name for path in nasty.folder.parent.iterdir()] == ["out"]


def test_the_csv_has_the_summarys_figures(nasty):
    rows = list(csv.DictReader(io.StringIO((nasty.folder / "results.csv").read_text("utf-8-sig"))))
    expected = [(each.latency_ms.p50, each.requests.ok) for each in nasty.summary.results]
    assert [(float(row["latency_ms.p50"]), int(row["requests.ok"])) for row in rows] == expected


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


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, folder, width=1280):
    page, faults = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.goto((folder / "report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    return page, faults


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 390])
def test_the_page_draws_offline_and_opens_a_slow_request(browser, nasty, width):
    page, faults = opened(browser, nasty.folder, width)
    assert page.locator(".chart").count() == page.locator(".chart:has(.scatterlayer .point)").count() == 8
    own = page.locator("details.slow .self").first
    assert not own.is_visible()
    page.locator("details.slow summary").first.click()
    assert own.is_visible()
    assert page.locator("details.slow[open] .track i").count() > 10
    page.evaluate("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 0, pointNumber: 0}])")
    assert "<a href='//e'>a</a>" in page.locator(".hoverlayer").first.text_content()
    assert page.locator("img, a:not([href^='#'])").count() == 0
    assert "<img src=x" in page.locator("#answer").inner_text()
    assert faults == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


KINDS = {
    "all failed": lambda: ([trial(evenly(0.1, 50, error="timeout"))], {"command": "run"}),
    "no requests": lambda: ([trial([], [], [])], {"command": "run"}),
    "one request": lambda: ([trial(evenly(0.1, 1))], {"command": "run", "slos": ["latency.p99<1s"]}),
    "gate": lambda: (
        [queued(50, 0.01, n, target=label) for label in "ab" for n in (1, 2)],
        {"command": "gate", "tolerances": ["latency.p50=5%"]},
    ),
    "capacity": lambda: (
        [queued(rate, 0.01, 1, role="search") for rate in (30, 60, 120)],
        {"command": "capacity", "slos": ["latency.mean<20ms"]},
    ),
}


@pytest.mark.browser
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_report_opens_and_says_how_to_get_what_it_lacks(browser, tmp_path, kind):
    trials, asked = KINDS[kind]()
    page, faults = opened(browser, stored(tmp_path, trials, **asked).folder)
    assert faults == []
    assert "batch log" in page.locator("#p1-why .missing").inner_text()
    assert page.locator("#p1-rate .chart").count() == 3 * (kind == "capacity")
