"""The commands that run no study: their arguments, and what they print."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from harness import values
from harness.cli.flags import JsonFlag, OutFlag, VerboseFlag
from harness.cli.help import HelpAllFlag
from harness.cli.printing import add_to_step_summary, print_json, print_text, show
from harness.errors import InputError
from harness.settings import LENGTHS, SETTINGS, TRACES, Plan
from harness.store.outcome import EXIT_CODES
from targets.settings import Launch, parse_setup

PERFETTO = "Only export this trial, by its number under trials/, as a Chrome trace."
FAIL = "Exit with 1 if a metric has become worse and stayed so, 3 if runs are too few, or 4 if the latest is unusable."
SHOWN_AT_RPS = 100
MAIN_PREVIEW_SETTINGS = ["rate", "duration", "turns", "prompt_tokens", "output_tokens", "prompts", "replay", "columns"]
PREVIEW_SETTINGS = [
    *("rate", "tenant", "arrivals", "burstiness", "requests", "seed", "duration", "turns", "think"),
    *(key for key, setting in SETTINGS.items() if setting.panel in (LENGTHS, TRACES)),
]


def serve(
    mode: Annotated[str, Argument(help="A mode, like dynamic:max_wait_ms=10, or a setup file.")] = "continuous",
    host: Annotated[str, Option(help="The address to listen on. The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 picks a free one.", min=0, max=65_535)] = 8000,
    model: Annotated[str | None, Option(help="Default: tiny-decoder.")] = None,
    device: Annotated[str | None, Option(help="cpu (the default), auto, cuda, cuda:N or mps.")] = None,
) -> None:
    """Run the reference server. It prints its URL when it is ready."""
    command = Launch(parse_setup(mode, model, device), host, port).command()
    os.execv(command[0], command)


def report(
    folders: Annotated[list[Path], Argument(help="Results folders.")],
    perfetto: Annotated[str | None, Option(help=PERFETTO, metavar="TRIAL")] = None,
    out: Annotated[
        Path | None, Option(help="A new or empty folder. Without it, one folder is rebuilt in place.")
    ] = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> int:
    """Rebuild a results folder's reports, or compare several folders."""
    from harness.cli.report import rebuild
    from harness.report.perfetto import export
    from harness.store.folder import ResultsFolder

    if perfetto:
        if len(folders) > 1 or out or as_json or verbose:
            raise InputError("--perfetto takes one folder, and no other flag")
        print(export(ResultsFolder(folders[0]), perfetto))
        return 0
    outcome = rebuild(folders, out)
    show(outcome, as_json, verbose)
    return outcome.exit_code


def trend(
    folders: Annotated[list[Path], Argument(help="Results folders, or folders that hold them.")],
    fail_on_change: Annotated[bool, Option("--fail-on-change", help=FAIL)] = False,
    out: OutFlag = None,
    as_json: JsonFlag = False,
) -> int:
    """Plot stored runs over time, and name the run in which a lasting change began."""
    from harness.cli.trend import read_history, write_trend
    from harness.report.trend import for_terminal

    history = read_history(folders, fail_on_change)
    folder = write_trend(history, folders, fail_on_change, out)
    if as_json:
        print_json(folder)
    else:
        print_text(for_terminal(history, folder))
    add_to_step_summary(folder)
    return EXIT_CODES[history.verdict or "pass"]


def profiles(
    name: Annotated[str | None, Argument(help="A built-in name, a .toml file or a trace.")] = None,
    help_all: HelpAllFlag = False,
    **flags: Any,
) -> int:
    """List the built-in profiles, or preview one's rate and lengths. Sends nothing."""
    from harness.endpoints.samples import sample_warnings
    from harness.plan.workloads import ProfilePlan, read_traffic
    from harness.report import preview
    from harness.traffic.catalog import built_in_profiles, load_profiles

    if name is None and not flags["replay"]:
        print_text(preview.listing(load_profiles(list(built_in_profiles()))))
        return 0
    plan = Plan.of(profile=name, **flags)
    sources, _ = read_traffic(plan)
    for stem, source in sources.items():
        profile = ProfilePlan(stem, source, plan)
        workload = profile.known_workload() or profile.at_rate(SHOWN_AT_RPS)
        print_text(preview.render(workload, plan.seed, sample_warnings(plan.samples)))
    return 0


def worker(
    master: Annotated[str, Option(help="HOST[:PORT] of the run to join: its --master.")] = "127.0.0.1:5557",
    exit_when_done: Annotated[
        bool, Option("--exit-when-done", help="Exit when the run ends, or after 5 minutes with no master.")
    ] = False,
) -> int:
    """Generate part of the load for runs started elsewhere, until stopped.

    Those runs need --remote-workers. Header values are never sent to a worker: set BATCHLENS_HEADER_<NAME> here for
    each. Unless the master is on loopback, set BATCHLENS_WORKER_TOKEN here and for the run.
    """
    from harness.generator.jobs import Address, WorkerJob
    from harness.runner.progress import TerminalProgress
    from harness.runner.worker import work_for

    work_for(
        WorkerJob(Address(*values.host_and_port("--master", master)), exit_when_done),
        TerminalProgress(keeps_lines=True).say,
    )
    return 0
