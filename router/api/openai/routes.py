"""The handlers of OpenAI's chat, completion and model routes."""

from functools import partial

from msgspec import Struct
from starlette.requests import Request as HttpRequest

from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import read_request
from router.api.openai.bodies import ChatBody, CompletionBody
from router.api.openai.completion_reply import CompletionReply
from router.api.openai.prompt_list import PromptList
from router.api.openai.replies import ChatReply, FunctionsReply
from router.model import Model
from router.request import Request
from router.service import Service


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


async def create_chat_completion(service: Service, http: HttpRequest) -> GenerationResponse:
    """OpenAI chat completions."""
    pool = service.thread_pools.interactive
    body, request = await read_request(http, ChatBody, ChatBody.request, pool)
    return chat_call(body, request, service.model(body.model))


def chat_call(body: ChatBody, request: Request, model: Model) -> GenerationResponse:
    kind = FunctionsReply if body.uses_functions else ChatReply
    reply = partial(kind, model=model, style=body.reply_style())
    return GenerationResponse(model.start, request, bool(body.stream), reply)


async def create_completion(service: Service, http: HttpRequest) -> GenerationResponse:
    """OpenAI text completions."""
    pool = service.thread_pools.interactive
    body, request = await read_request(
        http, CompletionBody, lambda body: body.request_for(body.prompts()[0]), pool
    )
    model = service.model(body.model)
    start = model.start
    is_list = request.prompt is not body.prompt  # `prompts` would scan a million token ids again
    if is_list and len(prompts := body.prompts()) > 1:
        start = PromptList(model, prompts, http.state.call, http.scope["route"].path_format).start
    reply = partial(CompletionReply, model=model, style=body.reply_style())
    return GenerationResponse(start, request, bool(body.stream), reply)


async def list_models(service: Service, http: HttpRequest) -> ModelList:
    """The served models."""
    return ModelList([_model_card(service, model) for model in service.models])


async def get_model(service: Service, http: HttpRequest) -> ModelCard:
    """One model, by name or alias."""
    return _model_card(service, service.model(http.path_params["model"]))


def _model_card(service: Service, model: Model) -> ModelCard:
    return ModelCard(model.spec.name, service.started, "baton", model.spec.max_context)
