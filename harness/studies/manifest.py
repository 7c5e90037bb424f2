"""What a results folder says of the run that made it. Header and extra-body values are left out: they may be keys."""

import hashlib
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import msgpack, to_builtins

from harness.endpoints.target import ReferenceTarget, Target
from harness.options import Options
from harness.processes import available_cores
from harness.store.records import Manifest, ProfileInfo, Question, TargetInfo
from harness.traffic.profile import Profile
from harness.traffic.rows import Prefixes, Texts
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

PACKAGES = ("batchlens", "locust", "gevent", "torch", "numpy")


def new_manifest(
    command: str, arguments: Sequence[str], targets: Sequence[Target], options: Options, question: Question
) -> Manifest:
    """Profiles are added as their rates are settled."""
    return Manifest(
        command=command,
        arguments=[command, *arguments],
        question=question,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        targets=list(map(target_info, targets)),
        profiles=[],
        settings=_run_settings(options),
        ended_early="it was killed, or is still under way",
        versions={"python": platform.python_version(), **{name: version(name) for name in PACKAGES}},
        machine={
            "platform": platform.platform(),
            "processor": _processor(),
            "cores": len(available_cores()) or os.cpu_count(),
        },
    )


def _run_settings(options: Options) -> dict[str, Any]:
    request, lengths = options.request, options.lengths
    own = ("rate_rps", "load", "concurrency", "duration_s", "requests", "rounds", "seed", "tokenizer")
    return {
        **{key: getattr(options, key) for key in own},
        **{key: getattr(options.sources, key) for key in ("arrivals", "burstiness")},
        **{key: getattr(request, key) for key in ("model", "device")},
        "lengths": {
            "prompt_tokens": lengths.prompt_tokens,
            "output_tokens": lengths.output_tokens,
            "length_scale": lengths.scale,
        },
        "header_names": sorted(request.headers),
        "extra_body_keys": sorted(request.extra_body),
    }


def target_info(target: Target) -> TargetInfo:
    return TargetInfo(label=target.label, settings=_target_settings(target))


def profile_info(workload: Workload, options: Options) -> ProfileInfo:
    """All that makes the workload what it is, so that two can be compared."""
    source, request = workload.source, options.request
    settings = {"description": source.description} if isinstance(source, Trace) else to_builtins(source.settings)
    settings |= {
        "rate": workload.rate_rps,
        "concurrency": workload.concurrency,
        "requests": workload.requests,
        **to_builtins(workload.timing),
        "timeout_s": options.timeout_s,
        "loop": options.loop,
        "prompt_tokens": workload.overrides.prompt_tokens,
        "output_tokens": workload.overrides.output_tokens,
        "length_scale": workload.overrides.scale,
        "exact_lengths": bool(options.tokenizer),
        "file_digest": _file_digest(source),
        **{key: getattr(request, key) for key in ("inputs_per_request", "stream", "ignore_eos", "api")},
        "extra_body_digest": _extra_body_digest(request.extra_body),
    }
    return ProfileInfo(name=workload.name, settings=settings)


def _file_digest(source: Profile | Trace) -> str | None:
    """Of a trace's rows, or a profile's own prompts. Stored baselines are known by it, so it can never change."""
    if isinstance(source, Trace):
        lengths = source.lengths
        columns = [source.times_s.round(6), lengths.prompt_tokens, lengths.output_tokens, lengths.length_class]
    else:
        columns = [
            column
            for file in map(source.prompt_files.get, sorted(source.prompt_files))
            if file
            for column in (file.prompt_tokens, file.output_tokens)
        ]
    classes = [(each.name, each.model, _content_of(each.prompts)) for each in source.classes]
    parts = [msgpack.encode(classes), *(column.astype("<f8").tobytes() for column in columns)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16] if columns else None


def _content_of(prompts: Prefixes | Texts | None) -> object:
    if isinstance(prompts, Texts):
        return [[(message.role, message.content) for message in prompt] for prompt in prompts.prompts]
    return prompts and (prompts.offsets, prompts.ids)


def _extra_body_digest(body: dict[str, Any]) -> str | None:
    """Of its keys and numbers. Its text may be a secret."""
    plain = sorted((key, value if isinstance(value, int | float) else None) for key, value in body.items())
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16] if body else None


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return found[1] if found else platform.processor()


def _target_settings(target: Target) -> dict[str, Any]:
    if not isinstance(target, ReferenceTarget):
        spec = target.spec  # a command's arguments and environment may hold keys, like its headers
        program = {"program": Path(str(spec.start.command[0])).name} if spec.start else {}
        return spec.settings | {"url": spec.url, "api": spec.without_ports().location.api, **program}
    models = {
        name: {
            **to_builtins(each.policy_arguments, enc_hook=repr),
            "mode": Path(each.mode).name,
            **to_builtins(each.common),
            **each.model_keys,
        }
        for name, each in target.setup.models.items()
    }
    if len(models) == 1:
        return {**models.popitem()[1], "cores": asdict(target.cores)}
    flat = {f"{name}.{key}": value for name, keys in models.items() for key, value in keys.items()}
    return {"queues": target.setup.queues, **flat, "cores": asdict(target.cores)}
