"""The command-line form of every command in `COMMANDS`: its arguments, its output and its exit code."""

import dataclasses
from collections.abc import Callable
from contextlib import closing
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from harness.cli.commands import Command
from harness.cli.flags import JsonFlag, OutFlag, VerboseFlag, add_flags, flag_of
from harness.cli.help import HelpAllFlag
from harness.cli.printing import add_to_step_summary, print_error, show
from harness.errors import TargetError
from harness.store.outcome import Interrupted

ConfigFlag = Annotated[Path | None, Option(help="A TOML file of targets and flags. Those given here override it.")]


def typer_function(command: Command) -> Callable[..., int]:
    def measure(
        config: ConfigFlag = None,
        out: OutFlag = None,
        as_json: JsonFlag = False,
        verbose: VerboseFlag = False,
        help_all: HelpAllFlag = False,
        **flags: Any,
    ) -> int:
        from harness.cli.execute import execute
        from harness.runner.progress import TerminalProgress

        positional = [flags.pop(name) for name in command.targets] or flags.pop("targets") or []
        targets = [each for each in positional if each is not None]
        given = {key: value for key, value in flags.items() if value != []}
        try:
            with closing(TerminalProgress(keeps_lines=verbose)) as progress:
                outcome = execute(command, targets, given, config, out, progress)
        except TargetError:
            if out and (out / "summary.md").is_file():
                add_to_step_summary(out)
            raise
        except Interrupted as interruption:
            if interruption.outcome is None:
                raise
            outcome = dataclasses.replace(interruption.outcome, exit_code=interruption.exit_code, error=None)
        show(outcome, as_json, verbose)
        add_to_step_summary(outcome.folder)
        if outcome.error:
            print_error(outcome.error.splitlines())
        return outcome.exit_code

    argument = Argument(help=command.targets_help, show_default=" ".join(command.default_targets) or False)
    kind: Any = str if command.targets else list[str]
    arguments = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=Annotated[kind | None, argument])
        for name in command.targets or ["targets"]
    ]
    keys = dict.fromkeys([*command.main, *command.settings])
    flags = [flag_of(key, is_list=key in command.lists, is_hidden=key in command.refused) for key in keys]
    return add_flags(measure, flags, arguments)
