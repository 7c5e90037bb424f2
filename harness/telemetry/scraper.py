"""Scrapes a server's Prometheus metrics, and Triton's statistics, during a trial, and writes down the series in use."""

import math
import re
from pathlib import Path
from time import time

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from harness.contact import Contact
from harness.results.metrics_table import SIZE_COUNT, SIZE_NS, MetricsTable
from harness.results.records import MetricSample, Scrapes
from harness.telemetry.locating import Metrics, metrics_text
from harness.telemetry.tables import recognise
from harness.telemetry.triton_stats import Sample, read_statistics

ANSWERED = "up"
"""A row for each scrape that worked, since a server may have no series until it has served a request."""


def parse_samples(text: str, names: set[str]) -> list[Sample]:
    """Other lines are dropped unparsed: a whole scrape would take the generator's core for tens of milliseconds."""
    wanted = re.findall(rf"(?m)^(?:{'|'.join(map(re.escape, names))})[{{ \t].*", text)
    families = text_string_to_metric_families("\n".join(wanted))
    return [(each.name, each.labels, each.value) for family in families for each in family.samples]


class Scraper:
    """Does nothing if no metrics were found."""

    def __init__(self, contact: Contact, metrics: Metrics | None, lines_path: Path) -> None:
        self._contact = contact
        self._metrics = metrics
        self._lines_path = lines_path
        self._names = metrics.table.series_names() | {SIZE_COUNT, SIZE_NS, ANSWERED} if metrics else set()
        self._rounds = self._tried = self._failed = 0

    @property
    def scrapes(self) -> Scrapes | None:
        return Scrapes(self._metrics.table, self._tried, self._failed) if self._metrics else None

    def scrape(self) -> None:
        if not self._metrics:
            return
        table, urls, stats_paths = self._metrics
        self._rounds += 1
        rows = []
        for source, place in enumerate(urls + stats_paths):
            began_at = time()
            samples = self._samples(place, table) if place in urls else read_statistics(self._contact, place)
            at = (began_at + time()) / 2
            self._tried += 1
            self._failed += samples is None
            rows += [
                MetricSample(
                    self._rounds, at, source, name, msgspec.json.encode(labels, order="sorted").decode(), value
                )
                for name, labels, value in ([] if samples is None else [(ANSWERED, {}, 1), *samples])
                if name in self._names and math.isfinite(value)
            ]
        with self._lines_path.open("ab") as file:
            file.write(msgspec.json.Encoder().encode_lines(rows))

    def _samples(self, url: str, table: MetricsTable) -> list[Sample] | None:
        text = metrics_text(self._contact, url)
        try:
            return parse_samples(text, self._names) if text and recognise(text, table) else None
        except (ValueError, IndexError):
            return None
