"""Reads the messages of the services that need no key, within limits that suit anyone.

gRPC has one limit on the size of all of a server's messages, and shows a message only once it
has all of it.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext
from grpc_reflection.v1alpha import reflection, reflection_pb2

from router.errors import RequestError
from router.memory import KEYLESS, MemoryBudget, Reservation

_MESSAGE_BYTES = 4 << 10
_IDLE_SECONDS = 10


async def read_small(context: ServicerContext, kind: Any, seconds: float) -> Any:
    """Returns None once the client has sent its last message."""
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
        if data is grpc.aio.EOF:
            return None
        if len(data) <= _MESSAGE_BYTES:
            return kind.FromString(data)
        code, message = grpc.StatusCode.RESOURCE_EXHAUSTED, "The message is over 4 KiB."
        del data  # or the traceback of `abort` would keep it
    except TimeoutError:
        code, message = grpc.StatusCode.UNAVAILABLE, f"No message came within {seconds:g} s."
    except DecodeError:
        code, message = grpc.StatusCode.INVALID_ARGUMENT, f"It is not a {kind.DESCRIPTOR.name}."
    return await context.abort(code, message)


def reflection_handler(names: tuple[str, ...], budget: MemoryBudget) -> grpc.GenericRpcHandler:
    servicer = reflection.aio.ReflectionServicer((*names, reflection.SERVICE_NAME))

    async def requests(context: ServicerContext) -> AsyncIterator[Any]:
        kind = reflection_pb2.ServerReflectionRequest
        while (request := await read_small(context, kind, _IDLE_SECONDS)) is not None:
            yield request

    async def serve(_: object, context: ServicerContext) -> None:
        memory = Reservation(budget, "", KEYLESS)
        try:
            await memory.resize(budget.max_body)
            async for reply in servicer.ServerReflectionInfo(requests(context), context):
                await context.write(reply.SerializeToString())
        except RequestError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, error.message)
        finally:
            memory.release()

    methods = {"ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(serve)}
    return grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, methods)
