"""For every command and outcome, the exit code, the terminal, the Markdown, JUnit and the page say the same."""

import html
import re
from types import SimpleNamespace
from xml.etree.ElementTree import parse

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import asdict, replace

from harness.report import exhibits
from harness.report.answer import answer_of
from harness.report.headline import headline_and_reasons
from harness.studies.capacity import CapacitySearch
from tests.support.answers import OUTCOMES, hand_made, written
from tests.support.screen import assert_fits
from tests.support.simulated import DECODER, simulate
from tests.support.trials import formula

CASES = [
    (command, outcome, override)
    for command, outcomes in OUTCOMES.items()
    for outcome in outcomes
    for override in ((None, "pass", "fail") if outcome == "inconclusive" else (None,))
]
EXPECTED = {
    "no verdict": (None, 0),
    "pass": ("PASS", 0),
    "fail": ("FAIL", 1),
    "fail in bursts": ("FAIL", 1),
    "fail, then interrupted": ("FAIL", 1),
    "inconclusive": ("INCONCLUSIVE", 3),
    "invalid": ("INVALID", 4),
    "interrupted": ("INVALID", 4),
}
VERDICT = "pass|fail|inconclusive|invalid"


def first(tag, page):
    return html.unescape(re.search(f"<{tag}>(.*?)</{tag}>", page)[1])


def as_html(path):
    return MarkdownIt().enable("table").render(path.read_text())


def flowed(text):
    return " ".join(text.split())


@pytest.mark.slow
@pytest.mark.parametrize(("command", "outcome", "override"), CASES)
def test_every_output_gives_the_same_answer(tmp_path, command, outcome, override):
    summary, manifest, evidence = hand_made(command, outcome)
    manifest.question = replace(manifest.question, on_inconclusive=override)
    word, code = EXPECTED[outcome]
    run = written(tmp_path, summary, manifest, evidence)
    assert run.exit_code == {None: code, "pass": 0, "fail": 1}[override]

    page = (run.folder / "report.html").read_text().partition("</main>")[0]
    headline = first("h1", page)
    assert re.match(r"(?:([A-Z]{4,}): )?", headline)[1] == word
    assert headline in flowed(run.text)
    assert headline in flowed(run.verbose_text)
    assert_fits(run.text)
    markdowns = [as_html(run.folder / name) for name in ("summary.md", "report.md")]
    assert {first("h2", each) for each in markdowns} == {f"bench {command}: {headline}"}

    suite = parse(run.folder / "junit.xml").find("testsuite")
    assert (int(suite.get("failures")) + int(suite.get("errors")) > 0) == (run.exit_code != 0)
    assert suite.findtext("testcase[@name='verdict']/system-out").startswith(headline)

    verdicts = [check.verdict for check in summary.checks]
    on_page = page.partition(' id="checks"')[2].partition("</table>")[0]
    assert re.findall(f'class="pill ({VERDICT})"', on_page) == verdicts
    in_markdown = markdowns[0].partition("<h3>Checks</h3>")[2].partition("</table>")[0]
    assert re.findall(f">({VERDICT})</td>", in_markdown) == verdicts
    assert [case[0].get("type", "pass") for case in suite[: len(verdicts)]] == verdicts
    if word == "FAIL":
        verdicts = [check.verdict for check in summary.checks if check.value is not None]
    in_terminal = run.verbose_text.partition("Checks\n\n")[2].partition("\n\n")[0]
    assert re.findall(f"(?m) ({VERDICT})$", in_terminal) == verdicts


@pytest.mark.parametrize(
    ("command", "outcome", "headline"),
    [
        (
            "gate",
            "pass",
            "PASS: the candidate is within cost=10% and latency.p50=25%, "
            "at 100 requests a second and in bursts of up to 26",
        ),
        (
            "gate",
            "inconclusive",
            "INCONCLUSIVE: could not tell whether the change in latency.p50 is within its tolerance (1 of 2 checks)",
        ),
        ("run", "pass", "PASS: a meets latency.p50<1s, at 100 requests a second"),
    ],
)
def test_a_headline_names_its_limits(command, outcome, headline):
    summary, manifest, _ = hand_made(command, outcome)
    assert answer_of(summary, manifest).headline == headline


def test_a_pass_promises_on_each_profile_only_what_was_checked_there():
    summary, manifest, _ = hand_made("gate", "pass")
    summary.checks.append(replace(summary.checks[0], profile="q"))
    assert answer_of(summary, manifest).headline.endswith("up to 26; it is within cost=10%, on q")


def test_an_earlier_releases_verdict_is_in_every_report(tmp_path):
    summary, manifest, evidence = hand_made("gate", "inconclusive")
    summary.earlier_verdict = "pass"
    run = written(tmp_path, summary, manifest, evidence)
    files = [(run.folder / name).read_text() for name in ("summary.md", "report.md", "report.html", "junit.xml")]
    for text in (flowed(run.text), *files):
        assert "gave these trials PASS, and today's rules give INCONCLUSIVE" in text.replace("&#39;", "'")


@pytest.mark.parametrize("outcome", ["pass", "inconclusive"])
def test_only_a_known_answer_is_said_to_be_known(tmp_path, outcome):
    run = written(tmp_path, *hand_made("run", outcome))
    assert ("the answer was known" in flowed(run.verbose_text)) == (outcome == "pass")


def test_a_gated_metric_has_only_its_checks_interval(tmp_path):
    report = (written(tmp_path, *hand_made("gate", "pass")).folder / "report.md").read_text()
    assert re.findall(r"\| b \| (latency\S+) \| \S+×", report) == ["latency.p95"]


def test_a_rate_that_was_only_unproven_is_neither_met_nor_missed():
    [capacity] = hand_made("capacity", "inconclusive")[0].capacity
    capacity.curve = [SimpleNamespace(**asdict(capacity.curve[0]) | {"unproven": "ttft.p95<1s"})]
    assert exhibits.of_capacity(capacity).tables[0].rows[0][-1] == "unproven: ttft.p95<1s"


def test_a_wide_interval_is_printed(tmp_path):
    assert "0.16× (0.01 to 4.00)" in written(tmp_path, *hand_made("compare", "no verdict")).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "slo"), [("steady", "latency.p50<1s"), ("steady", None), (["steady", "spiky"], "latency.p50<1s")]
)
def test_a_headline_on_capacity_names_its_lengths(profile, slo):
    traffic = {"profile": profile, "prompt_tokens": 40, "output_tokens": 3, "model": None, "stream": None}
    limits = {"slo": slo, "rate": 20, "max_rate": 20, "duration": 5}
    study, digests = simulate(CapacitySearch, DECODER, cost=formula("decoder", step=10), **traffic, **limits)
    summary = study.judge(digests).summary
    headline, _ = headline_and_reasons(summary.verdict, summary, study.manifest)
    assert headline.count("(mean of 40 prompt and 3 output tokens)") == 1
