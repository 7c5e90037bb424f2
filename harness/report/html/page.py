"""Renders the HTML page from an answer and the evidence behind it."""

from collections.abc import Mapping
from importlib.resources import files

import jinja2
from markupsafe import Markup

from harness.analysis.evidence import Evidence
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.report import causes, checks, content, curves, exhibits, notes, text, tuning
from harness.report.answer import Answer
from harness.report.differences import differing_settings
from harness.report.html import bars, charts, rate_charts, sweep_chart, time_chart
from harness.report.html.glossary import Glossary
from harness.report.html.plotly import PART_COLOURS, label, look_of

SLOWEST, ALL_SLOWEST = 5, 120


def render_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report"),
        autoescape=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    plotly_js = Markup(files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"))
    shared = {"plotly_js": plotly_js, "glossary": Glossary(), "text": text, "plotly_label": label}
    return environment.get_template(template).render(**shared, **values)


def render(answer: Answer, evidence: Mapping[tuple[str, str], Evidence]) -> str:
    summary = answer.summary
    manifest = answer.manifest
    looks = {target.label: look_of(number) for number, target in enumerate(manifest.targets)}
    sections = content.sections(summary)
    return render_page(
        "report.html.j2",
        answer=answer,
        differing=differing_settings(manifest),
        summary=summary,
        manifest=manifest,
        sections=sections,
        looks=looks,
        series={
            section.profile: [
                charts.Series(each, evidence[each.target, each.profile].with_log, looks[each.target])
                for each in section.results
            ]
            for section in sections
        },
        searches={
            section.profile: [
                (each, looks[each.target]) for each in summary.capacity if each.profile == section.profile
            ]
            for section in sections
        },
        clauses=clauses_by_profile(manifest.question),
        slowest_count=max(1, min(SLOWEST, ALL_SLOWEST // max(1, len(summary.results)))),
        part_colours=PART_COLOURS,
        bars=bars,
        charts=charts,
        time_chart=time_chart,
        causes=causes,
        content=content,
        notes=notes,
        curves=curves,
        exhibits=exhibits,
        sweep_chart=sweep_chart,
        rate_charts=rate_charts,
        tuning=tuning,
        checks=checks,
    )
