from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import with_shared_flags
from harness.cli.measure import OutFlag, measure
from harness.cli.report import JsonFlag

DEFAULT_TARGETS = ["none", "static", "dynamic", "continuous"]
HELP = "Modes, like dynamic:max_wait_ms=10, URLs or TOML files. The first is the baseline."


@with_shared_flags()
def compare(
    targets: Annotated[list[str] | None, Argument(help=HELP, show_default=" ".join(DEFAULT_TARGETS))] = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Load several targets alike, and say why each tail is slow."""
    return measure("compare", targets or DEFAULT_TARGETS, default_rounds=3, out=out, as_json=as_json, **flags)
