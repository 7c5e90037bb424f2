"""Reads the files of format 1 as those of format 2. The files themselves are never rewritten."""

from typing import Any

import msgspec
from msgspec import Struct

LOOKS_AT_AN_SLO = [2, 5, 8, 12, 20]


class _Rules(Struct):
    slos: list[str] = []
    tolerances: list[str] = []
    dropped: dict[str, str] = {}


class _Question(Struct):
    """In format 1, the question held the design as well."""

    rules: dict[str, _Rules] = {}
    looks: list[int] = []
    finds_rate: bool = False
    design: str | None = None
    is_adaptive: bool = False
    budget_s: float | None = None
    runs_in_blocks: bool = False


def manifest_in_format_2(manifest: dict[str, Any]) -> dict[str, Any]:
    old = msgspec.convert(manifest.get("question", {}), _Question)
    slos = {profile: rules.slos for profile, rules in old.rules.items()}
    tolerances = {profile: rules.tolerances for profile, rules in old.rules.items() if rules.tolerances}
    has_budget = old.is_adaptive and bool(old.budget_s)
    is_about_slos = has_budget and any(slos.values()) and not (tolerances or old.finds_rate)
    if old.design in ("fresh", None):
        order = "fresh"
    elif old.runs_in_blocks:
        order = "one_at_a_time"
    else:
        order = "together"
    design = {
        "order": order,
        "looks": LOOKS_AT_AN_SLO if is_about_slos else old.looks or [1],
        "limit": "budget" if has_budget else "rounds",
        "budget_s": old.budget_s,
        "tolerances": tolerances,
        "not_gated": {rule: cause for rules in old.rules.values() for rule, cause in rules.dropped.items()},
    }
    stopped_by = manifest.get("stopped_by") or (None if manifest.get("ended_early") else "rounds")
    question = manifest.get("question", {}) | {"slos": slos}
    return manifest | {"format": 2, "question": question, "design": design, "stopped_by": stopped_by}


def trial_in_format_2(info: dict[str, Any]) -> dict[str, Any]:
    """The earliest trials have a kind and no role. A probe with a round number was a saturating trial."""
    roles = {"round": "measured", "search": "search", "probe": "saturating" if info.get("round") else "probe"}
    return {"role": roles.get(str(info.get("kind"))), **info}
