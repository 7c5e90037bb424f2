from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import ConfigFlag, JsonFlag, OutFlag, with_settings
from harness.cli.measure import measure


@with_settings()
def gate(
    baseline: Annotated[str | None, Argument(help="A mode, a URL, a TOML file, or a results FOLDER[:LABEL].")] = None,
    candidate: Annotated[str | None, Argument(help="Likewise.")] = None,
    config: ConfigFlag = None,
    out: OutFlag = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Judge whether a change made a server slower.

    Exits 0 for a pass, 1 for a fail, 3 if inconclusive and 4 if invalid. The default tolerances are latency.p50=10%,
    latency.p95=25%, ttft.p95=25%, throughput=10% and error_rate=1%.
    """
    return measure("gate", [baseline, candidate], config, out, as_json, **flags)
