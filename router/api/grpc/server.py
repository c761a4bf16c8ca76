"""The public gRPC listener: inference, batches, health and reflection."""

import grpc
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.link import host_port
from router.api.grpc import batches, inference
from router.api.grpc.health import Health
from router.limits import MAX_BODY_BYTES
from router.service import Service

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # Keepalives detect a client that vanished, and keep a silent call open through proxies.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default a client that pings during a long unary call is disconnected for it.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


async def start_grpc(service: Service, host: str, port: int) -> grpc.aio.Server:
    """Routers on one node share the port. Ray Serve's gRPC ingress would ignore `host`."""
    handlers = [inference.Inference(service).handler(), batches.Batches(service).handler()]
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS)
    own = inference.SERVICE_NAME, batches.SERVICE_NAME
    health_pb2_grpc.add_HealthServicer_to_server(Health(service, own), server)
    names = (*own, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    server.add_insecure_port(host_port(host, port))
    await server.start()
    return server
