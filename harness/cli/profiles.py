from typing import Annotated, Any

from typer import Argument

from harness.cli.flags import with_settings
from harness.settings import checked

SHOWN_AT_RPS = 100
FLAGS = """rate arrivals burstiness requests seed duration prompt_tokens output_tokens length_scale prompts tokenizer
loop trace_columns trace_unit"""


@with_settings(*FLAGS.split())
def profiles(
    name: Annotated[str | None, Argument(help="A built-in name, a .toml file or a trace.")] = None, **flags: Any
) -> int:
    """List the built-in profiles, or preview one's rate and lengths. Sends nothing."""
    from harness.options import options_from
    from harness.report import preview
    from harness.studies.workloads import known_workload, workload_at
    from harness.traffic.catalog import built_in_profiles, load_profiles
    from harness.traffic.tokenizer import Tokenizer

    if name is None:
        print(preview.listing(load_profiles(list(built_in_profiles()))))
        return 0
    options = options_from(checked(flags))
    tokenizer = Tokenizer(options.tokenizer) if options.tokenizer else None
    for stem, source in load_profiles([name], options.sources, tokenizer).items():
        workload = known_workload(stem, source, options, []) or workload_at(SHOWN_AT_RPS, stem, source, options, [])
        print(preview.render(workload, options.seed))
    return 0
