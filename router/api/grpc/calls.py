"""What every call goes through before its method: it stays bytes, and its caller is found."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeAlias

import grpc
from grpc.aio import ServicerContext

from router.accounts.gate import Gate
from router.api.grpc.status import with_status
from router.request import Caller


class Call(NamedTuple):
    data: bytes
    metadata: dict[str, str]
    caller: Caller


Method: TypeAlias = Callable[[Call, ServicerContext], Awaitable[Any]]


def handler(service: Any, gate: Gate, **methods: Method) -> grpc.GenericRpcHandler:
    """For a service's descriptor. The generated one would decode requests on the event loop."""

    def guard(name: str) -> grpc.RpcMethodHandler:
        async def serve(data: bytes, context: ServicerContext) -> Any:
            metadata = dict(context.invocation_metadata())
            return await methods[name](Call(data, metadata, await gate.identify(metadata)), context)

        streams = service.methods_by_name[name].server_streaming
        kind = (
            grpc.unary_stream_rpc_method_handler if streams else grpc.unary_unary_rpc_method_handler
        )
        return kind(with_status(serve), response_serializer=lambda m: m.SerializeToString())

    return grpc.method_handlers_generic_handler(service.full_name, {n: guard(n) for n in methods})
