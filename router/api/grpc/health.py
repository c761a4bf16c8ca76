"""The standard health service, `grpc.health.v1`."""

import asyncio
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from router.service import Service

_POLL_SECONDS = 0.5
_UNKNOWN = "SERVICE_UNKNOWN"


class Health(health_pb2_grpc.HealthServicer):
    def __init__(self, service: Service, names: tuple[str, ...]) -> None:
        self._service, self._names = service, names

    async def Check(self, request: Any, context: grpc.aio.ServicerContext) -> Any:
        if (status := self._status(request.service)) == _UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return health_pb2.HealthCheckResponse(status=status)

    async def Watch(self, request: Any, context: grpc.aio.ServicerContext) -> None:
        """Ends when the router starts to stop, since an open watch would block its shutdown."""
        sent = None
        while not self._service.is_stopping:
            if (status := self._status(request.service)) != sent:
                await context.write(health_pb2.HealthCheckResponse(status=status))
                sent = status
            await asyncio.sleep(_POLL_SECONDS)
        await context.abort(grpc.StatusCode.UNAVAILABLE, "This router is stopping; watch again.")

    def _status(self, name: str) -> str:
        if name not in ("", *self._names):
            return _UNKNOWN
        return "SERVING" if self._service.is_ready() else "NOT_SERVING"
