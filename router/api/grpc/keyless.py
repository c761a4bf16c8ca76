"""Reads the messages of the services that need no key, within limits that suit anyone.

gRPC has one limit on the size of all of a server's messages, and shows a message only once it
has all of it.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext
from grpc_reflection.v1alpha import reflection, reflection_pb2

from router.errors import RequestError
from router.memory import KEYLESS, MemoryBudget, Reservation

_MESSAGE_BYTES = 4 << 10
_IDLE_SECONDS, _REST_SECONDS = 10, 5


class Reader:
    """After a message that was too large, it rests, so that few more can be sent."""

    def __init__(self, kind: Any) -> None:
        self._kind, self._rests_until = kind, 0.0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def rest(self) -> None:
        self._rests_until = time.monotonic() + _REST_SECONDS

    async def read(self, context: ServicerContext, seconds: float) -> Any:
        """Returns None once the client has sent its last message. Raises `TimeoutError`."""
        async with asyncio.timeout(seconds):
            data = await context.read()
        if data is grpc.aio.EOF:
            return None
        if len(data) > _MESSAGE_BYTES:
            del data  # or the traceback of `abort` would keep it
            self.rest()
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The message is over 4 KiB.")
        try:
            return self._kind.FromString(data)
        except DecodeError:
            message = f"The message is not a {self._kind.DESCRIPTOR.name}."
            return await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)


def reflection_handler(names: tuple[str, ...], budget: MemoryBudget) -> grpc.GenericRpcHandler:
    servicer = reflection.aio.ReflectionServicer((*names, reflection.SERVICE_NAME))
    reader = Reader(reflection_pb2.ServerReflectionRequest)

    async def requests(context: ServicerContext) -> AsyncIterator[Any]:
        if reader.is_resting:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "Reflection is busy. Try again.")
        while (request := await reader.read(context, _IDLE_SECONDS)) is not None:
            yield request

    async def serve(_: object, context: ServicerContext) -> None:
        memory = Reservation(budget, "", KEYLESS)
        try:
            await memory.resize(budget.max_body)
            async for reply in servicer.ServerReflectionInfo(requests(context), context):
                await context.write(reply.SerializeToString())
        except RequestError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)
        except TimeoutError:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The stream has been idle.")
        finally:
            memory.release()

    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(serve)}
    return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, methods)
