"""Run `bench`, and print the command and its figures as Markdown."""

import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Result = dict[str, Any]
BENCH = str(Path(sys.executable).with_name("bench"))


def bench(line: str) -> list[Result]:
    return list(summary(line)["results"])


def summary(line: str) -> dict[str, Any]:
    print(f"\n    bench {line}", flush=True)
    with tempfile.TemporaryDirectory() as out:
        command = [BENCH, *shlex.split(line), "--json", "--out", out]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)
    if not done.stdout:
        sys.exit(done.stderr)
    found = dict(json.loads(done.stdout))
    if any(problem["code"] == "busy_host" for result in found["results"] for problem in result["problems"]):
        print("    (on a busy host)", flush=True)
    return found


def table(results: list[Result], *paths: str) -> None:
    """Print the results as a table.

    Each path, such as `latency_ms.p99`, is a column, and may start with a group name.
    """
    print(f"\n| target | {' | '.join(paths)} | notes |\n|{'---|' * (len(paths) + 2)}")
    for result in results:
        notes = [problem["code"] for problem in result["problems"]] + ["overloaded"] * result["overloaded"]
        cells = [result["target"], *(_figure(result, path) for path in paths), " ".join(notes + list(result["errors"]))]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(experiments: Mapping[str, Callable[[], None]]) -> None:
    """Run the experiments named on the command line, or all of them."""
    if unknown := set(sys.argv[1:]) - set(experiments):
        sys.exit(f"unknown: {', '.join(unknown)}; choose from {', '.join(experiments)}")
    for name in sys.argv[1:] or experiments:
        print(f"\n## {name}")
        experiments[name]()


def _figure(result: Result, path: str) -> str:
    value: Any = result | {group["name"]: group for group in result["groups"]}
    for key in path.split("."):
        value = value and value[key]
    return "–" if value is None else f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
