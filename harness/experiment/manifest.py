"""What a results folder says of the run that made it. Header and extra-body values are left out: they may be keys."""

import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from harness.experiment.options import Options
from harness.experiment.processes import available_cores
from harness.experiment.target import ReferenceTarget, Target
from harness.results.records import Manifest, ProfileInfo, TargetInfo
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

PACKAGES = ("batchlens", "locust", "gevent", "torch", "numpy")


def new_manifest(command: str, targets: Sequence[Target], options: Options) -> Manifest:
    """Profiles are added as their rates are settled."""
    settings = to_builtins(options)
    for key in ("headers", "extra_body"):
        settings["request"][key] = sorted(settings["request"][key])
    del settings["request"]["api_key_env"]
    return Manifest(
        command=command,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        targets=[TargetInfo(label=target.label, settings=_target_settings(target)) for target in targets],
        profiles=[],
        settings=settings,
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        machine={
            "platform": platform.platform(),
            "cores": len(available_cores()) or os.cpu_count(),
        },
    )


def profile_info(workload: Workload) -> ProfileInfo:
    source = workload.source
    settings = {"description": source.description} if isinstance(source, Trace) else to_builtins(source.settings)
    pace = {"rate": workload.rate_rps, "concurrency": workload.concurrency, **to_builtins(workload.timing)}
    return ProfileInfo(name=workload.name, settings=settings | pace)


def _target_settings(target: Target) -> dict[str, Any]:
    if not isinstance(target, ReferenceTarget):
        spec = target.spec  # a command's arguments and environment may hold keys, like its headers
        program = {"program": Path(str(spec.start.command[0])).name} if spec.start else {}
        return {"url": spec.url, "api": spec.without_ports().location.api, **program, **spec.settings}
    models = {
        name: {
            "mode": each.mode,
            **to_builtins(each.policy_arguments, enc_hook=repr),
            **to_builtins(each.common),
            **each.model_keys,
        }
        for name, each in target.setup.models.items()
    }
    if len(models) == 1:
        return {**models.popitem()[1], "cores": asdict(target.cores)}
    flat = {f"{name}.{key}": value for name, keys in models.items() for key, value in keys.items()}
    return {"queues": target.setup.queues, **flat, "cores": asdict(target.cores)}
