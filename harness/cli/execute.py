"""From a command's targets and settings to its outcome. The command line and the Python API both come through here."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.apis.secrets import without_secrets
from harness.cli.commands import COMMANDS, Command
from harness.cli.config import read_config
from harness.errors import DefaultLengths, InputError
from harness.plan.criteria import with_rule_on_replies, with_tenant_rules
from harness.runner.loop import run_live
from harness.runner.progress import Progress
from harness.settings import SETTINGS, Plan, checked, flag_name, overridden_by
from harness.store.outcome import Outcome
from harness.values import in_series


def execute(
    command: Command,
    targets: Sequence[str],
    given: Mapping[str, object],
    config: Path | None,
    out: Path | None,
    progress: Progress,
) -> Outcome:
    settings = checked(given, command.lists)
    for key in settings:
        if key not in command.settings:
            owners = in_series(each.name for each in COMMANDS if key in each.settings and key not in each.refused)
            raise InputError(f"{flag_name(key)} is for {owners}, and not for {command.name}")
    if config:
        named, defaults = read_config(config, command)
        overridden = overridden_by(frozenset(settings))
        targets = targets or named
        settings = {key: each for key, each in defaults.items() if key not in overridden} | settings
    targets = targets or command.default_targets
    if not targets or (command.targets and len(targets) != len(command.targets)):
        wanted = " and ".join(f"a {name}" for name in command.targets) if command.targets else "one or more targets"
        cause = f"bench {command.name} takes {wanted}, and was given {len(targets)}"
        raise InputError(f"{cause}: give them as arguments, or as `targets` in --config")
    axes = {key: each for key, each in settings.items() if key in command.lists and each}
    plan = Plan.of(**{key: each for key, each in settings.items() if key not in command.lists})
    if "slo" in command.settings:
        plan = with_rule_on_replies(with_tenant_rules(plan))
    study = command.study_class.prepare(targets, replace(plan, axes=axes), progress)
    flags = _as_arguments(settings | {key: ",".join(map(_as_text, each)) for key, each in axes.items()})
    live_targets = study.requirements.targets if study.requirements else ()
    secrets = [secret for target in live_targets for secret in target.spec.secrets()]
    arguments = [without_secrets(each, secrets) for each in (*targets, *flags)]
    try:
        return run_live(study, [command.name, *arguments], out, progress)
    except DefaultLengths as error:
        advice = "Give --prompt-tokens and --output-tokens, or a profile from `bench profiles`, as in"
        example = shlex.join(["bench", command.name, *arguments, "-p", "assistant"])
        raise InputError(f"{error}. {advice}: {example}") from None


def _as_arguments(settings: Mapping[str, Any]) -> list[str]:
    """The flags that would repeat these settings, with `...` in place of anything that may be a secret."""
    arguments = []
    for key, value in settings.items():
        if isinstance(value, bool):
            arguments.append(flag_name(key if value else f"no_{key}"))
            continue
        for each in value if isinstance(value, list) else [value]:
            is_secret = SETTINGS[key].is_secret or (key in ("metrics_url", "batch_log") and {*"@?#"} & {*each})
            arguments += [flag_name(key), "..." if is_secret else _as_text(each)]
    return arguments


def _as_text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
