"""A reference server with one of the faults of `sitecustomize.py`."""

import os
from contextlib import contextmanager
from pathlib import Path

from tests.support.commands import running


@contextmanager
def faulty_server(mode, fault, log, share=0.1):
    """Yield its URL. `log` gets the ids of the requests that the fault struck. Without a fault, it is healthy."""
    log.touch()
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    planted = {"PLANTED_FAULT": fault or "", "PLANTED_LOG": str(log), "PLANTED_SHARE": str(share)}
    planted["PYTHONPATH"] = os.pathsep.join(paths)
    with running(f"serve {mode} --port 0", env=os.environ | planted) as process:
        url = process.stdout.readline().strip()
        assert url, process.stderr.read()
        yield url
