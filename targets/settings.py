"""The reference server's settings, and parsers for target strings and setup files. This module loads no model."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from targets.keys import InputError, arguments_for, keys_of, parse_keys, path_from, unknown
from targets.models.options import BUILT_IN, DecoderOptions, SyntheticOptions, options_of
from targets.modes import MODES, policy_class, split_mode
from targets.policies.base import Count, Milliseconds, Policy
from targets.scheduling.scheduler import Scheduler
from targets.scheduling.work import ModelTraits
from targets.toml_file import read_toml

__all__ = [
    "BUILT_IN",
    "MODES",
    "Deployment",
    "InputError",
    "Launch",
    "Setup",
    "parse_keys",
    "parse_setup",
    "path_from",
    "read_toml",
    "unknown",
]

Queues = Literal["shared", "per-model", "pools"]


class CommonKeys(Struct, frozen=True):
    """The settings that every mode accepts."""

    model: str = "tiny-decoder"
    device: str = "cpu"
    max_queue_size: Count = 10_000
    queue_timeout_ms: Milliseconds | None = None
    """As in Triton, 0 means no limit."""
    kv_blocks: Count | None = None
    block_size: Count = 16
    scheduling_policy: Literal["priority", "fcfs"] = "priority"
    """With `fcfs`, the `priority` of a request is ignored."""


class Deployment(Struct, frozen=True):
    """One model, together with the batching mode that serves it."""

    mode: str
    common: CommonKeys
    policy_keys: dict[str, str]
    """The policy's settings as the user typed them, because a custom policy may take values that JSON cannot carry."""
    model_keys: dict[str, Any]

    @property
    def policy_arguments(self) -> dict[str, Any]:
        return arguments_for(policy_class(self.mode), self.policy_keys)

    def new_policy(self) -> Policy:
        try:
            policy = policy_class(self.mode)(**self.policy_arguments)
        except Exception as error:
            raise InputError(f"{self.mode}: {error}") from None
        size = getattr(policy, "max_batch_size", None)
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{self.mode} must set max_batch_size, to 1 or more")
        return policy

    def new_scheduler(self, traits: ModelTraits) -> Scheduler:
        common = self.common
        limits = common.block_size, common.max_queue_size, common.queue_timeout_ms
        return Scheduler(self.new_policy(), traits, *limits, honours_priority=common.scheduling_policy == "priority")


class Setup(Struct, frozen=True):
    """Everything that one server serves. `models` is keyed by the model names that requests use."""

    models: dict[str, Deployment]
    queues: Queues = "per-model"

    @property
    def computes(self) -> bool:
        """Whether any model does real computation. Synthetic models only sleep."""
        return any(not issubclass(options_of(each.common.model), SyntheticOptions) for each in self.models.values())

    @property
    def may_not_load(self) -> bool:
        """Whether a model or device might be missing, which can be found out only by starting the server."""
        return any(each.common.model not in BUILT_IN or each.common.device != "cpu" for each in self.models.values())

    @property
    def workers(self) -> list[list[str]]:
        """The names of the models that each engine process runs."""
        return [[name] for name in self.models] if self.queues == "pools" else [list(self.models)]


class Launch(Struct, frozen=True):
    """The complete configuration of a server process, which is passed to it as JSON on the command line."""

    setup: Setup
    host: str = "127.0.0.1"
    port: int = 0
    front_cpus: list[int] | None = None
    engine_cpus: list[int] | None = None
    exit_with_stdin: bool = False
    """Whether to exit when standard input closes. That happens whenever the parent process dies, even if it is
    killed."""

    def command(self, module: str = "targets.server") -> list[str]:
        # -P keeps the current folder off the path, where a user's own `targets/` would shadow this one.
        return [sys.executable, "-P", "-m", module, msgspec.json.encode(self).decode()]


class _SetupFile(Struct, forbid_unknown_fields=True):
    models: Annotated[dict[str, str], Meta(min_length=1, max_length=32)]
    queues: str = "per-model"


def parse_setup(text: str, model: str | None = None, device: str | None = None) -> Setup:
    """Parse `MODE[:key=value,...]` or `FILE.toml[:key=value,...]`.

    The `model` and `device` arguments are defaults: keys in the text or in the file override them.
    """
    flags = {key: value for key, value in (("model", model), ("device", device)) if value}
    name, _, rest = text.partition(":")
    if not name.lower().endswith(".toml"):
        deployment = _parse_deployment(text, Path(), flags, {})
        return Setup({deployment.common.model: deployment})
    path = path_from(name)
    file = read_toml(path, _SetupFile)
    keys = parse_keys(rest)
    queues = keys.pop("queues", file.queues)
    if queues not in get_args(Queues):
        raise unknown("value for queues", queues, get_args(Queues))
    overrides: dict[str, dict[str, str]] = {served: {} for served in file.models}
    for key, value in keys.items():
        served, _, model_key = key.rpartition(".")
        if served not in overrides:
            names = ", ".join(overrides)
            raise InputError(f"{key} is not a key of {name}: set queues, or MODEL.key for one of {names}")
        overrides[served][model_key] = value
    models = {
        served: _parse_deployment(file.models[served], path.parent, flags, overrides[served]) for served in overrides
    }
    return Setup(models, msgspec.convert(queues, Queues))


def default_keys(mode: str, model: str) -> dict[str, object]:
    """The default of each key of a built-in mode. No file is read, so an unknown model counts as a decoder."""
    kinds = CommonKeys, BUILT_IN.get(model, DecoderOptions), MODES[mode]
    return {key: each.default for kind in kinds for key, each in keys_of(kind).items()}


def _parse_deployment(text: str, folder: Path, defaults: Mapping[str, str], overrides: Mapping[str, str]) -> Deployment:
    mode, rest = split_mode(text, folder)
    policy = policy_class(mode)
    keys = {**defaults, **parse_keys(rest), **overrides}
    common = CommonKeys(**arguments_for(CommonKeys, keys))
    options = options_of(common.model)
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", common.device):
        raise unknown("device", common.device, ["auto", "cpu", "cuda", "mps"])
    known = {*keys_of(CommonKeys), *keys_of(policy), *keys_of(options)}
    for key in keys:
        if key not in known:
            raise unknown(f"key for {mode} on {common.model}:", key, known)
    policy_keys = {key: value for key, value in keys.items() if key in keys_of(policy)}
    deployment = Deployment(mode, common, policy_keys, arguments_for(options, keys))
    deployment.new_policy()  # The policy's constructor checks that its settings are consistent.
    return deployment
