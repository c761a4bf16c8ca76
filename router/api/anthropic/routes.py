"""The routes of Anthropic's Messages API."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import MessageReply, anthropic_error
from router.api.anthropic.tools import Toolbox
from router.api.http.delivery import Delivery, json_response
from router.api.http.parsing import read_request
from router.errors import ContextOverflow, invalid
from router.fleet.fleet import Generation
from router.model import Model
from router.request import Chat, Request
from router.service import Service
from router.telemetry.record import Record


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
        # Either of two habits of Claude Code would end the cached prefix. When it resumes a
        # session, it drops the thinking of replies that name another model than it asked for. And
        # it reorders a call's keys, so the id has to record all of them.
        is_claude_code = "x-claude-code-session-id" in http.headers
        reply = partial(
            MessageReply,
            model=body.model if is_claude_code and body.model else model.spec.name,
            context=model.spec.max_context,
            max_tokens=body.max_tokens,
            hides_thinking=body.hides_thinking,
            holds_calls=is_claude_code,
        )
        start = partial(_start, model, http.state.tool_fields)
        return Delivery(start, request, bool(body.stream), reply)

    async def count_tokens(self, http: HttpRequest) -> Response:
        body, request = await self._read(http)
        try:
            count = len(await self._service.model(body.model).tokenize(request))
        except ContextOverflow as overflow:  # agents count in order to learn that they must compact
            if not overflow.is_exact:
                raise
            count = overflow.tokens
        return json_response({"input_tokens": count})

    async def _read(self, http: HttpRequest) -> tuple[MessagesBody, Request]:
        def convert(body: MessagesBody) -> Request:
            tools = Toolbox(body.tools or [])
            request = body.request(tools)
            http.state.tool_fields = fields = _tool_fields(request, tools)
            http.state.error_reply = lambda error: anthropic_error(error.renamed(fields))
            return request

        return await read_request(http, MessagesBody, convert, self._service.thread_pools.people)


async def _start(
    model: Model, tool_fields: dict[str, str], request: Request, record: Record
) -> Generation:
    """Names the unenforced keywords by their places in the client's own request."""

    def own_place(place: str) -> str:
        tool, _, rest = place.partition(".parameters")
        return f"{tool_fields[tool]}.input_schema{rest}" if tool in tool_fields else place

    generation = await model.start(request, record)
    generation.unenforced = tuple(map(own_place, generation.unenforced))
    return generation


def _tool_fields(request: Request, tools: Toolbox) -> dict[str, str]:
    """The router numbers only the tools that can be called, in the order that they were loaded."""
    assert isinstance(request.prompt, Chat)
    names = (tool["function"]["name"] for tool in request.prompt.callable_tools)
    return {f"tools[{index}]": tools.fields[name] for index, name in enumerate(names)}
