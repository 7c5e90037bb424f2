from typing import Annotated, Any

from typer import Argument

from harness.cli.measure import measure, with_shared_flags


@with_shared_flags
def run(
    target: Annotated[str, Argument(help="A mode, like dynamic:max_wait_ms=10, a setup file or a URL.")], **flags: Any
) -> int:
    """Measure one target."""
    return measure("run", [target], default_rounds=1, **flags)
