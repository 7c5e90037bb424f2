"""A study's part of the manifest. It leaves out the values of headers and of the extra body, which may be secrets."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Raw, msgpack, to_builtins
from msgspec.structs import replace

from harness.endpoints.target import Target
from harness.settings import WORKLOAD_KEYS, Plan
from harness.store.manifest import Manifest, ProfileInfo, Question, TargetInfo
from harness.traffic.mix import Member, Mix
from harness.traffic.profile import Profile, RowProfile
from harness.traffic.rows import Bodies, Checks, PromptSource, Sessions, Texts
from harness.traffic.trace import Trace
from harness.traffic.workload import Workload

_recorded_fields = msgpack.Decoder(list[Raw]).decode


def new_manifest(plan: Plan, targets: Sequence[Target], question: Question, remarks: Sequence[str] = ()) -> Manifest:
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
        remarks=list(remarks),
    )


def target_infos(targets: Sequence[Target], plan: Plan) -> list[TargetInfo]:
    return [replace(target.info, cost_per_hour=plan.cost_per_hour) for target in targets]


def profile_info(workload: Workload, plan: Plan) -> ProfileInfo:
    """Everything that defines the workload, so that the workloads of two runs can be compared."""
    source = workload.source
    settings = _source_settings(source) | {
        "rate": workload.rate_rps,
        "concurrency": workload.concurrency,
        **to_builtins(workload.timing),
        "timeout_s": workload.timeout_s,
        **{key: plan.value_of(key) for key in WORKLOAD_KEYS},
        "exact_lengths": bool(plan.tokenizer),
        "extra_body_digest": _extra_body_hash(plan.extra_body),
    }
    if isinstance(source, Mix):
        settings["tenants"] = list(map(_tenant_settings, source.members))
    return ProfileInfo(name=workload.name, settings=settings)


def _source_settings(source: Profile | Trace) -> dict[str, Any]:
    settings: dict[str, Any] = {} if isinstance(source, Trace) else to_builtins(source.settings)
    settings.pop("tenants", None)
    settings["description"] = source.description
    settings["own_turns"] = settings.pop("turns", None)  # The key `turns` is the flag's.
    settings["file_digest"] = _file_hash(source)
    if isinstance(source, Trace) and source.as_logged:
        settings["spread_within_ticks"] = True
    return settings


def _tenant_settings(member: Member) -> dict[str, Any]:
    tenant = member.tenant
    return _source_settings(member.source) | {
        "name": tenant.name,
        "rate": member.rate_rps,
        "throttled": tenant.throttled,
        "header_names": sorted(tenant.headers),
        "extra_body_digest": _extra_body_hash(tenant.extra_body),
    }


def _file_hash(source: Profile | Trace) -> str | None:
    """Hash a trace's rows, or a profile's own prompts. Stored baselines hold this hash, so it can never change."""
    if isinstance(source, Trace):
        source = source.as_logged or source
        rows = source.lengths
        columns = [source.times_s.round(6), rows.prompt_tokens, rows.output_tokens, rows.length_class]
    elif isinstance(source, RowProfile):
        columns = [source.rows.prompt_tokens, source.rows.output_tokens, source.rows.length_class]
    else:
        files = [source.prompt_files[name] for name in sorted(source.prompt_files)]
        columns = [column for file in files for column in (file.prompt_tokens, file.output_tokens)]
    if not columns:
        return None
    # What is hashed first is the MessagePack of a list of (name, model, content), which may be too large to hold.
    digest = hashlib.sha256(_array_header(len(source.own_classes)))
    for each in source.own_classes:
        digest.update(_array_header(3) + msgpack.encode(each.name) + msgpack.encode(each.model))
        for piece in _content_of(each.prompts):
            digest.update(piece)
    if source.sessions:
        digest.update(msgpack.encode([source.sessions.sha256, source.sessions.sessions.pause_scale]))
    for column in columns:
        digest.update(column.astype("<f8").tobytes())
    return digest.hexdigest()[:16]


def _content_of(prompts: PromptSource | None) -> Iterator[bytes | Raw]:
    if isinstance(prompts, Texts):
        # It is the list of prompts or, for conversations, a pair of that and the list of their later questions.
        assert prompts.spool
        if prompts.has_follow_ups:
            yield _array_header(2)
        for field in range(2 if prompts.has_follow_ups else 1):
            yield _array_header(prompts.spool.count)
            yield from (_recorded_fields(record)[field] for record in prompts.spool.records())
    elif isinstance(prompts, Bodies):
        yield msgpack.encode(prompts.sha256)
    elif not isinstance(prompts, Sessions | Checks):
        yield msgpack.encode(prompts and (prompts.offsets, prompts.ids))


def _array_header(length: int) -> bytes:
    """Each nil is one byte."""
    return msgpack.encode([None] * length)[:-length]


def _extra_body_hash(body: Mapping[str, Any]) -> str | None:
    """Hash the keys and numbers only, since the strings may be secrets."""
    plain = sorted((key, value if isinstance(value, int | float) else None) for key, value in body.items())
    return hashlib.sha256(repr(plain).encode()).hexdigest()[:16] if body else None
