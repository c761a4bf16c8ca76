"""Wraps every gRPC method with authentication, error mapping and telemetry."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
from grpc.aio import ServicerContext

from router.api.grpc.status import abort
from router.errors import RequestError, crashed
from router.request import Caller
from router.service import Service
from router.telemetry.record import Operation, Record

logger = logging.getLogger(__name__)

_OPERATIONS: dict[str, Operation] = {"Chat": "chat", "StreamChat": "chat"}


class Call(NamedTuple):
    data: bytes
    metadata: dict[str, str]
    caller: Caller
    record: Record


Method: TypeAlias = Callable[[Call, ServicerContext], Awaitable[Any]]


def handler(descriptor: Any, service: Service, **methods: Method) -> grpc.GenericRpcHandler:
    """Passes requests as raw bytes. The generated handler would decode them on the event loop."""

    def guard(name: str) -> grpc.RpcMethodHandler:
        async def serve(data: bytes, context: ServicerContext) -> Any:
            metadata, route = dict(context.invocation_metadata()), f"{descriptor.full_name}/{name}"
            record = Record(
                protocol="grpc", headers=metadata, route=route, operation=_OPERATIONS.get(name)
            )
            try:
                record.caller = await service.authenticator.identify(metadata)
                return await methods[name](Call(data, metadata, record.caller, record), context)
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

        kind = grpc.unary_unary_rpc_method_handler
        if descriptor.methods_by_name[name].server_streaming:
            kind = grpc.unary_stream_rpc_method_handler
        return kind(serve, response_serializer=lambda m: m.SerializeToString())

    handlers = {name: guard(name) for name in methods}
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
