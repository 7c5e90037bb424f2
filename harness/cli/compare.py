from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import ConfigFlag, JsonFlag, OutFlag, with_settings
from harness.cli.measure import measure


@with_settings()
def compare(
    targets: Annotated[
        list[str] | None,
        Argument(
            help="Modes, like dynamic:max_wait_ms=10, URLs or TOML files. The first is the baseline.",
            show_default="none static dynamic continuous",
        ),
    ] = None,
    config: ConfigFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Load several targets alike, and say why each tail is slow."""
    return measure("compare", [*(targets or [])], config, out, as_json, **flags)
