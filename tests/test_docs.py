"""The manual's links lead somewhere, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from harness.cli.main import app
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "reports/example/README.md"]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FOLDERS_THAT_CITE_PAGES = ("harness", "targets", "benchmarks", "examples", "deploy")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page: Path) -> str:
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """The ids that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, page: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in anchors(target)


def bench_commands(page: Path) -> list[list[str]]:
    """The arguments of each `bench` command in the page's shell blocks and transcripts."""
    commands = []
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language not in ("sh", "console"):
            continue
        start = "$ bench " if language == "console" else "bench "
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith(start):
                commands.append(shlex.split(line.removeprefix(start), comments=True))
    return commands


@each_page
def test_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_pages_that_source_files_cite_exist():
    cited = set()
    for folder in FOLDERS_THAT_CITE_PAGES:
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".toml", ".yml", ".yaml", ".j2"):
                cited.update(re.findall(r"docs/\w+\.md(?:#[\w-]+)?", file.read_text()))
    assert cited
    assert [link for link in cited if not resolves(link, ROOT / "README.md")] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("arguments", [each for page in PAGES for each in bench_commands(page)], ids=" ".join)
def test_commands_parse(arguments):
    name, *rest = arguments
    typer.main.get_command(app).commands[name].make_context(name, rest)
