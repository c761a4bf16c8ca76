"""The routes of Anthropic's Messages API."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import MessageReply, anthropic_error
from router.api.anthropic.tools import Toolbox
from router.api.delivery import Delivery, Json, json_response
from router.api.intake import read_request
from router.errors import RequestError, invalid
from router.request import Chat, Request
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
        assert isinstance(request.prompt, Chat)
        if "tool_calls" in request.prompt.messages[-1]:
            raise invalid("messages", "it ends with `tool_use` blocks that have no results")
        if body.compaction is not None:  # a count of tokens does not depend on it
            raise invalid("compaction", "it is not supported; ask for a summary in a user turn")
        model = self._service.model(body.model)
        # When Claude Code resumes a session, it drops the thinking of replies that name another
        # model than it asked for, and the whole history would be computed again.
        echoes = "x-claude-code-session-id" in http.headers
        reply = partial(
            MessageReply,
            model=body.model if echoes and body.model else model.spec.name,
            context=model.spec.max_context,
            max_tokens=body.max_tokens,
            hides_thinking=body.hides_thinking,
        )
        return Delivery(model, request, bool(body.stream), reply)

    async def count_tokens(self, http: HttpRequest) -> Response:
        body, request = await self._read(http)
        tokens = await self._service.model(body.model).tokenize(request)
        return json_response({"input_tokens": len(tokens)})

    async def _read(self, http: HttpRequest) -> tuple[MessagesBody, Request]:
        def convert(body: MessagesBody) -> Request:
            tools = Toolbox(body.tools or [])
            request = body.request(tools)
            http.state.error_reply = partial(_in_own_fields, request, tools)
            return request

        return await read_request(http, MessagesBody, convert, self._service.offloads.people)


def _in_own_fields(request: Request, tools: Toolbox, error: RequestError) -> tuple[int, Json]:
    """The router numbers only the tools that can be called, in the order that they were loaded."""
    assert isinstance(request.prompt, Chat)
    names = (tool["function"]["name"] for tool in request.prompt.callable_tools)
    fields = {f"tools[{index}]": tools.fields[name] for index, name in enumerate(names)}
    return anthropic_error(error.renamed(fields))
