"""Turns the declarations in `harness.settings` into command-line flags."""

from collections.abc import Callable, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from harness.settings import SETTINGS, flag_name

OutFlag = Annotated[Path | None, Option(help="A new or empty folder. Default: reports/<time>-<command>.")]
JsonFlag = Annotated[bool, Option("--json", help="Print only summary.json on standard output.")]
VerboseFlag = Annotated[bool, Option("--verbose", "-v", help="Print every table, note and finding.")]


def add_flags(
    function: Callable[..., int], flags: Iterable[Parameter], arguments: Iterable[Parameter] = ()
) -> Callable[..., int]:
    """Make typer pass these flags to the function's `**flags`, after any positional `arguments`."""
    own = [each for each in signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
    parameters = [*arguments, *own, *flags]
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def flag_of(key: str, is_list: bool = False, is_hidden: bool = False) -> Parameter:
    """A flag that was not given is passed as None."""
    setting = SETTINGS[key]
    kind: Any = setting.type
    if is_list:
        kind = list[str]
    elif get_origin(kind) in (Annotated, UnionType):
        kind = get_args(kind)[0]
    names = [flag_name(key), "-p"] if key == "profile" else []
    option = Option(
        *names,
        help=f"{setting.help} Separate several values with commas." if is_list else setting.help,
        rich_help_panel=setting.panel,
        metavar="API" if key == "api" else "LIST" if is_list else None,
        hidden=is_hidden,
    )
    return Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])
