from typing import Annotated

from typer import Option

from harness import values


def worker(
    master: Annotated[str, Option(help="HOST[:PORT] of the run to join: its --master.")] = "127.0.0.1:5557",
    exit_when_done: Annotated[
        bool, Option("--exit-when-done", help="Exit when the run ends, or after 5 minutes with no master.")
    ] = False,
) -> int:
    """Generate part of the load for runs started elsewhere, until stopped.

    Those runs need --remote-workers. Header values are never sent to a worker: set BATCHLENS_HEADER_<NAME> here for
    each. Unless the master is on loopback, set BATCHLENS_WORKER_TOKEN here and for the run.
    """
    from harness.generator.jobs import Address, WorkerJob
    from harness.runner.progress import TerminalProgress
    from harness.runner.worker import work_for

    work_for(WorkerJob(Address(*values.host_and_port("--master", master)), exit_when_done), TerminalProgress().say)
    return 0
