from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import with_shared_flags
from harness.cli.measure import OutFlag, measure
from harness.cli.report import JsonFlag


@with_shared_flags()
def run(
    target: Annotated[str, Argument(help="A mode, like dynamic:max_wait_ms=10, a URL or a TOML file.")],
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Measure one target."""
    return measure("run", [target], default_rounds=1, out=out, as_json=as_json, **flags)
