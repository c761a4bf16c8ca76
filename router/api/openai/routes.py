"""The handlers of OpenAI's chat, completion and model routes, and of `/tokenize`."""

from functools import partial
from typing import TypeVar

from msgspec import UNSET, Struct, UnsetType
from starlette.requests import Request as HttpRequest

from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import read_request
from router.api.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from router.api.openai.replies import ChatReply, CompletionReply, FunctionsReply, token_names
from router.model import Model
from router.request import Request
from router.service import Service

_Body = TypeVar("_Body", bound=ChatBody | CompletionBody)


class TokenIds(Struct):
    tokens: list[int]
    count: int
    token_strs: list[str] | UnsetType = UNSET


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


async def create_chat_completion(service: Service, http: HttpRequest) -> GenerationResponse:
    """OpenAI chat completions."""
    body, request, model = await _read(service, http, ChatBody)
    kind = FunctionsReply if body.uses_functions else ChatReply
    reply = partial(kind, model=model, style=body.reply_style())
    return GenerationResponse(model.start, request, bool(body.stream), reply)


async def create_completion(service: Service, http: HttpRequest) -> GenerationResponse:
    """OpenAI text completions."""
    body, request, model = await _read(service, http, CompletionBody)
    echo = str(request.prompt) if body.echo else ""
    reply = partial(CompletionReply, model=model, style=body.reply_style(), echo=echo)
    return GenerationResponse(model.start, request, bool(body.stream), reply)


async def tokenize(service: Service, http: HttpRequest) -> TokenIds:
    """The token ids of `messages`, or of a raw `prompt`."""
    body, request, model = await _read(service, http, TokenizeBody)
    tokens = await model.tokenize(request)
    result = TokenIds(tokens, len(tokens))
    if body.return_token_strs:
        names = partial(token_names, model.encoder.tokenizer, tokens)
        threads = service.thread_pools.interactive
        result.token_strs = await threads.run(names, request.caller.account, request.size)
    return result


async def list_models(service: Service, http: HttpRequest) -> ModelList:
    """The served models."""
    return ModelList([_model_card(service, model) for model in service.models])


async def get_model(service: Service, http: HttpRequest) -> ModelCard:
    """One model, by name or alias."""
    return _model_card(service, service.model(http.path_params["model"]))


async def _read(
    service: Service, http: HttpRequest, kind: type[_Body]
) -> tuple[_Body, Request, Model]:
    pool = service.thread_pools.interactive
    body, request = await read_request(http, kind, lambda body: body.request(), pool)
    return body, request, service.model(body.model)


def _model_card(service: Service, model: Model) -> ModelCard:
    return ModelCard(model.spec.name, service.started, "baton", model.spec.max_context)
