"""Turns the declarations in `harness.settings` into command-line flags."""

from collections.abc import Callable, Container, Iterable
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from typer import Option

from harness.settings import SETTINGS, flag_name

OutFlag = Annotated[Path | None, Option(help="A new or empty folder. Default: reports/<time>-<command>.")]
JsonFlag = Annotated[bool, Option("--json", help="Print only summary.json on standard output.")]


def add_flags(
    function: Callable[..., int], keys: Iterable[str], arguments: Iterable[Parameter] = (), lists: Container[str] = ()
) -> Callable[..., int]:
    """Make typer pass these settings to the function's `**flags`, after any positional `arguments`.

    A flag that was not given is passed as None.
    """
    own = [each for each in signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
    parameters = [*arguments, *own, *(_flag(key, key in lists) for key in keys)]
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def _flag(key: str, is_list: bool) -> Parameter:
    setting = SETTINGS[key]
    kind: Any = get_args(setting.type)[0] if get_origin(setting.type) in (Annotated, UnionType) else setting.type
    kind = list[str] if is_list else kind
    option = Option(
        *([flag_name(key), "-p"] if key == "profile" else []),
        help=setting.help + " Separate several values with commas." * is_list,
        rich_help_panel=setting.panel,
        metavar="API" if key == "api" else "LIST" if is_list else None,
    )
    return Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])
