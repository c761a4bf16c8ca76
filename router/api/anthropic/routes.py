"""The routes of Anthropic's Messages API."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import MessageReply, anthropic_error
from router.api.delivery import Delivery, Json, json_response
from router.api.intake import read_request
from router.errors import RequestError, invalid
from router.request import Request
from router.service import Service


class Anthropic:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return [
            Route(base + "/messages", self.create, methods=["POST"]),
            Route(base + "/messages/count_tokens", self.count_tokens, methods=["POST"]),
        ]

    async def create(self, http: HttpRequest) -> Delivery:
        body, request = await self._read(http)
        if body.messages[-1].role == "assistant":
            raise invalid("messages", "it ends with an assistant turn; prefill is not supported")
        model = self._service.model(body.model)
        reply = partial(MessageReply, model=model.spec.name)
        return Delivery(model, request, bool(body.stream), reply)

    async def count_tokens(self, http: HttpRequest) -> Response:
        body, request = await self._read(http)
        tokens = await self._service.model(body.model).tokenize(request)
        return json_response({"input_tokens": len(tokens)})

    async def _read(self, http: HttpRequest) -> tuple[MessagesBody, Request]:
        kind = MessagesBody
        body, request = await read_request(http, kind, kind.request, self._service.offloads.people)
        http.state.error_reply = partial(_in_own_fields, body)
        return body, request


def _in_own_fields(body: MessagesBody, error: RequestError) -> tuple[int, Json]:
    """The router numbers only the tools that were not skipped."""
    fields = {f"tools[{index}]": field for index, field in enumerate(body.own_tools())}
    return anthropic_error(error.renamed(fields))
