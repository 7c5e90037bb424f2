"""`junit.xml`: the cases of an answer. It is red exactly when the exit code is not 0."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report.answer import Answer
from harness.report.text import printable
from harness.store.summary import Verdict

COUNTS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}


def render(answer: Answer) -> bytes:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(f"bench {answer.manifest.command}"))
    for subject, name, verdict, detail in answer.cases:
        case = SubElement(suite, "testcase", classname=printable(subject), name=printable(name))
        if verdict != "pass":
            SubElement(case, _tag(verdict, answer), type=verdict, message=printable(f"{verdict}: {detail}"))
        SubElement(case, "system-out").text = printable(detail)
    for count, path in COUNTS.items():
        suite.set(count, str(len(suite.findall(path))))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _tag(verdict: Verdict, answer: Answer) -> str:
    """CI shows a skipped case as green, so only what the exit code lets through is skipped."""
    is_let_through = verdict == "inconclusive" and answer.manifest.question.on_inconclusive == "pass"
    if is_let_through or answer.exit_code == 0:
        return "skipped"
    return "error" if verdict == "invalid" else "failure"
