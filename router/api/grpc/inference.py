"""The methods of `baton.v1.Inference`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
from grpc.aio import ServicerContext

from baton.v1 import inference_pb2 as pb
from router.api.grpc.calls import Call, handler
from router.api.grpc.replies import GrpcReply
from router.api.grpc.requests import chat_request, tokenize_request
from router.api.grpc.wire import decode
from router.fleet.generation import Generation
from router.model import Model
from router.placement.pins import read_pin
from router.request import Request
from router.service import Service

_DESCRIPTOR = pb.DESCRIPTOR.services_by_name["Inference"]
SERVICE_NAME = _DESCRIPTOR.full_name
_INLINE_BYTES = 4 << 10  # larger requests are converted off the event loop


class Inference:
    def __init__(self, service: Service) -> None:
        self._service = service

    def handler(self) -> grpc.GenericRpcHandler:
        return handler(
            _DESCRIPTOR,
            self._service,
            Chat=self._chat,
            StreamChat=self._stream_chat,
            Tokenize=self._tokenize,
            ListModels=self._list_models,
        )

    async def _chat(self, call: Call, context: ServicerContext) -> pb.ChatResponse:
        async with self._generating(call, context) as (generation, reply):
            choices, usage = await generation.collect(), generation.state.usage
            return await generation.render(partial(reply.whole, choices, usage), choices)

    async def _stream_chat(self, call: Call, context: ServicerContext) -> None:
        """Writes explicitly, because gRPC leaves a generator unclosed when a write fails."""
        async with self._generating(call, context, is_streamed=True) as (generation, reply):
            async for deltas in generation.deltas():
                is_running, state = reply.has_running_usage, generation.state
                usage = state.usage if is_running else generation.final_usage(deltas)
                if chunk := await generation.render(partial(reply.chunk, deltas, usage), deltas):
                    await context.write(chunk)

    async def _tokenize(self, call: Call, context: ServicerContext) -> pb.TokenizeResponse:
        _, model, request = await self._read(call, pb.TokenizeRequest, tokenize_request)
        return pb.TokenizeResponse(tokens=await model.tokenize(request))

    async def _list_models(self, call: Call, context: ServicerContext) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(models=map(_model_info, self._service.models))

    @asynccontextmanager
    async def _generating(
        self, call: Call, context: ServicerContext, *, is_streamed: bool = False
    ) -> AsyncIterator[tuple[Generation, GrpcReply]]:
        """gRPC cancels the task when its client leaves or its deadline passes."""
        proto, model, request = await self._read(call, pb.ChatRequest, chat_request)
        request.session = call.metadata.get("x-session-affinity") or request.session
        request.parent_session = call.metadata.get("x-parent-session-id")
        request.timeout, request.is_streamed = context.time_remaining(), is_streamed
        request.pin = read_pin(call.metadata, is_admin=call.caller.is_admin)
        generation = await model.start(request, call.record)
        try:
            state = generation.state
            metadata = {"x-request-id": state.submit.request} | generation.headers
            await context.send_initial_metadata(tuple(metadata.items()))
            names = state.submit.request, model.spec.name
            reply = GrpcReply(*names, model.encoder.tokenizer, proto.continuous_usage_stats)
            yield generation, reply
        finally:
            generation.close()

    async def _read(
        self, call: Call, kind: type, convert: Callable[[Any], tuple[str, Request]]
    ) -> tuple[Any, Model, Request]:
        def work() -> tuple[Any, str, Request]:
            proto: Any = decode(call.data, kind)
            return proto, *convert(proto)

        size, threads = len(call.data), self._service.thread_pools.interactive
        found = (
            work() if size <= _INLINE_BYTES else await threads.run(work, call.caller.account, size)
        )
        proto, name, request = found
        request.size, request.caller = size, call.caller
        return proto, self._service.model(name or None), request


def _model_info(model: Model) -> pb.Model:
    return pb.Model(
        name=model.spec.name,
        aliases=model.spec.aliases,
        max_context=model.spec.max_context,
        takes_images=model.spec.architecture.vision is not None,
        reasons=model.encoder.reasons,
    )
