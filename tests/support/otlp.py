"""A collector that keeps what it is sent, by OTLP over HTTP and over gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics_pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace_pb

_REQUESTS = {
    "traces": trace_pb.ExportTraceServiceRequest,
    "metrics": metrics_pb.ExportMetricsServiceRequest,
}
_SERVICES = {"traces": "trace.v1.TraceService", "metrics": "metrics.v1.MetricsService"}


def plain(attributes):
    def value(given):
        kind = given.WhichOneof("value")
        own = getattr(given, kind)
        return [value(each) for each in own.values] if kind == "array_value" else own

    return {each.key: value(each.value) for each in attributes}


class Collector:
    """It hangs while `answering` is clear, and refuses over HTTP with any other `status`."""

    def __init__(self, protocol="http/protobuf"):
        self.protocol, self.status = protocol, 200
        self.received, self.headers = {"traces": [], "metrics": []}, []
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self):
        port = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        self.environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": self.protocol,
        }
        return self

    def __exit__(self, *_):
        self.answering.set()
        self._stop()

    def spans(self, trace_id=None):
        found = [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                error=span.status.message,
                facts=plain(span.attributes),
                resource=plain(group.resource.attributes),
            )
            for message in self.received["traces"]
            for group in message.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return [span for span in found if trace_id in (None, span.trace)]

    def exports(self):
        """Each export of metrics: its resource, and its metrics by name."""
        return [
            (plain(group.resource.attributes), {m.name: m for m in scope.metrics})
            for message in self.received["metrics"]
            for group in message.resource_metrics
            for scope in group.scope_metrics
        ]

    def _take(self, signal, data, headers):
        self.headers.append({name.lower(): value for name, value in headers})
        self.answering.wait()
        if self.status == 200:
            self.received[signal].append(_REQUESTS[signal].FromString(data))
        return b""

    def _serve_http(self):
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                data = self.rfile.read(int(self.headers["content-length"]))
                collector._take(self.path.removeprefix("/v1/"), data, self.headers.items())
                self.send_response(collector.status)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def _serve_grpc(self):
        def handler(signal):
            export = grpc.unary_unary_rpc_method_handler(
                lambda data, context: self._take(signal, data, context.invocation_metadata())
            )
            name = f"opentelemetry.proto.collector.{_SERVICES[signal]}"
            return grpc.method_handlers_generic_handler(name, {"Export": export})

        server = grpc.server(ThreadPoolExecutor(4), [handler(signal) for signal in _SERVICES])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(None).wait()
        return port


def number(metric, **labels):
    """The sum of the points of a counter or gauge that have these labels."""
    points = getattr(metric, metric.WhichOneof("data")).data_points
    own = (point for point in points if labels.items() <= plain(point.attributes).items())
    return sum(point.as_int or point.as_double for point in own)
