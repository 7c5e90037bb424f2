"""What a command has to say. Every output and the exit code are made from one `Answer`, so they cannot disagree."""

from dataclasses import dataclass

from msgspec.structs import replace

from harness.report import names, notes
from harness.report.headline import headline_and_reasons
from harness.report.next_step import next_step
from harness.report.text import Detail
from harness.store.manifest import Manifest
from harness.store.outcome import exit_code, overall_verdict
from harness.store.summary import Summary, Verdict


@dataclass(frozen=True)
class Answer:
    verdict: Verdict | None
    """The summary's verdict, or `invalid` if the run was unfinished or spoiled and nothing failed."""
    exit_code: int
    headline: str
    reasons: list[str]
    main_reasons: list[str]
    """Those of the reasons that give the verdict's size, its cause, or a limit on what it means."""
    warnings: list[str]
    next_step: str
    summary: Summary
    manifest: Manifest
    """These two are as a reader sees them: targets have their short names, and only advice that helps is left."""
    short_names: dict[str, str]
    """By the stored label, where that differs."""
    full_names: dict[str, str]
    """By the short name, of the targets whose names need explaining."""

    def stored_label(self, name: str) -> str:
        return next((label for label, short in self.short_names.items() if short == name), name)


def answer_of(stored_summary: Summary, stored_manifest: Manifest) -> Answer:
    simulation = stored_manifest.simulation
    simulated = [each.target for each in simulation.predictions] if simulation else []
    short_names = names.short_names(stored_manifest.targets, simulated)
    manifest = names.renamed(stored_manifest, short_names)
    summary = _without_idle_advice(names.renamed(stored_summary, short_names))
    verdict = overall_verdict(summary, manifest.ended_early)
    headline, reasons = headline_and_reasons(verdict, summary, manifest)
    step = next_step(verdict, summary, manifest)
    reasons += _grounds_of(step, summary, said=" ".join(reasons))
    return Answer(
        verdict=verdict,
        exit_code=exit_code(summary, manifest.question.on_inconclusive, manifest.ended_early),
        headline=headline,
        reasons=[str(each) for each in reasons],
        main_reasons=[each for each in reasons if not isinstance(each, Detail)],
        warnings=[names.in_text(each, short_names) for each in notes.run_warnings(summary, manifest)],
        next_step=step,
        summary=summary,
        manifest=manifest,
        short_names=short_names,
        full_names=names.full_names(stored_manifest.targets, short_names),
    )


def _grounds_of(step: str, summary: Summary, said: str) -> list[Detail]:
    """What was observed by the finding whose advice is the next step. The screen has it among the findings."""
    for finding in notes.helpful_findings(summary):
        if finding.advice and finding.advice in step:
            observation = notes.observation(finding)
            subject = notes.subject_of(finding.target, finding.profile, summary)
            return [] if observation in said else [Detail(f"For {subject}: {observation}" if subject else observation)]
    return []


def _without_idle_advice(summary: Summary) -> Summary:
    """A finding that would not help this run keeps only what it observed."""
    helpful = notes.helpful_findings(summary)
    findings = [
        each if each in helpful else replace(each, message=notes.observation(each), advice="", prediction=None)
        for each in summary.findings
    ]
    return replace(summary, findings=findings)
