"""Predicts the effect of a finding's advice, from the run's own batch log or else from the queue model of its hold."""

import math
import shlex
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.comparison import TAIL
from harness.analysis.evidence import Evidence
from harness.analysis.findings.symptom import ms
from harness.analysis.findings.tail import OWN_WORK
from harness.analysis.steady import scaled_figure
from harness.analysis.summary import EvidenceByResult
from harness.errors import InputError
from harness.servers.catalog import server_named
from harness.settings import SETTINGS, flag_name
from harness.simulator.cost_model import fit
from harness.simulator.replay import Replay, replay
from harness.store.manifest import CostModel, Manifest, TargetInfo
from harness.store.summary import Finding, PredictedEffect, Summary
from targets.keys import keys_of
from targets.settings import MODES, CommonKeys, Deployment, default_keys

Changes = dict[str, int | float]
MAX_ERROR = 0.25
"""The simulator must reproduce the measured figure this closely."""
MIN_GAIN = 0.1
"""It must predict a gain of at least this fraction."""
LIMIT_FACTORS = (2, 4, 8)
SPARE = 1.2
SIZE_KEYS = ("max_batch_size", "max_num_seqs")
FACTORS: dict[str, dict[str, float]] = {
    "fill_wait": {"max_wait_ms": 0, "batch_size": 0.25},
    "busy_wait": dict.fromkeys(SIZE_KEYS, 2),
    "paused": {"kv_blocks": 2},
}
"""By the part of the latency, the settings that the advice names, each with the factor by which to change it."""
PART_OF = {
    "needless_wait": "fill_wait",
    "batches_at_cap": "busy_wait",
    "slow_recovery": "busy_wait",
    "kv_pressure": "paused",
}
WAITS_FOR_A_SLOT = ("busy_wait", "queue", "to_first_token")
TRAFFIC_KEYS = ("arrivals", "burstiness", "prompts", "tokenizer", "columns", "trace_unit")
TRAFFIC_FLAGS = {flag_name(key) for key, setting in SETTINGS.items() if setting.is_workload or key in TRAFFIC_KEYS}


def add_predictions(summary: Summary, manifest: Manifest, evidence: EvidenceByResult) -> None:
    """Add a prediction to the first finding of each result that has one. It takes an open loop."""
    targets = {each.label: each for each in manifest.targets}
    for result in summary.results:
        target = targets[result.target]
        own = evidence[result.target, result.profile]
        if any(each.info.patience or each.info.tenants for each in own.rounds):
            continue  # Neither model knows of hang-ups, and a folder does not hold the tenants' priorities.
        findings = [each for each in summary.findings if (each.target, each.profile) == (result.target, result.profile)]
        if target.settings.get("mode") in MODES and target.modes and result.tail_ms and result.loop == "open":
            for finding in findings:
                changes = _changes(finding, target)
                if changes and result.inputs_per_request == 1:
                    _predict(finding, changes, target, own, manifest)
                    break
        elif not target.modes and result.tail_ms:
            setting = server_named(result.server).batch_size_setting
            for finding in findings:
                if finding.code == "unbatched_queue" or _wait_of(finding) in WAITS_FOR_A_SLOT:
                    _predict_a_higher_limit(finding, setting, own, manifest)
                    break


def _predict_a_higher_limit(finding: Finding, setting: str, evidence: Evidence, manifest: Manifest) -> None:
    """The limit is doubled until the model keeps up. Its figure is scaled to what the hold measured."""
    hold = evidence.rounds[0]
    fit = hold.queue_fit
    if not fit or math.isinf(fit.model.slots):
        return
    models = (fit.model.with_slots(factor * each.slots for each in fit.model.replicas) for factor in LIMIT_FACTORS)
    model = next((each for each in models if each.peak_rps(fit.conversations) > SPARE * fit.rate_rps), None)
    if not model:
        return
    predicted_ms = scaled_figure(TAIL, hold, fit.run(model, fit.rate_rps))
    measured_ms = _tail_ms(evidence.succeeded.latency_ms)
    if not predicted_ms <= (1 - MIN_GAIN) * measured_ms:
        return
    flags = [*_traffic_flags(manifest.arguments, finding.profile), "--rate", f"{fit.rate_rps:.4g}"]
    effect = PredictedEffect(
        settings={setting: int(model.slots)},
        metric=str(TAIL),
        measured_ms=measured_ms,
        predicted_ms=predicted_ms,
        extrapolated=True,
        command=shlex.join(["bench", "run", "URL", *flags]) + f"  # with {setting} at {model.slots:.0f}",
    )
    _attach(finding, effect, f"a limit of {model.slots:.0f}")


def _wait_of(finding: Finding) -> str:
    """The part of the latency, other than the work itself, that the finding is about."""
    if finding.code != "largest_part":
        return PART_OF.get(finding.code, "")
    parts = sorted(finding.evidence.keys() - {f"{each}_ms" for each in OWN_WORK})
    return max(parts, key=finding.evidence.__getitem__, default="").removesuffix("_ms")


def _changes(finding: Finding, target: TargetInfo) -> Changes:
    changes: Changes = {}
    for key, factor in FACTORS.get(_wait_of(finding), {}).items():
        value = target.settings.get(key)
        if isinstance(value, int | float) and value and key in finding.advice:
            changes[key] = math.ceil(value * factor)
    return changes


def _predict(finding: Finding, changes: Changes, target: TargetInfo, evidence: Evidence, manifest: Manifest) -> None:
    """A replay keeps the due times and computes whole prompts, so it is not for sessions or cached prefixes."""
    trial = evidence.rounds[0]
    if trial.records.turn.notna().any() or trial.records.cached_tokens.gt(0).any():
        return
    try:
        cost = fit(evidence.rounds, needs_sizes=False)
        before = _replay(target.settings, cost, evidence)
        after = _replay(target.settings | changes, cost, evidence)
    except InputError:
        return
    if before.latency_ms.empty:
        return
    live_ms = trial.requests.latency_ms.where(trial.requests.ok, np.inf)[before.latency_ms.index]
    replayed_ms, before_ms, after_ms = map(_tail_ms, (live_ms, before.latency_ms, after.latency_ms))
    if not (abs(before_ms / replayed_ms - 1) <= MAX_ERROR and after_ms <= (1 - MIN_GAIN) * before_ms):
        return
    sizes = evidence.batches.slots.nunique() if evidence.batches is not None else 0
    measured_ms = _tail_ms(evidence.succeeded.latency_ms)
    effect = PredictedEffect(
        settings=changes,
        metric=str(TAIL),
        measured_ms=measured_ms,
        predicted_ms=measured_ms * after_ms / before_ms,
        extrapolated=after.is_extrapolated or sizes < 2,
        command=_command(target, changes, finding.profile, trial.info.rate_rps, manifest),
    )
    _attach(finding, effect, _as_keys(changes))


def _attach(finding: Finding, effect: PredictedEffect, change: str) -> None:
    caveat = ", with batch sizes that this run did not time" if effect.extrapolated else ""
    figures = f"from {ms(effect.measured_ms)} to {ms(effect.predicted_ms)}"
    sentence = f" In simulation, {change} takes {TAIL} {figures}{caveat}."
    finding.prediction = effect
    finding.advice += sentence
    finding.message += sentence


def _tail_ms(latency_ms: "pd.Series[float]") -> float:
    return float(np.quantile(latency_ms, 0.95, method="inverted_cdf"))


def _replay(settings: Mapping[str, Any], cost: CostModel, evidence: Evidence) -> Replay:
    """Only a built-in policy is ever made from stored settings, so a results folder cannot run code."""
    mode = settings["mode"]
    common = CommonKeys(**{key: settings[key] for key in CommonKeys.__struct_fields__ if key in settings})
    values = {key: settings.get(key, []) for key in keys_of(MODES[mode])}
    policy_keys = {key: _as_text(value) for key, value in values.items() if value not in ([], ())}
    return replay(Deployment(mode, common, policy_keys, {}), cost, evidence.rounds[0])


def _command(target: TargetInfo, changes: Changes, profile: str, rate_rps: float | None, manifest: Manifest) -> str:
    mode = target.settings["mode"]
    defaults = default_keys(mode, target.settings.get("model", ""))
    own = {
        key: value
        for key, value in target.settings.items()
        if key in defaults and _as_text(value) != _as_text(defaults[key])
    }
    now = f"{mode}:{_as_keys(own)}".removesuffix(":")
    advised = f"{mode}:{_as_keys(own | changes)}".removesuffix(":")
    flags = list(_traffic_flags(manifest.arguments, profile))
    return shlex.join(["bench", "compare", f"now={now}", f"advised={advised}", *flags, "--rate", f"{rate_rps:.4g}"])


def _traffic_flags(arguments: list[str], profile: str) -> Iterator[str]:
    """The run's flags that shape its traffic, apart from the rate."""
    pairs = list(pairwise([*arguments, "--"]))
    files = [
        value for flag, value in pairs if flag == "--profile" and value.rpartition("/")[2].startswith(f"{profile}.")
    ]
    yield from ("-p", next(iter(files), profile))
    for flag, value in pairs:
        if flag.replace("--no-", "--") in TRAFFIC_FLAGS:
            yield flag
            if not value.startswith("--"):
                yield value


def _as_keys(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={_as_text(value)}" for key, value in settings.items())


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
