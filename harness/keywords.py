"""The keywords of the Python API, as a `TypedDict` that is derived from the declarations in `harness.settings`.

Type checkers cannot run this, so they read `keywords.pyi`. After a change to the settings, `make format` rewrites it.
"""

import re
from typing import Annotated, TypedDict, get_args, get_origin

from harness.settings import SETTINGS

Settings = TypedDict("Settings", {key: setting.type for key, setting in SETTINGS.items()}, total=False)


def stub() -> str:
    """The text of `keywords.pyi`."""
    lines = [
        "# Generated from harness/settings.py by `make format`.",
        "# fmt: off",
        "from typing import Any, Literal, TypedDict",
        "",
        "def stub() -> str: ...",
        "",
        "class Settings(TypedDict, total=False):",
    ]
    for key, setting in SETTINGS.items():
        kind = get_args(setting.type)[0] if get_origin(setting.type) is Annotated else setting.type
        # The APIs are left open, so that adding one does not change this file.
        text = "str" if key == "api" else re.sub(r"typing\.|<class '|'>", "", repr(kind))
        lines.append(f"    {key}: {text}")
    return "\n".join(lines) + "\n"
