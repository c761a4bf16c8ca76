"""The public gRPC listener: inference, batches, health and reflection."""

import resource

import grpc

from baton.link import host_port
from router.api.grpc import batches, health, inference
from router.api.grpc.keyless import reflection_handler
from router.service import Service

_MAX_CONNECTIONS = 20_000
_OPTIONS = (
    # Keepalives detect a client that vanished, and keep a silent call open through proxies.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default a client that pings during a long unary call is disconnected for it.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.server_handshake_timeout_ms", 10_000),
    ("grpc.max_connection_idle_ms", 300_000),  # a client reconnects by itself
    # The probe widens every stream's window, which lets megabytes in before a key is checked.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
)


async def start_grpc(service: Service, host: str, port: int) -> grpc.aio.Server:
    """Routers on one node share the port. Ray Serve's gRPC ingress would ignore `host`."""
    own = inference.SERVICE_NAME, batches.SERVICE_NAME
    handlers = [
        inference.Inference(service).handler(),
        batches.Batches(service).handler(),
        health.Health(service, own).handler(),
        reflection_handler((*own, health.SERVICE_NAME), service.memory),
    ]
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limits = (
        ("grpc.max_receive_message_length", service.memory.max_body),
        # The other half of the descriptors is for HTTP, the links and the database.
        ("grpc.max_allowed_incoming_connections", min(_MAX_CONNECTIONS, descriptors // 2)),
    )
    server = grpc.aio.server(handlers=handlers, options=(*_OPTIONS, *limits))
    server.add_insecure_port(host_port(host, port))
    await server.start()
    return server
