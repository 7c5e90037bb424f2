"""The top of a report: the decision as a heading, the reasons for it, and what to do next."""

from typing import NamedTuple

from harness.analysis.difference import NOT_SETTINGS
from harness.report import verdicts
from harness.report.differences import comparison_behind
from harness.report.notes import top_findings
from harness.report.text import MISSING, Table, number, setting_text
from harness.store.records import Manifest
from harness.store.summary import Summary


class Decision(NamedTuple):
    heading: str
    reasons: list[str]
    next_step: str


def decision_of(summary: Summary, manifest: Manifest) -> Decision:
    verdict = verdicts.verdict_line(summary)
    answers = verdicts.answers(summary) or ([] if verdict else verdicts.plain_answers(summary))
    if verdict and summary.verdict == "pass" and len(answers) == 1:  # The answer says more than that it passed.
        verdict, answers = f"PASS: {answers[0]}", []
    first, *others = [*filter(None, [verdict]), *answers] or ["Nothing was measured"]
    heading, _, rest = first.partition(". ")
    sides = [f"{each}." for each in verdicts.sides(manifest)]
    reasons = [*filter(None, [rest]), *_clause_sentences(summary), *others, *_causes(summary), *sides]
    return Decision(heading.removesuffix("."), reasons, _next_step(summary))


def differing_settings(manifest: Manifest) -> Table:
    """The settings in which the targets differ. One that only some targets have is left blank for the others."""
    targets = manifest.targets
    keys = dict.fromkeys(key for each in targets for key in each.settings if key == "url" or key not in NOT_SETTINGS)
    rows = [
        [key, *(MISSING if (value := each.settings.get(key)) is None else setting_text(value) for each in targets)]
        for key in keys
    ]
    return Table(["setting", *(each.label for each in targets)], [row for row in rows if len(set(row[1:])) > 1])


def _clause_sentences(summary: Summary) -> list[str]:
    """The size of each miss of an SLO, or else the clause that came nearest to its limit."""
    clauses = [each for each in summary.checks if each.unit in ("ms", "per_s", "fraction") and not summary.tuning]
    timed = [each for each in clauses if each.unit == "ms" and each.value and each.limit]
    nearest = sorted(timed, key=lambda each: -(each.value or 0) / (each.limit or 1))[:1]
    return [
        f"The {each.metric} of {each.target} was {verdicts.value_of(each)}, against {each.rule}."
        for each in [each for each in clauses if each.verdict == "fail" and each.value is not None][:3] or nearest
    ]


def _causes(summary: Summary) -> list[str]:
    """The top finding, unless the answer already has a cause of its own."""
    if summary.comparisons or summary.capacity or summary.tuning or summary.sweep or summary.verdict == "pass":
        return []
    return [each.message.removesuffix(each.advice).strip() for each in top_findings(summary)[:1]]


def _next_step(summary: Summary) -> str:
    problems = [each for result in summary.results for each in result.problems if each.invalidates]
    deciding = next((each for each in summary.checks if each.verdict == summary.verdict), None)
    if problems and summary.verdict != "fail" and not summary.tuning:
        return f"Measure again, once this is put right: {problems[0].message}."
    if deciding and deciding.reason and summary.verdict in ("invalid", "inconclusive"):
        return f"Do not decide on this run. For {deciding.rule}, {deciding.reason}."
    if summary.tuning and summary.tuning.best:
        return f"Set your server like {summary.tuning.best}, and confirm it there with bench run --slo."
    if summary.sweep:
        return "Choose the point of the chart that suits your users, and check it against your SLO."
    if any(each.at_least_rps for each in summary.capacity):
        return "The true limit is higher. To find it, lift what ended the search."
    if rate_rps := next((each.max_rps for each in summary.capacity if each.max_rps), None):
        return f"Plan for at most {number(rate_rps)} requests a second on each replica, and soak-test that rate."
    is_gate = deciding and deciding.unit in ("ratio", "points")
    if summary.verdict == "pass":
        return (
            "Merge the change: it is within every tolerance." if is_gate else "Find the headroom with bench capacity."
        )
    if deciding and is_gate and (comparison := comparison_behind(deciding, summary)):
        cause = f"change of {' and '.join(comparison.changed_settings)}" if comparison.changed_settings else "change"
        return f"Undo or fix the {cause}. If the slowdown is intended, raise the --tolerance."
    if not deciding and (winners := dict.fromkeys(each.winner for each in summary.rankings if each.winner)):
        if len(winners) > 1:
            return "Choose by the profile that is most like your traffic."
        return f"Use {next(iter(winners))} for traffic like this, and check it against your SLO with bench run --slo."
    findings = [each for each in top_findings(summary) if not deciding or each.target == deciding.target]
    if findings:
        return f"For {findings[0].target}: " * (len(summary.results) > 1) + findings[0].advice
    return "Lower the rate, or add replicas." if deciding else "Give an --slo to get a verdict."
