"""A study's part of the manifest. It leaves out the values of headers and of the extra body, which may be secrets."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import msgpack, to_builtins
from msgspec.structs import replace

from harness.endpoints.target import Target
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.records import Manifest, ProfileInfo, Question, TargetInfo
from harness.traffic.profile import Profile, RowProfile
from harness.traffic.rows import Bodies, PromptSource, Texts
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload


def new_manifest(plan: Plan, targets: Sequence[Target], question: Question) -> Manifest:
    """The runner adds the command, time and machine. The study adds each profile once its rate is settled."""
    keys = ("rate_rps", "load", "concurrency", "duration_s", "requests", "rounds", "seed", "tokenizer")
    settings = {key: getattr(plan, key) for key in (*keys, "arrivals", "burstiness", "model", "device")}
    settings["lengths"] = {key: getattr(plan, key) for key in ("prompt_tokens", "output_tokens", "length_scale")}
    settings |= {"header_names": sorted(plan.headers), "extra_body_keys": sorted(plan.extra_body)}
    return Manifest(
        command="",
        created="",
        targets=target_infos(targets, plan),
        profiles=[],
        question=question,
        settings=settings,
        versions={},
        machine={},
    )


def target_infos(targets: Sequence[Target], plan: Plan) -> list[TargetInfo]:
    return [replace(target.info, cost_per_hour=plan.cost_per_hour) for target in targets]


def profile_info(workload: Workload, plan: Plan) -> ProfileInfo:
    """Everything that defines the workload, so that the workloads of two runs can be compared."""
    source = workload.source
    settings = {} if isinstance(source, Trace) else to_builtins(source.settings)
    settings["description"] = source.description
    settings["own_turns"] = settings.pop("turns", None)  # The key `turns` is the flag's.
    settings |= {
        "rate": workload.rate_rps,
        "concurrency": workload.concurrency,
        **to_builtins(workload.timing),
        "timeout_s": plan.timeout_s,
        **{key: plan.value_of(key) for key in WORKLOAD_KEYS},
        "exact_lengths": bool(plan.tokenizer),
        "file_digest": _file_hash(source),
        "extra_body_digest": _extra_body_hash(plan.extra_body),
    }
    return ProfileInfo(name=workload.name, settings=settings)


def _file_hash(source: Profile | Trace) -> str | None:
    """Hash a trace's rows, or a profile's own prompts. Stored baselines hold this hash, so it can never change."""
    if isinstance(source, Trace | RowProfile):
        lengths, times = (source.lengths, [source.times_s.round(6)]) if isinstance(source, Trace) else (source.rows, [])
        columns = [*times, lengths.prompt_tokens, lengths.output_tokens, lengths.length_class]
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


def _content_of(prompts: PromptSource | None) -> object:
    if isinstance(prompts, Texts):
        messages = [[(message.role, message.content) for message in prompt] for prompt in prompts.prompts]
        return (messages, prompts.follow_ups) if prompts.follow_ups else messages
    if isinstance(prompts, Bodies):
        return prompts.sha256
    return prompts and (prompts.offsets, prompts.ids)


def _extra_body_hash(body: Mapping[str, Any]) -> str | None:
    """Hash the keys and numbers only, since the strings may be secrets."""
    plain = sorted((key, value if isinstance(value, int | float) else None) for key, value in body.items())
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16] if body else None
