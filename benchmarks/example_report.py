"""Rewrite reports/example from a results folder of the command that it names. Needs Chromium."""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

from harness.report.content import command_line
from harness.store.folder import ResultsFolder

EXAMPLE = Path(__file__).parent.parent / "reports/example"
PICTURES = {
    "why": ("#p3-why", "Where the time went, on mixed-length"),
    "percentiles": ("#p3-percentiles", "Latency by percentile, on mixed-length"),
    "time": ("#p2-time", "Over time, on spiky"),
    "slowest": ("#p3-slowest details.slow[open]", "The slowest request of dynamic, on mixed-length"),
}


def main(folder: Path) -> None:
    lines = ["# An example report", f"```sh\n{command_line(ResultsFolder(folder).read_manifest())}\n```"]
    lines.append(
        "On the machine of [the measured results](../../docs/results.md). The pictures are from its `report.html`,"
        " and the rest is its `summary.md`. `benchmarks/example_report.py` writes this page."
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1100, "height": 800}
        )
        page.goto((folder / "report.html").absolute().as_uri())
        page.wait_for_selector("body[data-drawn]")
        page.locator("#p3-slowest h4:has-text('dynamic') + details summary").click()
        for name, (selector, title) in PICTURES.items():
            page.locator(selector).screenshot(path=EXAMPLE / f"{name}.png")
            lines += [f"## {title}", f"![{title}]({name}.png)"]
    (EXAMPLE / "README.md").write_text("\n\n".join([*lines, (folder / "summary.md").read_text()]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
