"""Finds a server's Prometheus metrics, and scrapes them during a trial."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from time import time
from typing import NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from harness.endpoints.background import Readers
from harness.endpoints.client import ControlClient
from harness.errors import InputError, NoResponse
from harness.servers.catalog import built_in_tables, recognise, server_named
from harness.servers.metrics_table import SIZE_COUNT, SIZE_NS, MetricsTable, Selector
from harness.servers.triton_statistics import ModelConfig, Sample, Statistics
from harness.store.records import MetricSample, Scrapes

TIMEOUT_S = 5
MEMORY_SERIES = "process_resident_memory_bytes"


class Held(NamedTuple):
    requests: float
    """Those that are running or waiting."""
    refresh: float | None
    """If only a step refreshes that count, a value that changes whenever one does."""


class Metrics(NamedTuple):
    table: MetricsTable
    urls: list[str]
    statistics_paths: list[str]
    names: Sequence[str] = ()
    """If the URLs are those of replicas, the name of each."""

    def kv_tokens(self, client: ControlClient) -> int | None:
        """The size of the KV cache, if the server tells that. Of several replicas, it is the first one's."""
        size = server_named(self.table.name).kv_tokens
        if not size or not self.urls:
            return None
        try:
            _, labels, value = parse_samples(metrics_text(client, self.urls[0]) or "", {size.series})[0]
            return round(value * math.prod(int(labels[name]) for name in size.labels)) or None
        except (ValueError, LookupError, OverflowError):
            return None

    def held_requests(self, client: ControlClient) -> Held | None:
        """What all the replicas hold now, if each of them tells that."""
        occupancy = self.table.occupancy
        if not (occupancy and self.urls):
            return None
        samples = []
        for url in self.urls:
            try:
                own = parse_samples(metrics_text(client, url) or "", occupancy.series_names())
            except (ValueError, IndexError):
                return None
            if not _values(own, occupancy.running):
                return None
            samples += own
        requests = sum(_values(samples, occupancy.running)) + sum(_values(samples, occupancy.waiting))
        return Held(requests, sum(_values(samples, occupancy.refreshed_with)) if occupancy.refreshed_with else None)


def _values(samples: Sequence[Sample], series: str | None) -> list[float]:
    if not series:
        return []
    selector = Selector(series)
    return [value for name, labels, value in samples if selector.matches(name, labels) and math.isfinite(value)]


def find_metrics(
    client: ControlClient,
    given: Sequence[str],
    guesses: Sequence[str],
    statistics_paths: Sequence[str],
    own: MetricsTable | None,
) -> Metrics | None:
    """Every URL in `given` must work. If none was given, the first of `guesses` that works is used."""
    tables = {url: _require_metrics(client, url, own) for url in given}
    for url in guesses:
        if tables:
            break
        table = recognise(metrics_text(client, url) or "", own)
        if table:
            tables[url] = table
    if own and not tables:
        raise InputError(f"no metrics at {' or '.join(guesses)} fit the table {own.name}: give --metrics-url")
    names = {each.name for each in tables.values()}
    if len(names) > 1:
        raise InputError(f"the metrics given are those of {' and '.join(sorted(names))}: give replicas of one server")
    if not all(_is_batched_by_triton(client, path) for path in statistics_paths):
        tables = {url: table for url, table in tables.items() if not table.whole_replies_only}
        statistics_paths = []
    # The statistics describe one server, so they are left out when there are several replicas.
    statistics_paths = [
        path for path in statistics_paths if len(tables) < 2 and read_statistics(client, path) is not None
    ]
    if not (tables or statistics_paths):
        return None
    table = next(iter(tables.values()), None) or built_in_tables()["triton"]
    return Metrics(table, list(tables), statistics_paths)


def _is_batched_by_triton(client: ControlClient, statistics_path: str) -> bool:
    """A model's configuration is beside its statistics. A server that has none is taken at its word."""
    config = client.read(f"{statistics_path.rpartition('/')[0]}/config", ModelConfig)
    return config is None or config.is_batched_by_triton


def metrics_text(client: ControlClient, url: str) -> str | None:
    try:
        status, body = client.request(url, timeout_s=TIMEOUT_S)
    except NoResponse:
        return None
    return body.decode(errors="replace") if status == 200 else None


def _require_metrics(client: ControlClient, url: str, own: MetricsTable | None) -> MetricsTable:
    try:
        status, body = client.request(url)
    except NoResponse as error:
        raise InputError(f"the metrics at {url} do not answer: {error}; check that URL") from None
    if status != 200:
        raise InputError(f"the metrics at {url} answered {status}: check that URL, and that the server has them on")
    table = recognise(body.decode(errors="replace"), own)
    if not table:
        raise InputError(f"the metrics at {url} are of no known server: describe them with --metrics-table")
    return table


ANSWERED = "up"
"""This series marks each successful scrape, since a server may have no series until it has served a request."""


def parse_samples(text: str, names: set[str]) -> list[Sample]:
    """Parse only the named series. Parsing all would occupy the generator's core for tens of milliseconds."""
    wanted = re.findall(rf"(?m)^(?:{'|'.join(map(re.escape, names))})[{{ \t].*", text)
    families = text_string_to_metric_families("\n".join(wanted))
    return [(each.name, each.labels, each.value) for family in families for each in family.samples]


def memory_at(client: ControlClient, url: str) -> float | None:
    try:
        values = [value for *_, value in parse_samples(metrics_text(client, url) or "", {MEMORY_SERIES})]
    except (ValueError, IndexError):
        return None
    return sum(values) if values and math.isfinite(sum(values)) else None


def counters_at(client: ControlClient, url: str, table: MetricsTable) -> dict[str, float] | None:
    """The series that never fall while one server runs."""
    text = metrics_text(client, url)
    if text is None:
        return None
    families = re.findall(rf"(?m)^# TYPE ({re.escape(table.prefix)}\S+) (?:counter|histogram)$", text)
    names = {family + ending for family in families for ending in ("", "_total", "_sum")}
    try:
        samples = parse_samples(text, names | table.counter_names())
    except (ValueError, IndexError):
        return None
    return {repr((name, sorted(labels.items()))): value for name, labels, value in samples}


class Scraper:
    """Does nothing if no metrics were found."""

    def __init__(self, client: ControlClient, metrics: Metrics | None, lines_path: Path) -> None:
        self._client = client
        self._metrics = metrics
        self._lines_path = lines_path
        self._names = metrics.table.series_names() | {SIZE_COUNT, SIZE_NS, ANSWERED} if metrics else set()
        self._places = [*metrics.urls, *metrics.statistics_paths] if metrics else []
        self._readers = Readers[list[MetricSample]](len(self._places))
        self._rounds = self._answered = 0

    @property
    def scrapes(self) -> Scrapes | None:
        """A source that was still busy with an earlier scrape has failed this one."""
        if not self._metrics:
            return None
        tried = self._rounds * len(self._places)
        return Scrapes(self._metrics.table, tried, tried - self._answered, list(self._metrics.names))

    def scrape(self, waits_for_all: bool = False) -> None:
        if self._metrics:
            self._rounds += 1
            self._readers.read(partial(self._read, self._metrics, self._rounds), self._store, waits_for_all)

    def _read(self, metrics: Metrics, round_number: int, source: int) -> list[MetricSample]:
        place = self._places[source]
        began_at = time()
        samples = self._samples(place, metrics.table) if place in metrics.urls else read_statistics(self._client, place)
        at = (began_at + time()) / 2
        if samples is None:
            return []
        rows = []
        for name, labels, value in [(ANSWERED, {}, 1), *samples]:
            if name in self._names and math.isfinite(value):
                labels_json = msgspec.json.encode(labels, order="sorted").decode()
                rows.append(MetricSample(round_number, at, source, name, labels_json, value))
        return rows

    def _store(self, source: int, rows: list[MetricSample]) -> None:
        self._answered += bool(rows)
        with self._lines_path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def _samples(self, url: str, table: MetricsTable) -> list[Sample] | None:
        text = metrics_text(self._client, url)
        try:
            return parse_samples(text, self._names) if text and recognise(text, table) else None
        except (ValueError, IndexError):
            return None


def read_statistics(client: ControlClient, path: str) -> list[Sample] | None:
    statistics = client.read(path, Statistics)
    return list(statistics.samples()) if statistics else None
