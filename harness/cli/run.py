from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import ConfigFlag, JsonFlag, OutFlag, with_settings
from harness.cli.measure import measure


@with_settings()
def run(
    target: Annotated[str | None, Argument(help="A mode, like dynamic:max_wait_ms=10, a URL or a TOML file.")] = None,
    config: ConfigFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Measure one target; with --slo, judge it."""
    return measure("run", [target], config, out, as_json, **flags)
