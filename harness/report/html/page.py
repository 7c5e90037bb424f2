"""Renders the HTML page from an answer and the evidence behind it."""

from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup

from harness.analysis.summary import EvidenceByResult
from harness.analysis.verdicts.rules import clauses_by_profile
from harness.report import (
    causes,
    checks,
    content,
    curves,
    differences,
    exhibits,
    notes,
    replicas,
    tenants,
    text,
    tuning,
)
from harness.report.answer import Answer
from harness.report.html import bars, charts, check_charts, plotly, rate_charts, time_chart
from harness.report.html.glossary import Glossary
from harness.report.html.views import views_of

SLOWEST, ALL_SLOWEST = 5, 120
# The modules that the templates call, by their own names.
WORDS = (causes, checks, content, curves, differences, exhibits, notes, replicas, tenants, text, tuning)
PICTURES = (bars, charts, check_charts, plotly, rate_charts, time_chart)


def render_page(template: str, **values: object) -> str:
    plotly_js = Markup(files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"))
    return _environment().get_template(template).render(plotly_js=plotly_js, glossary=Glossary(), **values)


@cache
def _environment() -> jinja2.Environment:
    """It keeps the compiled templates."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report"),
        autoescape=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {module.__name__.rpartition(".")[2]: module for module in WORDS + PICTURES}
    return environment


def render(answer: Answer, evidence: EvidenceByResult) -> str:
    looks = {target.label: plotly.look_of(number) for number, target in enumerate(answer.manifest.targets)}

    sections = content.sections(answer.summary)
    clauses = clauses_by_profile(answer.manifest.question)
    views = {each.profile: views_of(each, evidence, looks, clauses.get(each.profile, [])) for each in sections}
    clause_charts = {
        each.profile: list(check_charts.by_clause(answer, each.profile, evidence, looks)) for each in sections
    }
    lists_of_slowest = sum(1 + len(result.tenants) for result in answer.summary.results)
    return render_page(
        "report.html.j2",
        answer=answer,
        summary=answer.summary,
        manifest=answer.manifest,
        sections=sections,
        clause_charts=clause_charts,
        looks=looks,
        views=views,
        clauses=clauses,
        slowest_count=max(1, min(SLOWEST, ALL_SLOWEST // max(1, lists_of_slowest))),
    )
