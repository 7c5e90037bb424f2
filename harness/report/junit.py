"""`junit.xml`: a case for each check, ranking and capacity, and for each result's validity."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report.differences import failure_cause
from harness.report.text import printable
from harness.report.verdicts import answers, figure, interval, ranking_sentence
from harness.store.records import Manifest
from harness.store.summary import FINISHES, Summary, Verdict


def render(summary: Summary, manifest: Manifest) -> bytes:
    # CI shows a skipped case as green, so an inconclusive check is skipped only with --on-inconclusive pass.
    lenient = manifest.question.on_inconclusive == "pass"
    tags = {"fail": "failure", "invalid": "error", "inconclusive": "skipped" if lenient else "failure"}
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(f"bench {manifest.command}"))
    for subject, name, verdict, detail in _cases(summary):
        case = SubElement(suite, "testcase", classname=printable(subject), name=printable(name))
        if verdict != "pass":
            SubElement(case, tags[verdict], type=verdict, message=printable(f"{verdict}: {detail}"))
        SubElement(case, "system-out").text = printable(detail)
    for count, path in {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }.items():
        suite.set(count, str(len(suite.findall(path))))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _cases(summary: Summary) -> Iterator[tuple[str, str, Verdict, str]]:
    for check in summary.checks:
        measured = f"{figure(check.value, check.unit)} ({interval(check)})" if check.value is not None else None
        cause = " ".join(failure_cause(check, summary)) if check.verdict == "fail" else None
        detail = "; ".join(filter(None, [measured, check.reason, cause]))
        yield f"{check.target} on {check.profile}", check.rule, check.verdict, detail
    for ranking in summary.rankings:
        yield ranking.profile, "best target", "pass", ranking_sentence(ranking, summary)
    for each, sentence in zip([] if summary.tuning else summary.capacity, answers(summary), strict=False):
        yield f"{each.target} on {each.profile}", "highest rate", each.verdict or "pass", sentence
    if summary.partial and not summary.verdict:
        yield "the run", FINISHES, "invalid", "it ended early"
    if summary.tuning:
        yield "tuning", "a setting meets the SLO", summary.verdict or "invalid", answers(summary)[0]
        return
    for result in summary.results:
        detail = "; ".join(problem.message for problem in result.problems)
        yield f"{result.target} on {result.profile}", "valid measurement", "pass" if result.valid else "invalid", detail
