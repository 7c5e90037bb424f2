"""Scrapes a server's Prometheus metrics, and Triton's statistics, during a trial, and writes down the series in use."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import time

import msgspec
from msgspec import Struct
from prometheus_client.parser import text_string_to_metric_families

from harness.contact import Contact, NoAnswer
from harness.errors import InputError
from harness.results.metrics_table import SIZE_COUNT, STATS_PREFIX, MetricsTable
from harness.results.records import MetricSample, Scrapes
from harness.telemetry.tables import built_in_tables, recognise

TIMEOUT_S = 5
ANSWERED = "up"
"""A row for each scrape that worked, since a server may have no series until it has served a request."""
Sample = tuple[str, dict[str, str], float]


class _Duration(Struct):
    count: int = 0
    ns: int = 0


class _SizeStatistics(Struct):
    batch_size: int
    compute_infer: _Duration


class _ModelStatistics(Struct):
    name: str
    version: str = ""
    inference_count: int = 0
    execution_count: int = 0
    inference_stats: dict[str, _Duration] = {}
    batch_stats: list[_SizeStatistics] = []


class TritonStatistics(Struct):
    model_stats: list[_ModelStatistics]

    def samples(self) -> Iterator[Sample]:
        for model in self.model_stats:
            labels = {"model": model.name, "version": model.version}
            yield f"{STATS_PREFIX}inference_count", labels, model.inference_count
            yield f"{STATS_PREFIX}execution_count", labels, model.execution_count
            for name, duration in model.inference_stats.items():
                yield f"{STATS_PREFIX}{name}_count", labels, duration.count
                yield f"{STATS_PREFIX}{name}_ns", labels, duration.ns
            for size in model.batch_stats:
                yield SIZE_COUNT, labels | {"size": str(size.batch_size)}, size.compute_infer.count


def parse_samples(text: str, names: set[str]) -> list[Sample]:
    """Other lines are dropped unparsed: a whole scrape would take the generator's core for tens of milliseconds."""
    wanted = re.findall(rf"(?m)^(?:{'|'.join(map(re.escape, names))})[{{ \t].*", text)
    families = text_string_to_metric_families("\n".join(wanted))
    return [(each.name, each.labels, each.value) for family in families for each in family.samples]


class Scraper:
    """Does nothing if the server has no metrics that a table knows."""

    def __init__(
        self,
        contact: Contact,
        given: Sequence[str],
        guesses: Sequence[str],
        stats_paths: Sequence[str],
        own: MetricsTable | None,
    ) -> None:
        """Each of `given` must work. Without those, the first of `guesses` that does is used."""
        self._contact = contact
        self._table: MetricsTable | None = None
        self._urls: list[str] = []
        self._rounds = self._failures = 0
        for url in given:
            self._table = self._insist_on(url, own)
            self._urls.append(url)
        for url in [] if given else guesses:
            if table := recognise(self._text(url) or "", own):
                self._table, self._urls = table, [url]
                break
        if own and not self._table:
            raise InputError(f"no metrics at {' or '.join(guesses)} fit the table {own.name}: give --metrics-url")
        # They are one server's, so they would misdescribe several replicas.
        self._stats_paths = [path for path in stats_paths if len(given) < 2 and self._statistics(path) is not None]
        if self._stats_paths and not self._table:
            self._table = built_in_tables()["triton"]
        self._names = self._table.series_names() | {SIZE_COUNT} if self._table else set()

    @property
    def scrapes(self) -> Scrapes | None:
        return (
            Scrapes(self._table, self._rounds * len(self._urls + self._stats_paths), self._failures)
            if self._table
            else None
        )

    def scrape(self, lines_path: Path) -> None:
        if not self._table:
            return
        self._rounds += 1
        rows = []
        for source, place in enumerate(self._urls + self._stats_paths):
            began_at = time()
            samples = self._statistics(place) if place in self._stats_paths else self._samples(place)
            at = (began_at + time()) / 2
            self._failures += samples is None
            rows += [] if samples is None else [MetricSample(self._rounds, at, source, ANSWERED, "{}", 1)]
            rows += [
                MetricSample(
                    self._rounds, at, source, name, msgspec.json.encode(labels, order="sorted").decode(), value
                )
                for name, labels, value in samples or ()
                if name in self._names and math.isfinite(value)
            ]
        with lines_path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def _insist_on(self, url: str, own: MetricsTable | None) -> MetricsTable:
        try:
            status, body = self._contact.ask(url)
        except NoAnswer as error:
            raise InputError(f"the metrics at {url} do not answer: {error}; check that URL") from None
        if status != 200:
            raise InputError(f"the metrics at {url} answered {status}: check that URL, and that the server has them on")
        if not (table := recognise(body.decode(errors="replace"), own)):
            raise InputError(f"the metrics at {url} are of no known server: describe them with --metrics-table")
        if self._table not in (None, table):
            raise InputError(f"the metrics at {url} are {table.name}'s, unlike the others: give replicas of one server")
        return table

    def _samples(self, url: str) -> list[Sample] | None:
        text = self._text(url)
        try:
            return parse_samples(text, self._names) if text and recognise(text, self._table) else None
        except (ValueError, IndexError):
            return None

    def _statistics(self, path: str) -> list[Sample] | None:
        statistics = self._contact.read(path, TritonStatistics)
        return list(statistics.samples()) if statistics else None

    def _text(self, url: str) -> str | None:
        try:
            status, body = self._contact.ask(url, timeout_s=TIMEOUT_S)
        except NoAnswer:
            return None
        return body.decode(errors="replace") if status == 200 else None
