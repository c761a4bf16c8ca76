"""Creates the OTLP exporters that the standard `OTEL_*` variables ask for. The default is none."""

import logging
import os
from importlib import import_module
from typing import Any, Literal, TypeAlias

from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.semconv.attributes.service_attributes import SERVICE_NAME

logger = logging.getLogger(__name__)

Signal: TypeAlias = Literal["traces", "metrics"]

_PACKAGES = {"grpc": "grpc", "http/protobuf": "http"}
_CLASSES = {
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
}


def exporter_for(signal: Signal) -> Any:
    """Returns None if no export is wanted, or if the variables are wrong, which is logged."""
    try:
        return _exporter(signal) if _is_wanted(signal) else None
    except Exception as error:  # the exporters raise many types, for bad files and bad values
        logger.error("No %s are exported: %s", signal, error)
        return None


def resource(instance: str) -> Resource:
    """The `OTEL_*` variables override these attributes."""
    own = {SERVICE_NAME: "baton", "service.instance.id": instance}
    return Resource.create(own).merge(OTELResourceDetector().detect())


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}".upper(), "").strip()


def _otlp_setting(signal: Signal, name: str) -> str:
    return _variable(f"EXPORTER_OTLP_{signal}_{name}") or _variable(f"EXPORTER_OTLP_{name}")


def _is_wanted(signal: Signal) -> bool:
    if _variable("SDK_DISABLED").lower() == "true":
        return False
    chosen = {name.strip() for name in _variable(f"{signal}_EXPORTER").lower().split(",")} - {""}
    if "otlp" not in chosen and chosen - {"none", "prometheus"}:
        raise ValueError(f"OTEL_{signal.upper()}_EXPORTER must be otlp or none.")
    return "otlp" in chosen if chosen else bool(_otlp_setting(signal, "ENDPOINT"))


def _exporter(signal: Signal) -> Any:
    protocol = _otlp_setting(signal, "PROTOCOL").lower() or "http/protobuf"
    if protocol not in _PACKAGES:
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}.")
    module, name = _CLASSES[signal]
    package = f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}"
    return getattr(import_module(f"{package}.{module}"), name)()
