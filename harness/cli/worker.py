from typing import Annotated

from typer import Option

from harness import values


def worker(
    master: Annotated[str, Option(help="HOST[:PORT] of the run to join: its --master.")] = "127.0.0.1:5557",
) -> None:
    """Generate part of the load for runs started elsewhere, until stopped.

    Those runs need --remote-workers. Header values are never sent to a worker: set BATCHLENS_HEADER_<NAME> here for
    each.
    """
    from harness.generator.jobs import Address
    from harness.runner.progress import TerminalProgress
    from harness.runner.worker import work_for

    work_for(Address(*values.host_and_port("--master", master)), TerminalProgress().say)
