"""The handlers of Anthropic's Messages API."""

from functools import partial

from msgspec import Struct
from starlette.requests import Request as HttpRequest

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import MessageReply, anthropic_error
from router.api.anthropic.tools import MessagesToolset
from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import read_request
from router.api.openai.tools import client_paths, client_tool_fields
from router.errors import ContextOverflow, invalid
from router.fleet.generation import Generation
from router.model import Model
from router.request import Chat, Request
from router.service import Service
from router.telemetry.record import Record


class InputTokens(Struct):
    input_tokens: int


async def create_message(service: Service, http: HttpRequest) -> GenerationResponse:
    """Anthropic Messages."""
    body, request = await _read(service, http)
    model, is_claude_code = service.model(body.model), "x-claude-code-session-id" in http.headers
    return message_call(body, request, http.state.tool_fields, model, is_claude_code=is_claude_code)


def message_request(body: MessagesBody) -> tuple[Request, dict[str, str]]:
    """Also returns the client's names for the fields of its tools."""
    tools = MessagesToolset(body.tools or [])
    request = body.request(tools)
    assert isinstance(request.prompt, Chat)
    return request, client_tool_fields(request.prompt, tools.fields)


def message_call(
    body: MessagesBody,
    request: Request,
    fields: dict[str, str],
    model: Model,
    *,
    is_claude_code: bool = False,
) -> GenerationResponse:
    assert isinstance(request.prompt, Chat)
    if "tool_calls" in request.prompt.messages[-1]:
        raise invalid("messages", "it ends with `tool_use` blocks that have no results")
    if body.compaction is not None:  # checked here because `count_tokens` can ignore it
        raise invalid("compaction", "it is not supported; ask for a summary in a user turn")

    async def start(request: Request, record: Record) -> Generation:
        generation = await model.start(request, record)
        generation.unenforced = client_paths(generation.unenforced, fields, "input_schema")
        return generation

    # Claude Code would miss the prefix cache in two ways. When it resumes a session, it drops the
    # thinking of any reply that names a model other than the one it asked for. It also reorders a
    # call's keys, so the call is buffered until its id can record the order of all of them.
    reply = partial(
        MessageReply,
        model=body.model if is_claude_code and body.model else model.spec.name,
        context=model.spec.max_context,
        max_tokens=body.max_tokens,
        hides_thinking=body.hides_thinking,
        holds_calls=is_claude_code,
    )
    return GenerationResponse(start, request, bool(body.stream), reply)


async def count_message_tokens(service: Service, http: HttpRequest) -> InputTokens:
    """The number of prompt tokens that these messages make."""
    body, request = await _read(service, http)
    try:
        return InputTokens(len(await service.model(body.model).tokenize(request)))
    except ContextOverflow as overflow:  # agents count tokens to learn that they must compact
        if not overflow.is_exact:
            raise
        return InputTokens(overflow.tokens)


async def _read(service: Service, http: HttpRequest) -> tuple[MessagesBody, Request]:
    def convert(body: MessagesBody) -> Request:
        request, fields = message_request(body)
        http.state.tool_fields = fields
        http.state.error_reply = lambda error: anthropic_error(error.renamed(fields))
        return request

    return await read_request(http, MessagesBody, convert, service.thread_pools.interactive)
