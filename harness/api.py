"""The commands as functions. They print nothing. Locust runs in its own process, so gevent patches nothing here.

A keyword is a flag's name with underscores. Bad input raises `InputError`, a target that does not respond
`TargetError`, and a full disk `StorageError`. A `KeyboardInterrupt` is raised again after what was measured has been
reported.
"""

from collections.abc import Mapping, Sequence
from os import fspath
from pathlib import Path
from typing import Any, Unpack

from harness.cli.commands import CAPACITY, COMPARE, GATE, PROBE, RUN, SWEEP, TUNE, Command
from harness.keywords import Settings
from harness.store.outcome import Outcome

_Path = str | Path


def compare(
    *targets: _Path, config: _Path | None = None, out: _Path | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Send several targets the same traffic. The first is the baseline."""
    return _execute(COMPARE, targets, config, out, settings)


def run(
    target: _Path | None = None,
    *,
    config: _Path | None = None,
    out: _Path | None = None,
    **settings: Unpack[Settings],
) -> Outcome:
    """Measure one target. With `slo`, also judge it."""
    return _execute(RUN, [target], config, out, settings)


def gate(
    baseline: _Path | None = None,
    candidate: _Path | None = None,
    *,
    config: _Path | None = None,
    out: _Path | None = None,
    **settings: Unpack[Settings],
) -> Outcome:
    """Judge a candidate against a baseline. Either may be a results folder."""
    return _execute(GATE, [baseline, candidate], config, out, settings)


def capacity(
    *targets: _Path, config: _Path | None = None, out: _Path | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Find each target's highest rate that meets `slo`."""
    return _execute(CAPACITY, targets, config, out, settings)


def tune(
    *targets: _Path, config: _Path | None = None, out: _Path | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Search settings in simulation, and confirm the best few live."""
    return _execute(TUNE, targets, config, out, settings)


def sweep(
    *targets: _Path,
    concurrency: Sequence[int] | None = None,
    rate: Sequence[float] | None = None,
    prompt_tokens: Sequence[int | str] | None = None,
    output_tokens: Sequence[int | str] | None = None,
    config: _Path | None = None,
    out: _Path | None = None,
    **settings: Any,
) -> Outcome:
    """Measure every combination of the lists. The other keywords are those of `compare`."""
    lists = {"concurrency": concurrency, "rate": rate, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
    return _execute(SWEEP, targets, config, out, lists | settings)


def probe(
    *targets: _Path, config: _Path | None = None, out: _Path | None = None, **settings: Unpack[Settings]
) -> Outcome:
    """Measure each target's cost curve."""
    return _execute(PROBE, targets, config, out, settings)


def _execute(
    command: Command,
    targets: Sequence[_Path | None],
    config: _Path | None,
    out: _Path | None,
    settings: Mapping[str, object],
) -> Outcome:
    # These are imported late, because every child process imports this module and none of them needs pandas.
    from harness.cli.execute import execute
    from harness.runner.progress import Progress

    texts = [fspath(target) for target in targets if target is not None]
    return execute(command, texts, settings, Path(config) if config else None, Path(out) if out else None, Progress())
