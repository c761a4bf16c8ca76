"""The standard health service, `grpc.health.v1`."""

import asyncio

import grpc
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2

from router.api.grpc.keyless import read_small
from router.service import Service

SERVICE_NAME = health.SERVICE_NAME
_POLL_SECONDS = 0.5
# A client sends the message right behind the headers. A check reserves no memory, so that nothing
# can keep it waiting, and this limits what it can buffer instead.
_MESSAGE_SECONDS = 0.5
_MAX_WATCHES = 1024
_UNKNOWN = "SERVICE_UNKNOWN"


class Health:
    def __init__(self, service: Service, names: tuple[str, ...]) -> None:
        self._service, self._names = service, names
        self._watches = 0

    def handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)

    async def _check(self, _: object, context: ServicerContext) -> bytes:
        if (status := self._status(await _read_name(context))) == _UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return _encode(status)

    async def _watch(self, _: object, context: ServicerContext) -> None:
        """Ends when the router starts to stop, since an open watch would block its shutdown."""
        name, sent = await _read_name(context), None
        if self._watches >= _MAX_WATCHES:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "Too many watches; use `Check`.")
        self._watches += 1
        try:
            while not self._service.is_stopping:
                if (status := self._status(name)) != sent:
                    await context.write(_encode(sent := status))
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._watches -= 1
        await context.abort(grpc.StatusCode.UNAVAILABLE, "This router is stopping; watch again.")

    def _status(self, name: str) -> str:
        if name not in ("", *self._names):
            return _UNKNOWN
        return "SERVING" if self._service.is_ready() else "NOT_SERVING"


async def _read_name(context: ServicerContext) -> str:
    request = await read_small(context, health_pb2.HealthCheckRequest, _MESSAGE_SECONDS)
    return request.service if request else ""


def _encode(status: str) -> bytes:
    return health_pb2.HealthCheckResponse(status=status).SerializeToString()
