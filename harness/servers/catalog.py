"""The built-in metrics tables, one file for each server, and a user's own."""

from pathlib import Path

from msgspec.structs import replace

from harness.errors import InputError, unknown
from harness.servers.metrics_table import MetricsTable
from targets.settings import read_toml


def built_in_tables() -> dict[str, MetricsTable]:
    return {path.stem: read_toml(path, MetricsTable) for path in sorted(Path(__file__).parent.glob("*.toml"))}


def read_metrics_table(path: Path) -> MetricsTable:
    own = read_toml(path, MetricsTable)
    if not own.extends:
        if not own.fields:
            raise InputError(f"{path} defines no field: add a [fields] table")
        return replace(own, name=own.name or path.stem)
    if not (base := built_in_tables().get(own.extends)):
        raise InputError(f"{path}: {unknown('server to extend', own.extends, built_in_tables())}")
    changes = {key: value for key in ("name", "prefix", "significant_digits") if (value := getattr(own, key))}
    model_label = base.model_label if own.model_label is None else own.model_label
    return replace(base, **changes, model_label=model_label, fields=base.fields | own.fields)


def recognise(text: str, own: MetricsTable | None) -> MetricsTable | None:
    lines = text.splitlines()
    for table in [own] if own else built_in_tables().values():
        starts = (table.prefix, f"# TYPE {table.prefix}") if table.prefix else tuple(table.series_names())
        if any(line.startswith(starts) for line in lines):
            return table
    return None
