"""The reference server's settings, and the `MODE[:key=value,...]` text that gives them. Loads no model."""

import re
import sys
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from targets.keys import InputError, arguments_for, keys_of, parse_keys, unknown
from targets.models.options import MODELS
from targets.policies.base import Count, Milliseconds, Policy
from targets.policies.continuous import Continuous
from targets.policies.dynamic import Dynamic
from targets.policies.none import Unbatched
from targets.policies.static import Static

__all__ = ["MODES", "Deployment", "InputError", "Launch", "parse_deployment", "unknown"]

MODES: dict[str, Callable[..., Policy]] = {
    "none": Unbatched,
    "static": Static,
    "dynamic": Dynamic,
    "continuous": Continuous,
}


class CommonKeys(Struct, frozen=True):
    """The keys of every mode."""

    model: str = "tiny-decoder"
    device: str = "cpu"
    max_queue_size: Count = 10_000
    queue_timeout_ms: Milliseconds | None = None
    kv_blocks: Count | None = None
    block_size: Count = 16


class Deployment(Struct, frozen=True):
    """One model behind one mode, with every default filled in."""

    mode: str
    common: CommonKeys
    policy_keys: dict[str, Any]
    model_keys: dict[str, Any]

    def new_policy(self) -> Policy:
        constructor = MODES[self.mode]
        try:
            return constructor(**arguments_for(constructor, self.policy_keys))
        except ValueError as error:
            raise InputError(f"{self.mode}: {error}") from None


class Launch(Struct, frozen=True):
    """All that the server process is told."""

    deployment: Deployment
    host: str = "127.0.0.1"
    port: int = 0
    front_cpus: list[int] | None = None
    engine_cpus: list[int] | None = None
    exit_with_stdin: bool = False
    """Stop when standard input closes, which it does however the parent dies."""

    def command(self) -> list[str]:
        # -P keeps the current folder off the path, where a user's own `targets/` would shadow this one.
        return [sys.executable, "-P", "-m", "targets.server", msgspec.json.encode(self).decode()]


def parse_deployment(text: str, model: str | None = None, device: str | None = None) -> Deployment:
    """Read `MODE[:key=value,...]`. Its own keys beat `model` and `device`."""
    mode, _, settings = text.partition(":")
    if mode not in MODES:
        raise unknown("mode", mode, MODES)
    keys = {key: value for key, value in (("model", model), ("device", device)) if value} | parse_keys(settings)
    common = CommonKeys(**arguments_for(CommonKeys, keys))
    if common.model not in MODELS:
        raise unknown("model", common.model, MODELS)
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", common.device):
        raise unknown("device", common.device, ["auto", "cpu", "cuda", "mps"])
    policy, options = MODES[mode], MODELS[common.model]
    known = {*keys_of(CommonKeys), *keys_of(policy), *keys_of(options)}
    for key in keys:
        if key not in known:
            raise unknown(f"key for {mode} on {common.model}:", key, known)
    deployment = Deployment(mode, common, arguments_for(policy, keys), arguments_for(options, keys))
    deployment.new_policy()  # its constructor checks the keys against each other
    return deployment
