"""The standard health service, `grpc.health.v1`."""

import asyncio

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2

from router.api.grpc.keyless import Reader
from router.service import Service

SERVICE_NAME = health.SERVICE_NAME
_POLL_SECONDS = 0.5
# A check reserves no memory, so that nothing can keep it waiting. These limit what it can buffer
# instead. A client sends the message right behind the headers.
_MESSAGE_SECONDS, _MAX_READS = 0.1, 2
_MAX_WATCHES = 1024
_UNKNOWN = "SERVICE_UNKNOWN"


class Health:
    def __init__(self, service: Service, names: tuple[str, ...]) -> None:
        self._service, self._names = service, names
        self._reader = Reader(health_pb2.HealthCheckRequest)
        self._watches = self._reads = 0

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _check(self, _: object, context: ServicerContext) -> bytes:
        if (status := self._status(await self._read_name(context) or "")) == _UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return _encode(status)

    async def _watch(self, _: object, context: ServicerContext) -> None:
        """Ends when the router starts to stop, since an open watch would block its shutdown."""
        if (name := await self._read_name(context)) is None:  # its read would go on buffering
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The request was late; watch again.")
        sent = None
        if self._watches >= _MAX_WATCHES:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "Too many watches; use `Check`.")
        self._watches += 1
        try:
            while not self._service.is_stopping:
                if (status := self._status(name or "")) != sent:
                    await context.write(_encode(sent := status))
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._watches -= 1
        await context.abort(grpc.StatusCode.UNAVAILABLE, "This router is stopping; watch again.")

    async def _read_name(self, context: ServicerContext) -> str | None:
        """Returns None if it is late. All services have one status, so it need not be read."""
        if self._reader.is_resting or self._reads >= _MAX_READS:
            return ""
        self._reads += 1
        try:
            request = await self._reader.read(context, _MESSAGE_SECONDS)
        except TimeoutError:
            self._reader.rest()
            return None
        finally:
            self._reads -= 1
        return request.service if request else ""

    def _status(self, name: str) -> str:
        if name not in ("", *self._names):
            return _UNKNOWN
        return "SERVING" if self._service.is_ready() else "NOT_SERVING"


def _encode(status: str) -> bytes:
    return health_pb2.HealthCheckResponse(status=status).SerializeToString()
