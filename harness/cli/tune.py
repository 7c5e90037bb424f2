from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import ConfigFlag, JsonFlag, OutFlag, with_settings
from harness.cli.measure import measure


@with_settings()
def tune(
    targets: Annotated[list[str] | None, Argument(help="Modes or TOML files, each with its starting setting.")] = None,
    config: ConfigFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Search settings in simulation, and prove the best one live.

    With a rate, it finds the most margin under --slo. Without one, it finds the highest rate.
    """
    return measure("tune", [*(targets or [])], config, out, as_json, **flags)
