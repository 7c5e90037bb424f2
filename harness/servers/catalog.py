"""The built-in descriptions of servers, and a user's own metrics table."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from harness.errors import InputError, unknown
from harness.servers.metrics_table import MetricsTable
from targets.settings import read_toml

DEFAULT_METRICS_PATH = "/metrics"


class Flags(Struct, frozen=True, forbid_unknown_fields=True):
    """Each spelling of the flags that govern a server's batching."""

    batch_limit: list[str] = []
    token_budget: list[str] = []
    divided_context: list[str] = []
    """The tokens of context that it divides evenly among its slots."""


class CacheSize(Struct, frozen=True, forbid_unknown_fields=True):
    """The tokens in the KV cache are the value of this series, multiplied by each of these labels of it."""

    series: str
    labels: list[str] = []


class KnownServer(MetricsTable, frozen=True):
    """One of the TOML files in this package: a metrics table, and what else is known of the server."""

    api: str | None = None
    metrics_path: str = DEFAULT_METRICS_PATH
    """Where to look for metrics when a target speaks `api`. With no `api`, it is tried after the usual path."""
    has_batch_log: bool = False
    """Its log says more than its metrics, so those are scraped only if the user names them."""
    owned_by: str | None = None
    """The owner that it gives each model in its list of models."""
    continuous_batching: bool = False
    """Such a server never waits for a batch to fill, so a persistent queue means that it has reached a limit."""
    batch_size_setting: str = "its largest batch size"
    scrape_gap_s: float = 0
    """Once a client has left, its scrapes are this far apart, since closer ones would keep it from noticing."""
    flags: Flags = Flags()
    kv_tokens: CacheSize | None = None
    advice: dict[str, str] = field(default_factory=dict)
    """What to change, by the code of a finding."""

    @property
    def table(self) -> MetricsTable:
        """The part that is stored with each trial."""
        return MetricsTable(**{name: getattr(self, name) for name in MetricsTable.__struct_fields__})


@cache
def known_servers() -> Mapping[str, KnownServer]:
    return {path.stem: read_toml(path, KnownServer) for path in sorted(Path(__file__).parent.glob("*.toml"))}


def server_named(name: str | None) -> KnownServer:
    """Look up a server by the name that reports show. An unknown server gets the defaults."""
    return next((server for server in known_servers().values() if server.name == name), KnownServer())


def server_name_from(api: str | None, owned_by: object) -> str | None:
    """Recognise a server without its metrics, by an API that only it speaks or by its list of models."""
    for server in known_servers().values():
        if (api and server.api == api) or (owned_by and server.owned_by == owned_by):
            return server.name
    return None


def usual_metrics_paths(root: str, api: str | None) -> list[str]:
    """Where to look for the metrics of a server whose routes are under `root`, in order."""
    servers = known_servers().values()
    own = [each.metrics_path for each in servers if api and each.api == api]
    paths = own or [DEFAULT_METRICS_PATH, *(each.metrics_path for each in servers if not each.api)]
    return list(dict.fromkeys(start + path for path in paths for start in (root.rstrip("/"), "")))


def built_in_tables() -> dict[str, MetricsTable]:
    return {stem: server.table for stem, server in known_servers().items()}


def read_metrics_table(path: Path) -> MetricsTable:
    own = read_toml(path, MetricsTable)
    if not own.extends:
        if not (own.fields or own.occupancy):
            raise InputError(f"{path} defines no field: add a [fields] table")
        return replace(own, name=own.name or path.stem)
    base = built_in_tables().get(own.extends)
    if not base:
        raise InputError(f"{path}: {unknown('server to extend', own.extends, built_in_tables())}")
    keys = ("name", "prefix", "rank_labels", "significant_digits", "whole_replies_only", "occupancy")
    changes = {key: getattr(own, key) for key in keys if getattr(own, key)}
    model_label = base.model_label if own.model_label is None else own.model_label
    return replace(base, **changes, model_label=model_label, fields=base.fields | own.fields)


def recognise(text: str, own: MetricsTable | None) -> MetricsTable | None:
    """Find the table that fits this Prometheus text. If the user gave their `own` table, only that one is tried."""
    lines = text.splitlines()
    for table in [own] if own else built_in_tables().values():
        starts = (table.prefix, f"# TYPE {table.prefix}") if table.prefix else tuple(table.series_names())
        if any(line.startswith(starts) for line in lines):
            return table
    return None
