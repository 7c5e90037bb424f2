"""The commands as functions. They print nothing, and Locust stays in its own process, so nothing here is patched.

A keyword is a flag's name with underscores. Bad input raises `InputError`, a silent target `TargetError`, and a full
disk `StorageError`. A `KeyboardInterrupt` passes through, once what was measured has been reported.
"""

from collections.abc import Sequence
from os import fspath
from pathlib import Path
from typing import Unpack

from harness.runner.progress import Progress
from harness.settings import Settings
from harness.store.outcome import Outcome

_Place = str | Path


def compare(
    *targets: _Place, config: _Place | None = None, out: _Place | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Load several targets alike. The first is the baseline."""
    return _conduct("compare", targets, config, out, settings)


def run(
    target: _Place | None = None,
    *,
    config: _Place | None = None,
    out: _Place | None = None,
    **settings: Unpack[Settings],
) -> Outcome:
    """Measure one target; with `slo`, judge it."""
    return _conduct("run", [target], config, out, settings)


def gate(
    baseline: _Place | None = None,
    candidate: _Place | None = None,
    *,
    config: _Place | None = None,
    out: _Place | None = None,
    **settings: Unpack[Settings],
) -> Outcome:
    """Judge a candidate against a baseline. Either may be a results folder."""
    return _conduct("gate", [baseline, candidate], config, out, settings)


def capacity(
    *targets: _Place, config: _Place | None = None, out: _Place | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Find each target's highest rate that meets `slo`."""
    return _conduct("capacity", targets, config, out, settings)


def tune(
    *targets: _Place, config: _Place | None = None, out: _Place | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Search settings in simulation, and confirm the best few live."""
    return _conduct("tune", targets, config, out, settings)


def _conduct(
    command: str, targets: Sequence[_Place | None], config: _Place | None, out: _Place | None, settings: Settings
) -> Outcome:
    from harness.cli.commands import conduct  # every child process imports this module, and none needs pandas

    texts = [fspath(target) for target in targets if target is not None]
    return conduct(command, texts, settings, Path(config) if config else None, Path(out) if out else None, Progress())
