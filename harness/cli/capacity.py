from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import ConfigFlag, JsonFlag, OutFlag, with_settings
from harness.cli.measure import measure


@with_settings()
def capacity(
    targets: Annotated[list[str] | None, Argument(help="Modes, URLs or TOML files.")] = None,
    config: ConfigFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Find the highest rate that meets --slo, or else saturation."""
    return measure("capacity", [*(targets or [])], config, out, as_json, **flags)
