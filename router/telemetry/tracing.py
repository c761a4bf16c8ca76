"""Exports traces. It uses a private `TracerProvider`, since Ray may set the global one."""

import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace import format_trace_id, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from router.telemetry.outages import Outages
from router.telemetry.record import Record
from router.telemetry.spans import write_spans

PROBE_SECONDS = 10  # between the requests that are traced while the collector is down
_CLOSE_SECONDS = 1


def client_context(record: Record) -> Context:
    """Empty if there is no `traceparent`, or a malformed one."""
    headers = {name: record.headers.get(name, "") for name in ("traceparent", "tracestate")}
    if not headers["traceparent"]:
        return Context()
    return TraceContextTextMapPropagator().extract(headers, Context())


def client_trace_id(record: Record) -> str | None:
    found = get_current_span(client_context(record)).get_span_context()
    return format_trace_id(found.trace_id) if found.is_valid else None


class Tracing:
    def __init__(self, exporter: SpanExporter, resource: Resource, outages: Outages) -> None:
        self._outages, self._next_probe = outages, 0.0
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_WatchedExporter(exporter, outages)))
        self._tracer = self._provider.get_tracer("baton")

    def trace(self, record: Record) -> str | None:
        """Returns the trace id, or None if tracing is skipped because the collector is down."""
        if self._outages.is_down and time.monotonic() < self._next_probe:
            return None
        root = write_spans(self._tracer, record, client_context(record)).get_span_context()
        if root.trace_flags.sampled:
            self._next_probe = time.monotonic() + PROBE_SECONDS
        return format_trace_id(root.trace_id)

    def close(self) -> None:
        """Flushes the remaining spans, but waits only briefly for the collector."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(0 if self._outages.is_down else _CLOSE_SECONDS)


class _WatchedExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter, outages: Outages) -> None:
        self._exporter, self._outages = exporter, outages

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        is_sent = self._outages.export(self._exporter.export, spans)
        return SpanExportResult.SUCCESS if is_sent else SpanExportResult.FAILURE

    def shutdown(self) -> None:
        self._exporter.shutdown()
