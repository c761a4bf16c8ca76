"""The handler of OpenAI's Responses API. Baton stores no responses or conversations."""

from functools import partial

from starlette.requests import Request as HttpRequest

from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import read_request
from router.api.openai.replies import error_reply
from router.api.responses.bodies import KEEPS_REASONING, ResponsesBody
from router.api.responses.replies import ResponseReply
from router.api.responses.truncation import start_truncated
from router.errors import invalid
from router.fleet.generation import Generation
from router.model import Model
from router.request import Chat, Request
from router.service import Service
from router.telemetry.record import Record

# A default for `reasoning.context`. Codex can be configured to add a header, but not a body field.
CONTEXT_HEADER = "x-baton-reasoning-context"


async def create_response(service: Service, http: HttpRequest) -> GenerationResponse:
    """OpenAI Responses, without stored state."""
    pool = service.thread_pools.interactive
    body, request = await read_request(http, ResponsesBody, ResponsesBody.request, pool)
    http.state.error_reply = lambda error: error_reply(body.client_error(error))
    if (context := http.headers.get(CONTEXT_HEADER, "auto")) not in KEEPS_REASONING:
        raise invalid(CONTEXT_HEADER, f"it should be one of {', '.join(KEEPS_REASONING)}")
    if isinstance(chat := request.prompt, Chat) and chat.keeps_reasoning is None:
        chat.keeps_reasoning = KEEPS_REASONING[context]
    model = service.model(body.model)
    tokenizer = model.encoder.tokenizer
    reply = partial(ResponseReply, model=model.spec.name, body=body, tokenizer=tokenizer)
    return GenerationResponse(partial(_start, model, body), request, bool(body.stream), reply)


async def _start(model: Model, body: ResponsesBody, request: Request, record: Record) -> Generation:
    start = start_truncated if body.truncation == "auto" else Model.start
    generation = await start(model, request, record)
    assert isinstance(request.prompt, Chat)
    generation.unenforced = body.unenforced(request.prompt, generation.unenforced)
    return generation
