"""Finds the policy class for a mode: a built-in, a class in a Python file, or an installed package's entry point."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

from targets.keys import InputError, path_from, unknown
from targets.policies.adaptive import Adaptive
from targets.policies.base import Policy
from targets.policies.bucketed import Bucketed
from targets.policies.continuous import Continuous
from targets.policies.dynamic import Dynamic
from targets.policies.none import Unbatched
from targets.policies.static import Static

ENTRY_POINT_GROUP = "batchlens.policies"
MODES: dict[str, Callable[..., Policy]] = {
    "none": Unbatched,
    "static": Static,
    "dynamic": Dynamic,
    "bucketed": Bucketed,
    "adaptive": Adaptive,
    "continuous": Continuous,
}


def split_mode(text: str, folder: Path) -> tuple[str, str]:
    """Split a target string into its mode and the `key=value,...` text that follows.

    The path of a policy file is resolved relative to `folder`.
    """
    mode, _, rest = text.partition(":")
    if not mode.endswith(".py"):
        return mode, rest
    name, _, rest = rest.partition(":")
    if not name.isidentifier():
        raise InputError(f"name the class in that file, as in {mode}:ClassName")
    return f"{(folder / path_from(mode)).resolve()}:{name}", rest


@cache
def policy_class(mode: str) -> Callable[..., Policy]:
    if mode in MODES:
        return MODES[mode]
    from importlib.metadata import entry_points  # This is imported here because the import is slow.

    path, _, name = mode.rpartition(":")
    installed = entry_points(group=ENTRY_POINT_GROUP)
    if not path and mode not in installed.names:
        raise unknown("mode", mode, [*MODES, *installed.names])
    try:
        with redirect_stdout(sys.stderr):  # Standard output is reserved for results.
            found = getattr(_import_file(path), name) if path else installed[mode].load()
    except Exception as error:
        raise InputError(f"cannot load the policy {mode}: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Policy)):
        raise InputError(f"{mode} is not a policy: make it a subclass of targets.policies.Policy")
    return found


def _import_file(path: str) -> object:
    spec = importlib.util.spec_from_file_location(f"batchlens_policy_{Path(path).stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
