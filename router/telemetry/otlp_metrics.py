"""Pushes metrics by OTLP. They are sums over routers, so they bypass the SDK's instruments."""

import logging
import math
import os
import threading
import time
from typing import Any

from opentelemetry.sdk.metrics import export as otel
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from router.telemetry.exporters import resource
from router.telemetry.metrics import Metric
from router.telemetry.outages import Outages

logger = logging.getLogger(__name__)

_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE
_INTERVAL, _DEFAULT_MILLISECONDS = "OTEL_METRIC_EXPORT_INTERVAL", 60_000


class MetricsPusher:
    def __init__(self, exporter: otel.MetricExporter, outages: Outages) -> None:
        self._exporter, self._outages = exporter, outages
        self._thread: threading.Thread | None = None
        self.interval = _interval()

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def push(self, metrics: list[Metric], since: float) -> None:
        """Sends on a daemon thread, so that a hung collector cannot keep the process alive."""

        def send() -> None:
            self._outages.export(self._exporter.export, _as_otlp(metrics, since))

        self._thread = threading.Thread(target=send, name="baton-metrics", daemon=True)
        self._thread.start()


def _interval() -> float:
    given = os.environ.get(_INTERVAL, "").strip() or _DEFAULT_MILLISECONDS
    try:
        if 0 < float(given) < math.inf:
            return float(given) / 1000
    except ValueError:
        pass
    logger.warning("%s must be a number of milliseconds, not %r.", _INTERVAL, given)
    return _DEFAULT_MILLISECONDS / 1000


def _as_otlp(metrics: list[Metric], since: float) -> otel.MetricsData:
    """The resource is the cluster, so that the series continue when the leader changes."""
    times = int(since * 1e9), time.time_ns()
    found = [
        otel.Metric(each.name, each.description, each.unit, _data(each, times))
        for each in metrics
        if each.points
    ]
    scope = otel.ScopeMetrics(InstrumentationScope("baton"), found, "")
    return otel.MetricsData([otel.ResourceMetrics(resource(f"cluster-{since:.3f}"), [scope], "")])


def _data(metric: Metric, times: tuple[int, int]) -> Any:
    points = [({k: v for k, v in labels.items() if v}, value) for labels, value in metric.points]
    if metric.kind == "histogram":
        return otel.Histogram([_histogram(*point, times) for point in points], _CUMULATIVE)
    number = float if metric.unit == "s" else int
    numbers = [otel.NumberDataPoint(labels, *times, number(value)) for labels, value in points]
    return otel.Sum(numbers, _CUMULATIVE, True) if metric.kind == "counter" else otel.Gauge(numbers)


def _histogram(labels: dict[str, str], value: Any, times: tuple[int, int]) -> Any:
    counts = value["counts"]
    unknown: Any = None  # the minimum and maximum, which are optional in OTLP
    return otel.HistogramDataPoint(
        labels, *times, sum(counts), value["sum"], counts, value["bounds"], unknown, unknown
    )
