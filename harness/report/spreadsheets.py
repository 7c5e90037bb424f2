"""The summary's tables as CSV."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from msgspec import to_builtins

from harness.report.text import printable, setting_text
from harness.store.summary import Summary

FORMULA_STARTS = tuple("=+-@＝＋－＠")  # noqa: RUF001
TABLES = ("results", "comparisons", "checks", "curves", "findings", "capacity", "sweep")
INNER_TABLES = {
    "groups": ("results", "groups"),
    "spikes": ("results", "spikes"),
    "replicas": ("results", "replicas"),
    "curve": ("capacity", "curve"),
    "cost_points": ("curves", "points"),
}
NESTED = (
    *INNER_TABLES,
    "points",
    "size_counts",
    "error_samples",
    "step_ms",
    "slowed_by",
    "tenants",
    "absences",
    "traits",
    "examples",
)


def render(summary: Summary) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and content of each table that has rows."""
    plain = to_builtins(summary)
    tables = {name: plain[name] for name in TABLES}
    for name, (parent, field) in INNER_TABLES.items():
        tables[name] = [
            {key: row[key] for key in ("target", "profile")} | each for row in plain[parent] for each in row[field]
        ]
    tables["curve_tenants"] = [
        {key: row[key] for key in ("target", "profile", "stage", "rate_rps")} | each
        for row in tables["curve"]
        for each in row["tenants"]
    ]
    tables["slowed_by"] = [
        {"target": row["target"], "profile": row["profile"], "victim": row["name"]} | each
        for row in tables["groups"]
        for each in row["slowed_by"] or ()
    ]
    tables["absences"] = [
        {"target": row["target"], "profile": row["profile"], "replica": row["name"]} | each
        for row in tables["replicas"]
        for each in row["absences"]
    ]
    for name, rows in tables.items():
        if rows:
            frame = pd.DataFrame([dict(_cells(row)) for row in rows], dtype=object).dropna(axis=1, how="all")
            # The byte order mark tells Excel that the file is UTF-8.
            yield f"{name}.csv", frame.to_csv(index=False).encode("utf-8-sig")


def _cells(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in row.items():
        if key in NESTED and prefix in ("", "batches.", "timing.", "replies."):
            continue
        name = prefix + printable(str(key)).replace(";", " ")
        if isinstance(value, dict):
            yield from _cells(value, f"{name}.")
        elif name == "problems":
            yield name, " ".join(problem["code"] for problem in value)
        elif name == "missed" and isinstance(value, list):
            yield name, _as_text(" ".join(each["rule"] for each in value))
        elif prefix.endswith("changed_settings."):
            yield name, _as_text(" to ".join(map(setting_text, value)))
        else:
            yield name, _as_text(value) if isinstance(value, str) else value


def _as_text(text: str) -> str:
    """Keep a spreadsheet from reading the text as a formula, also after a semicolon: some locales split cells there."""
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(FORMULA_STARTS) else part for part in printable(text).split(";")
    )
