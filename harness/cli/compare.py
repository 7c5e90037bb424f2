from typing import Annotated, Any

from typer import Argument

from harness.cli.measure import measure, with_shared_flags

DEFAULT_TARGETS = ["none", "static", "dynamic", "continuous"]
HELP = "Modes, like dynamic:max_wait_ms=10, setup files or URLs. The first is the baseline."


@with_shared_flags
def compare(
    targets: Annotated[list[str] | None, Argument(help=HELP, show_default=" ".join(DEFAULT_TARGETS))] = None,
    **flags: Any,
) -> int:
    """Send the same traffic to several targets, and say why each one's tail is slow."""
    return measure("compare", targets or DEFAULT_TARGETS, default_rounds=3, **flags)
