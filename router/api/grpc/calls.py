"""Wraps every gRPC method with authentication, the memory budget, error mapping and telemetry."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
from grpc.aio import ServicerContext

from router.api.grpc.status import abort
from router.errors import Problem, RequestError, crashed
from router.limits import MAX_BATCH_VALUES
from router.memory import INTERACTIVE, UNREAD, body_cost
from router.open_calls import OpenCall
from router.pacing import FREE_BYTES
from router.request import Caller
from router.service import Service
from router.telemetry.record import Operation, Record

logger = logging.getLogger(__name__)

UPLOAD_SECONDS = 120
_BYTES_PER_VALUE = 16  # an estimate, since counting fields takes as long as decoding them
_OPERATIONS: dict[str, Operation] = {"Chat": "chat", "StreamChat": "chat"}


class Call(NamedTuple):
    data: bytes
    metadata: dict[str, str]
    caller: Caller
    record: Record


Method: TypeAlias = Callable[[Call, ServicerContext], Awaitable[Any]]


def handler(descriptor: Any, service: Service, **methods: Method) -> grpc.GenericRpcHandler:
    """Registers each method as if its client streamed, so that it runs before a message is read.

    The generated handler would also decode the message on the event loop.
    """

    async def run(
        method: Method, metadata: dict[str, str], record: Record, context: ServicerContext
    ) -> Any:
        record.caller = caller = await service.authenticator.identify(metadata)
        async with service.calls.open(record, caller) as call:
            return await method(Call(await _read(context, call), metadata, caller, record), context)

    def guard(name: str) -> grpc.RpcMethodHandler:
        async def serve(_: object, context: ServicerContext) -> Any:
            metadata, route = dict(context.invocation_metadata()), f"{descriptor.full_name}/{name}"
            record = Record(
                protocol="grpc", headers=metadata, route=route, operation=_OPERATIONS.get(name)
            )
            try:
                return await run(methods[name], metadata, record, context)
            except RequestError as error:
                record.error = error
            except grpc.aio.BaseError:  # a write to a client that has gone
                raise
            except Exception:
                logger.exception("A gRPC call failed.")
                record.error = crashed()
            finally:
                service.observer.finish(record)
            return await abort(context, record.error, record.id)

        kind = grpc.stream_unary_rpc_method_handler
        if descriptor.methods_by_name[name].server_streaming:
            kind = grpc.stream_stream_rpc_method_handler
        return kind(serve, response_serializer=lambda m: m.SerializeToString())

    handlers = {name: guard(name) for name in methods}
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


async def _read(context: ServicerContext, call: OpenCall) -> bytes:
    """gRPC does not tell a message's size or progress, so this first makes room for the largest."""
    async with call.uploading():
        await call.pacer.wait(call.caller.account)
        call.memory.multiple = UNREAD
        await call.memory.resize(call.memory.budget.max_body)
        call.memory.multiple = INTERACTIVE
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                data = await context.read()
        except TimeoutError:
            message = f"The request did not arrive within {UPLOAD_SECONDS} s."
            raise RequestError(Problem.TIMED_OUT, message, "body") from None
        if data is grpc.aio.EOF:
            raise RequestError(Problem.NO_BODY, "The call has no request, or it is too large.")
        if len(data) > FREE_BYTES:
            await call.pacer.wait_with(call.caller.account, len(data))
        values = min(len(data) // _BYTES_PER_VALUE, MAX_BATCH_VALUES)
        await call.memory.resize(body_cost(len(data), values))
    return data
