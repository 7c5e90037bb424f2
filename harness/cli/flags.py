"""Settings as flags."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args

from typer import Option

from harness.settings import FLAGS, Settings, flag_name

Command = Callable[..., int]
OutFlag = Annotated[Path | None, Option(help="A new or empty folder. Default: reports/<time>-<command>.")]
JsonFlag = Annotated[bool, Option("--json", help="Print summary.json alone on standard output.")]
ConfigFlag = Annotated[Path | None, Option(help="A TOML file of targets and flags. Those given here override it.")]


def with_settings(*only: str) -> Callable[[Command], Command]:
    """Show typer the settings of this command, or those named, in place of its `**flags`. One not given is None."""

    def decorate(command: Command) -> Command:
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        keys = only or [key for key, flag in FLAGS.items() if command.__name__ in flag.commands]
        parameters = [*own, *map(_parameter, keys)]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(key: str) -> inspect.Parameter:
    kind: Any = get_args(Settings.__annotations__[key])[0]
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    option = Option(
        *([flag_name(key), "-p"] if key == "profile" else []),
        help=FLAGS[key].help,
        rich_help_panel=FLAGS[key].panel,
        metavar="API" if key == "api" else None,
    )
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )
