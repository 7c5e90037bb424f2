"""`junit.xml`: the cases of an answer. It is red exactly when the exit code is not 0."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from harness.report.answer import Answer
from harness.report.text import printable
from harness.store.summary import Verdict

COUNTS = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}


def render(answer: Answer) -> bytes:
    cases = []
    for subject, name, verdict, detail in answer.cases:
        case = testcase(subject, name, verdict, f"{verdict}: {detail}", [detail])
        # CI shows a skipped case as green, so only what the exit code lets through is skipped.
        is_let_through = verdict == "inconclusive" and answer.manifest.question.on_inconclusive == "pass"
        if verdict != "pass" and (is_let_through or answer.exit_code == 0):
            case[0].tag = "skipped"
        cases.append(case)
    return document(answer.manifest.command, cases)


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
