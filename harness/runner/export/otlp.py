"""Sends figures over OTLP. Its packages are optional, so it is imported only when it is needed."""

import time
from collections.abc import Mapping, Sequence

import requests
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from harness.errors import NoResponse
from harness.runner.export.figures import Figure


class OtlpSender:
    def __init__(self, url: str, timeout_s: float) -> None:
        self._url = url
        self._timeout_s = timeout_s
        self._started_ns = time.time_ns()
        self._resource = Resource.create({SERVICE_NAME: "batchlens"})

    def send(self, by_name: Mapping[str, Sequence[Figure]], is_result: bool) -> int:
        """The exporter reads its headers and certificates from OpenTelemetry's usual environment variables."""
        metrics = [self._metric(name, figures) for name, figures in by_name.items()]
        scope = otel.ScopeMetrics(InstrumentationScope("batchlens"), metrics, "")
        data = otel.MetricsData([otel.ResourceMetrics(self._resource, [scope], "")])
        statuses: list[int] = []
        with requests.Session() as session:
            session.hooks["response"].append(lambda reply, **_: statuses.append(reply.status_code))
            OTLPMetricExporter(self._url, timeout=self._timeout_s, session=session).export(data)
        if not statuses:
            raise NoResponse
        return statuses[-1]

    def _metric(self, name: str, figures: Sequence[Figure]) -> otel.Metric:
        """It has no unit, since Prometheus would add that to a name that already ends in one."""
        now_ns = time.time_ns()
        points = [otel.NumberDataPoint(each.labels, self._started_ns, now_ns, float(each.value)) for each in figures]
        if figures[0].is_counter:
            return otel.Metric(name, "", "", otel.Sum(points, otel.AggregationTemporality.CUMULATIVE, True))
        return otel.Metric(name, "", "", otel.Gauge(points))
