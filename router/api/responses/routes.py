"""The handlers of OpenAI's Responses API."""

from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import read_query
from router.api.openai.replies import error_reply
from router.api.openapi.document import Operation
from router.api.responses.background import submit
from router.api.responses.bodies import KEEPS_REASONING, ResponsesBody
from router.api.responses.conversation import Loader, read_conversation
from router.api.responses.following import FollowedResponse
from router.api.responses.input_items import ItemList, ItemQuery, list_items
from router.api.responses.replies import ResponseObject, ResponseReply
from router.api.responses.storing import StoringReply
from router.api.responses.truncation import fitted
from router.errors import invalid
from router.fleet.generation import Generation
from router.memory import body_cost
from router.model import Model
from router.request import Chat, Request
from router.responses.records import Stored
from router.responses.runs import read_current
from router.service import Service
from router.telemetry.record import Record

# A default for `reasoning.context`. Codex can be configured to add a header, but not a body field.
CONTEXT_HEADER = "x-baton-reasoning-context"


class ResponseQuery(Struct):
    stream: Annotated[bool, Meta(description="Gives a background response's events.")] = False
    starting_after: Annotated[int, Meta(ge=-1, le=2**31 - 2)] = -1


class DeletedResponse(Struct, tag_field="object", tag="response.deleted"):
    id: str
    deleted: bool = True


async def create_response(service: Service, http: HttpRequest) -> Any:
    """OpenAI Responses."""
    body, request, turn, _ = read = await read_conversation(service, http)
    http.state.error_reply = lambda error: error_reply(body.client_error(error))
    if (context := http.headers.get(CONTEXT_HEADER, "auto")) not in KEEPS_REASONING:
        raise invalid(CONTEXT_HEADER, f"it should be one of {', '.join(KEEPS_REASONING)}")
    if isinstance(chat := request.prompt, Chat) and chat.keeps_reasoning is None:
        chat.keeps_reasoning = KEEPS_REASONING[context]
    model = service.model(body.model)
    if body.background:
        queued = await submit(service, model, read, http.state.record)
        http.state.is_about_a_batch = True  # it is counted and traced where it runs
        if not body.stream:
            return queued
        return FollowedResponse(service, request.caller.account, queued.id)
    kind: Any = partial(StoringReply, service.responses, turn) if turn else ResponseReply
    reply = partial(kind, model=model.spec.name, body=body, tokenizer=model.encoder.tokenizer)
    start = partial(start_response, model, body)
    return GenerationResponse(start, request, bool(body.stream), reply)


async def start_response(
    model: Model, body: ResponsesBody, request: Request, record: Record
) -> Generation:
    generation = await fitted(model, body, request, partial(model.start, request, record))
    assert isinstance(request.prompt, Chat)
    generation.unenforced = body.unenforced(request.prompt, generation.unenforced)
    return generation


async def get_response(service: Service, http: HttpRequest) -> Any:
    """A stored response, or a background response's events."""
    query, stored = read_query(http, ResponseQuery), await _find(service, http)
    if not query.stream:
        return await _object(service, http, stored)
    if not stored.is_background:
        raise invalid("stream", "only a background response keeps its events")
    await http.state.call.memory.resize(body_cost(stored.object_size))
    await http.receive()  # the empty body, after which a disconnect is noticed
    return FollowedResponse(service, http.state.caller.account, stored.id, query.starting_after + 1)


async def cancel_response(service: Service, http: HttpRequest) -> Response:
    """Stops a background response. One that has ended stays as it is."""
    if not (stored := await _find(service, http)).is_background:
        raise invalid("response_id", "only a background response can be cancelled")
    await service.responses.cancel(http.state.caller.account, stored)
    return await _object(service, http, await _find(service, http))


async def delete_response(service: Service, http: HttpRequest) -> DeletedResponse:
    """Deletes a stored response, and stops it if it is running."""
    await service.responses.delete(http.state.caller.account, stored := await _find(service, http))
    return DeletedResponse(stored.id)


async def list_input_items(service: Service, http: HttpRequest) -> ItemList:
    """The items that a stored response was generated from, with those of earlier turns."""
    query, stored = read_query(http, ItemQuery), await _find(service, http)
    loader = Loader(service, http.state.call.memory, "response_id")
    history = await loader.history(stored, has_last_output=False)
    return await loader.run(partial(list_items, history, stored.id, query))


async def _find(service: Service, http: HttpRequest) -> Stored:
    return await service.responses.find(http.state.caller.account, http.path_params["response_id"])


async def _object(service: Service, http: HttpRequest, stored: Stored) -> Response:
    await http.state.call.memory.resize(body_cost(stored.object_size))
    data = await service.responses.read(http.state.caller.account, read_current, stored.id)
    return Response(data, media_type="application/json")


_ONE = "/responses/{response_id}"
OPERATIONS = [
    Operation(
        "/responses",
        create_response,
        ResponseObject,
        ResponsesBody,
        "Named events, ending with `response.completed`, `.incomplete` or `.failed`.",
        headers={CONTEXT_HEADER: "A default for `reasoning.context`."},
    ),
    Operation(_ONE, get_response, ResponseObject, query=ResponseQuery),
    Operation(_ONE, delete_response, DeletedResponse, method="DELETE"),
    Operation(f"{_ONE}/cancel", cancel_response, ResponseObject, method="POST"),
    Operation(f"{_ONE}/input_items", list_input_items, ItemList, query=ItemQuery),
]
