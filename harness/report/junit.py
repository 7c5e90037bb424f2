"""`junit.xml`: what was judged, and then the verdict itself. It is red exactly when the exit code is not 0."""

from collections.abc import Iterable, Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report import checks, differences, statements
from harness.report.answer import Answer
from harness.report.text import printable
from harness.store.summary import Verdict

COUNTS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}


def render(answer: Answer) -> bytes:
    said = " ".join([f"{answer.headline}.", *answer.reasons, *answer.warnings])
    whole: tuple[str, str, Verdict, str] = ("the run", "verdict", answer.verdict or "pass", said)
    cases = []
    for subject, name, verdict, detail in [*_judged(answer), whole]:
        case = testcase(subject, name, verdict, f"{verdict}: {detail}", [detail])
        # CI shows a skipped case as green, so only what the exit code lets through is skipped.
        is_let_through = verdict == "inconclusive" and answer.manifest.question.on_inconclusive == "pass"
        if verdict != "pass" and (is_let_through or answer.exit_code == 0):
            case[0].tag = "skipped"
        cases.append(case)
    return document(answer.manifest.command, cases)


def _judged(answer: Answer) -> Iterator[tuple[str, str, Verdict, str]]:
    """The subject, name, verdict and detail of each thing that was judged.

    CI follows a case from run to run by its subject, so that has the stored label.
    """
    summary, manifest, label = answer.summary, answer.manifest, answer.stored_label
    for check in summary.checks:
        measured = None if check.value is None else f"{checks.value_of(check)} ({checks.interval(check)})"
        causes = differences.failure_cause(check, summary, manifest) if check.verdict == "fail" else []
        detail = "; ".join(filter(None, [check.point, measured, check.reason, " ".join(causes)]))
        yield f"{label(check.target)} on {check.profile}", check.rule, check.verdict, detail
    for ranking in summary.rankings:
        yield ranking.profile, "best target", "pass", " ".join(statements.of_ranking(ranking, summary))
    if summary.tuning:  # Only the chosen setting is judged.
        return
    for each in summary.capacity:
        detail = " ".join(statements.of_capacity(each))
        yield f"{label(each.target)} on {each.profile}", "highest rate", each.verdict or "pass", detail
    for result in summary.results:
        detail = "; ".join(problem.message for problem in result.problems)
        verdict: Verdict = "pass" if result.valid else "invalid"
        yield f"{label(result.target)} on {result.profile}", "valid measurement", verdict, detail


def testcase(subject: str, name: str, verdict: Verdict, message: str, lines: Iterable[str]) -> Element:
    """Unless the verdict is a pass, the first child gives it, with the message."""
    case = Element("testcase", classname=printable(subject), name=printable(name))
    if verdict != "pass":
        SubElement(case, "error" if verdict == "invalid" else "failure", type=verdict, message=printable(message))
    SubElement(case, "system-out").text = "\n".join(map(printable, lines))
    return case


def document(command: str, cases: Iterable[Element]) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(f"bench {command}"))
    suite.extend(cases)
    for count, path in COUNTS.items():
        suite.set(count, str(len(suite.findall(path))))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"
