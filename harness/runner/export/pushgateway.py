"""Sends figures to a Pushgateway, for a Prometheus that has no OTLP receiver, such as Debian's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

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
        parts = urlsplit(url)
        self._live_url = url
        self._result_url = parts._replace(path=f"{parts.path.rstrip('/')}/part/result").geturl()
        self._timeout_s = timeout_s
        self._tls = httpx.create_ssl_context()

    def send(self, by_name: Mapping[str, Sequence[Figure]], is_result: bool) -> int:
        """A PUT replaces its whole group, so a figure that no longer holds is gone.

        The result has a group of its own, or the next run's live figures could replace it before it is scraped.
        """
        url = self._result_url if is_result else self._live_url
        text = generate_latest(_Collector(by_name))
        reply = httpx.put(url, content=text, headers=HEADERS, timeout=self._timeout_s, verify=self._tls)
        return reply.status_code
