"""Sends figures to a Pushgateway, for a Prometheus that has no OTLP receiver, such as Debian's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import httpx
from prometheus_client import Metric, generate_latest

from harness.runner.export.figures import Figure

HEADERS = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}


class _Collector(NamedTuple):
    by_name: Mapping[str, Sequence[Figure]]

    def collect(self) -> Iterator[Metric]:
        for name, figures in self.by_name.items():
            family = Metric(name.removesuffix("_total"), "", "counter" if figures[0].is_counter else "gauge")
            for figure in figures:
                family.add_sample(name, dict(figure.labels), figure.value)
            yield family


class PushgatewaySender:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._tls = httpx.create_ssl_context()

    def send(self, by_name: Mapping[str, Sequence[Figure]]) -> int:
        """A PUT replaces all that was sent before, so a figure that no longer holds is gone."""
        text = generate_latest(_Collector(by_name))
        reply = httpx.put(self._url, content=text, headers=HEADERS, timeout=self._timeout_s, verify=self._tls)
        return reply.status_code
