"""Encodes metrics in Prometheus's text format, named as a collector would name the OTLP ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.telemetry.metrics import Metric

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
_SUFFIXES = {"": "", "s": "_seconds", "By": "_bytes"}


def as_text(metrics: list[Metric]) -> bytes:
    return generate_latest(_StaticCollector(metrics))


@dataclass
class _StaticCollector(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterator[Family]:
        return map(_family, self.metrics)


def _family(metric: Metric) -> Family:
    name = metric.name.replace(".", "_") + _SUFFIXES[metric.unit]
    family = Family(name, metric.description, metric.kind)
    for given, value in metric.points:
        labels = {key.replace(".", "_"): text for key, text in given.items() if text}
        if metric.kind != "histogram":
            family.add_sample(f"{name}_total" if metric.kind == "counter" else name, labels, value)
            continue
        bounds = [*value["bounds"], float("inf")]
        for bound, count in zip(bounds, accumulate(value["counts"]), strict=True):
            family.add_sample(f"{name}_bucket", labels | {"le": floatToGoString(bound)}, count)
        family.add_sample(f"{name}_count", labels, sum(value["counts"]))
        family.add_sample(f"{name}_sum", labels, value["sum"])
    return family
