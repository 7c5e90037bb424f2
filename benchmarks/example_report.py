"""Rewrite reports/example from three new runs. It needs Chromium, and takes about four minutes."""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from runs import BENCH

EXAMPLE = Path(__file__).parent.parent / "reports/example"
RUNS = {
    "compare": (
        "A comparison with a winner",
        "compare none static dynamic adaptive --model synthetic -p spiky --rate 100",
    ),
    "gate": ("A failed gate", "gate main=dynamic:max_wait_ms=5 change=dynamic:max_wait_ms=20 --model synthetic"),
    "sweep": (
        "A sweep",
        "sweep continuous --model synthetic-decoder --concurrency 1,2,4,8,16,32 --prompt-tokens 32,256 "
        "--slo 'tpot.p50<10ms'",
    ),
}
INTRODUCTION = """# Example reports

These are real runs, on the machine of [the measured results](../../docs/results.md). Each picture is the top of the
run's `report.html`, and each command makes the whole report again. `benchmarks/example_report.py` writes this page."""


def main() -> None:
    paragraphs = [INTRODUCTION]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        for name, (_, line) in RUNS.items():
            subprocess.run([BENCH, *shlex.split(line), "--out", name], cwd=folder, stdout=subprocess.DEVNULL)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 1250})
        for name, (title, line) in RUNS.items():
            page.goto(Path(folder, name, "report.html").as_uri())
            page.wait_for_selector("body[data-drawn]")
            page.screenshot(path=EXAMPLE / f"{name}.png")
            if name == "compare":
                page.locator("#p1-why .pair").screenshot(path=EXAMPLE / "why.png")
            shutil.copy(Path(folder, name, "summary.md"), EXAMPLE / f"{name}.md")
            paragraphs += [f"## {title}", f"```sh\nbench {line}\n```", f"![{title}]({name}.png)"]
            paragraphs.append(f"[{name}.md]({name}.md) is its summary for a pull request.")
    (EXAMPLE / "README.md").write_text("\n\n".join(paragraphs) + "\n")


if __name__ == "__main__":
    main()
