"""The public gRPC listener. It answers the standard health service, `grpc.health.v1`."""

from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.link import host_port
from router.service import Service


class _Health(health_pb2_grpc.HealthServicer):
    def __init__(self, service: Service) -> None:
        self._service = service

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        status = "SERVING" if self._service.is_ready() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


async def start_grpc(service: Service, host: str, port: int) -> grpc.aio.Server:
    """Routers on one node share the port. Serve's own gRPC ingress would ignore `host`."""
    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(_Health(service), server)
    server.add_insecure_port(host_port(host, port))
    await server.start()
    return server
