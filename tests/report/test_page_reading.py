"""What a reader learns from each kind of HTML page in Chromium, wide and narrow."""

import json
import re

import pytest
from pytest import approx

from tests.support.commands import bench
from tests.support.pages import BREACHES, WRONG_REPLY
from tests.support.reports import stored
from tests.support.tenant_mixes import CHAT_RULE
from tests.support.trials import evenly, queued, trial

pytestmark = pytest.mark.browser
ROWS = """table => [...table.querySelectorAll("tbody tr")].map(row => Object.fromEntries(
    [...row.children].map(cell => [cell.dataset.label.replace(/\\s+/g, " "), cell.textContent.trim()])))"""
DRAWN = """chart => ({
    limits: chart.data.filter(trace => trace.line.dash == "dash").map(trace => trace.y[0]),
    windows: chart.data.find(trace => trace.meta == "windows").y,
    shaded: chart.layout.shapes.map(shape => [shape.x0, shape.x1]),
    top: chart._fullLayout.yaxis.r2d(chart._fullLayout.yaxis.range[1]),
    crosses: chart.data.filter(trace => trace.marker.symbol == "x").flatMap(trace => trace.x),
})"""


def rows(page, within, number=0):
    return page.locator(f"{within} table").nth(number).evaluate(ROWS)


def text(page, selector):
    return " ".join(page.locator(selector).first.inner_text().split())


def test_each_clause_shows_when_it_was_broken_in_its_own_metric_and_group(visit, width):
    page = visit("slo", width)
    checks = {row["rule"]: row for row in rows(page, "#checks")}
    figures = page.locator("#clauses figure").all()
    limits, worst = [500, 50, 0.01, 2000], [900, 80, 0.05, 3100]
    for figure, (rule, breach), limit, value in zip(figures, BREACHES.items(), limits, worst, strict=False):
        drawn, reading = figure.locator(".chart").evaluate(DRAWN), text(figure, ".reading")
        assert text(figure, "figcaption span") == rule
        assert (drawn["limits"], drawn["shaded"]) == ([limit], [list(breach)])
        assert max(drawn["windows"]) == approx(value)
        assert drawn["top"] > value
        assert f"from {breach[0]} to {breach[1]} s" in reading
        assert f"{checks[rule]['verdict']} Over the whole run: {checks[rule]['value']}. fail Beyond" in reading
        in_windows = float(re.sub(r"[^\d.]", "", checks[f"{rule} in each 10 s"]["value"]))
        assert in_windows == approx(100 * value if rule.startswith("error_rate") else value)
    assert figures[-1].locator(".chart").evaluate(DRAWN)["shaded"] == []
    assert text(figures[-1], ".reading").endswith("pass Within the limit in 12 of 12 windows.")
    assert {"TTFT p95, ms", "TPOT p95, ms"} <= set(page.locator("#p1-time .annotation-text").all_text_contents())


def test_a_percentile_that_fell_on_failed_requests_is_shown_as_broken(visit):
    drawn = visit("soak").locator("#clauses .chart").evaluate(DRAWN)
    assert (drawn["shaded"], drawn["crosses"]) == ([[300, 600]], [325, 375, 425, 475, 525, 575])


def test_a_tenants_clause_is_charted_from_its_requests_alone(read, folder_of):
    summary = json.loads((folder_of("tenants") / "summary.json").read_text())
    [chat] = (each for each in summary["results"][0]["groups"] if (each["by"], each["name"]) == ("tenant", "chat"))
    for page in read("tenants"):
        assert text(page, "#clauses figcaption span") == CHAT_RULE
        dots = json.loads(page.locator("#clauses script").text_content())["data"][0]["y"]
        assert (len(dots), max(dots)) == (chat["requests"]["ok"], approx(chat["ttft_ms"]["max"], rel=0.001))
        assert [row["tenant"] for row in rows(page, "#tenants")] == ["bulk", "chat"]


def test_a_run_of_an_earlier_release_has_its_clauses_charted_and_no_advice_to_change_a_pass(read):
    for page in read("passed slo"):
        assert page.locator("#clauses figure").count() == len(rows(page, "#checks")) == 2
        assert text(page, "#clauses .reading").startswith("pass Over the whole run: ")
        assert "faster model" not in page.locator("main").text_content()


def test_the_next_step_follows_from_the_clause_that_decided(read):
    for page in read("slow from the start"):
        assert "from 0 to 600 s" in text(page, "#clauses .reading")
        assert "leak" not in text(page, "#answer")
    for page in read("short of requests"):
        assert "For error_rate<0.1%, it needs 4," in text(page, "#next")


def test_a_gate_gives_its_figures_and_says_what_passing_takes(read):
    for page in read("passed gate"):
        assert re.search(r"latency.p50 changed by \+0.0% \(interval -[\d.]+% to \+[\d.]+%\)", text(page, ".answer"))
        assert "the whole interval" in text(page, "#checks")
        assert "faster model" not in page.locator("main").text_content()
    for page in read("open gate"):
        assert text(page, "h1").startswith("INCONCLUSIVE: could not tell whether the change in latency.p50 is within")
        assert "the whole interval" in text(page, ".answer")
        interval, change, limit = json.loads(page.locator("#checks script").text_content())["data"]
        assert (change["x"], limit["x"]) == (approx([0.04], abs=0.002), [0.05])
        assert interval["x"][0] < 0.05 < interval["x"][1]


def test_a_capacity_has_the_slos_own_figures_in_its_table_and_its_charts(read):
    for page in read("search"):
        tried = rows(page, "#p1-rate")
        assert [row["outcome"] for row in tried] == ["met", "met", "missed: latency.p80<25ms"]
        assert page.locator("#p1-rate figcaption > :first-child").all_inner_texts() == ["latency.p80", "error_rate"]
        charted = json.loads(page.locator("#p1-rate script").first.text_content())["data"][0]["y"]
        assert [float(row["latency p80 ms"]) for row in tried] == approx(charted, rel=0.01)
        assert charted[1] < 25 < charted[2]


def test_a_capacity_curve_marks_its_answer_and_its_limit(visit, width):
    texts = visit("capacity", width).locator("#p1-rate .textpoint").all_text_contents()
    assert {"20/s", "latency.p50<200ms"} <= set(texts)


def test_a_capacitys_rounds_count_from_one(read, tmp_path):
    trials = [queued(20, 0.01, number, stolen_cpu_fraction=0.5) for number in range(4, 9)]
    for page in read(stored(tmp_path, trials, command="capacity", slos=["latency.mean<1s"]).folder):
        assert "(also in round 2, 3, 4, 5)" in text(page, ".warnings")


def test_a_sweep_names_the_clause_that_is_missed_and_what_its_rate_counts(read):
    for page in read("sweep"):
        light, heavy = rows(page, "#sweep")
        assert (light["conversations a second"], heavy["conversations a second"]) == ("1", "10")
        assert (light["note"], heavy["note"]) == ("best", "misses tpot.p90<7ms")
        assert float(light["TPOT p90 ms"]) < 7 < float(heavy["TPOT p90 ms"])
        for row in (light, heavy):
            assert float(row["tok/s per user"]) == approx(1000 / float(row["TPOT mean ms"]), rel=0.015)


def test_a_tie_favours_neither_side(read):
    for page in read("tie"):
        assert "does not tell a and b apart" in text(page, "#next")


def test_an_estimate_marks_its_parts_and_not_its_measured_totals(read):
    for page in read("estimate"):
        assert not any("~" in each for each in page.locator("#p1-why .total").all_inner_texts())
        parts = list(filter(None, page.locator("#p1-why .track i").all_inner_texts()))
        assert parts and all("~" in each for each in parts)
        assert not re.search("server's log|joined", page.locator("main").text_content())


def test_tuning_puts_no_simulated_time_beside_one_of_another_rate(read):
    for page in read("tune for rate"):
        [rates], [times] = rows(page, "#tuning"), rows(page, "#tuning", 1)
        assert (rates["highest rate simulated"], rates["highest rate measured"]) == ("150/s", "100/s")
        assert (times["measured at req/s"], times["latency.p95 measured"]) == ("100", "50.0 ms")
        assert "777" not in text(page, "#tuning")


def test_a_trend_shows_values_without_hovering_and_charts_no_lone_run(read):
    for page in read("trend"):
        assert page.locator("figcaption > :first-child").all_inner_texts() == ["latency.p50", "latency.p95"]
        assert page.locator("table").first.is_visible()
        medians = [row["latency.p50"].partition(" (")[0] for row in rows(page, "main")]
        assert medians == ["16.5 ms"] * 5 + ["11.0 ms"] * 5
        assert page.get_by_role("link", name="night-6", exact=True).get_attribute("href").endswith("6/report.html")
        assert [row["run"] for row in rows(page, "main", 1)] == [f"night-{night}" for night in range(11, 15)]


def test_cost_curves_and_replicas_each_have_a_section_and_a_line_for_each(read):
    for kind, link, lines in (("curves", "Cost curve", 2), ("fleet", "Replicas", 3)):
        for page in read(kind):
            section = page.locator("nav").get_by_text(link).get_attribute("href")
            assert len(rows(page, section)) == lines
            assert len(json.loads(page.locator(f"{section} script").text_content())["data"]) == lines


def test_a_long_wrong_reply_is_shown_whole_beside_the_right_one(read):
    for page in read("wrong replies"):
        [example] = rows(page, page.locator("nav").get_by_text("Replies").get_attribute("href"), 1)
        assert example["under load"] == WRONG_REPLY
        assert example["right reply"].startswith("amber birch")
        assert page.locator("#replies .scroll").last.evaluate("each => each.scrollWidth <= each.clientWidth")


def test_a_second_copy_of_a_target_does_not_read_as_another_setting(read):
    for page in read("copies"):
        assert [row["target"][1:] for row in rows(page, "#results")] == ["s.toml:extra=0", "s.toml:extra=0 (copy 2)"]


def test_terms_are_explained_once_and_only_where_they_name_a_figure(read, tmp_path):
    for page in read("failed gate"):
        terms = page.locator(".terms dt").all_inner_texts()
        assert (len(set(terms)), terms[:2], "interval" in terms) == (len(terms), ["latency", "p50"], True)
        assert page.locator("#p1-why dt").all_inner_texts().count("device busy") == 1
    made = trial(evenly(0.01, 50, error="http_500", error_message="peak burst paused"), target="round-robin")
    for page in read(stored(tmp_path, [made], command="run", labels=["round-robin"]).folder):
        assert all(words in page.locator("main").text_content() for words in ("Not reported", "peak burst paused"))
        assert not {"not reported", "peak", "burst", "paused", "round"} & set(page.locator("dt").all_inner_texts())


def test_a_phones_card_has_the_heading_of_every_column(visit):
    cells = visit("sweep", 390, draws=False).locator("#sweep tbody tr").first.locator("th, td")
    headings = cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell, '::before').content)")
    assert headings[0].startswith('"conversations') and "none" not in headings


def test_a_fail_has_a_value_and_a_warning_is_given_once(read):
    for page in read("busy host"):
        assert page.locator("td[data-label=value]").all_text_contents() == ["failed requests"] * 3
        assert "this run only" not in page.locator("main").inner_text()
        assert page.locator(".warnings li", has_text="CPU steal").count() == 1


def test_the_page_claims_nothing_that_was_not_so(read, tmp_path, truth_server):
    (tmp_path / "prompts.txt").write_text("one prompt\nanother prompt\n")
    run = bench(f"run {truth_server()} -p chat --prompts prompts.txt --rate 20 --requests 10", tmp_path)
    for page in read(run.folder):
        assert not re.search("unknown device|shared system prompts", page.locator("main").text_content())
    alike = trial(evenly(0.01, length_class=lambda n: ("short", "long")[n % 2]))
    for page in read(stored(tmp_path / "b", [alike], command="run").folder):
        assert page.locator("#p1-groups .chart").count() == 0
