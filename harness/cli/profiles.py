from typing import Annotated, Any

from typer import Argument

from harness.cli.printing import print_text
from harness.settings import LENGTHS, SETTINGS, TRACES, Plan

SHOWN_AT_RPS = 100
PREVIEW_SETTINGS = [
    *("rate", "arrivals", "burstiness", "requests", "seed", "duration", "turns", "think"),
    *(key for key, setting in SETTINGS.items() if setting.panel in (LENGTHS, TRACES)),
]


def profiles(
    name: Annotated[str | None, Argument(help="A built-in name, a .toml file or a trace.")] = None, **flags: Any
) -> int:
    """List the built-in profiles, or preview one's rate and lengths. Sends nothing."""
    from harness.endpoints.samples import sample_warnings
    from harness.plan.workloads import ProfilePlan, read_traffic
    from harness.report import preview
    from harness.traffic.catalog import built_in_profiles, load_profiles

    if name is None and not flags["replay"]:
        print_text(preview.listing(load_profiles(list(built_in_profiles()))))
        return 0
    plan = Plan.of(profile=name, **flags)
    sources, _ = read_traffic(plan)
    for stem, source in sources.items():
        profile = ProfilePlan(stem, source, plan)
        workload = profile.known_workload() or profile.at_rate(SHOWN_AT_RPS)
        print_text(preview.render(workload, plan.seed, sample_warnings(plan.samples)))
    return 0
