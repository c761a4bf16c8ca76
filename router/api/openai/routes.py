"""The routes of OpenAI's chat, text and model APIs, and `/tokenize`."""

from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.http.delivery import Delivery, Json, json_response
from router.api.http.parsing import read_request
from router.api.openai.bodies import Body, ChatBody, CompletionBody, TokenizeBody
from router.api.openai.replies import ChatReply, CompletionReply, FunctionsReply, token_names
from router.errors import invalid
from router.model import Model
from router.service import Service


class OpenAi:
    def __init__(self, service: Service) -> None:
        self._service, self._offload = service, service.thread_pools.people

    def routes(self, base: str) -> list[Route]:
        return [
            Route(base + "/chat/completions", self.chat, methods=["POST"]),
            Route(base + "/completions", self.complete, methods=["POST"]),
            Route(base + "/models", self.models),
            Route(base + "/models/{model:path}", self.model),
        ]

    async def chat(self, http: HttpRequest) -> Delivery:
        body, request = await read_request(http, ChatBody, ChatBody.request, self._offload)
        model, kind = (
            self._service.model(body.model),
            FunctionsReply if body.uses_functions else ChatReply,
        )
        reply = partial(kind, **_settings(model, body))
        return Delivery(model.start, request, bool(body.stream), reply)

    async def complete(self, http: HttpRequest) -> Delivery:
        kind = CompletionBody
        body, request = await read_request(http, kind, kind.request, self._offload)
        if body.echo and not isinstance(request.prompt, str):
            raise invalid("echo", "it needs `prompt` to be text")
        model, echo = self._service.model(body.model), str(request.prompt) if body.echo else ""
        reply = partial(CompletionReply, echo=echo, **_settings(model, body))
        return Delivery(model.start, request, bool(body.stream), reply)

    async def tokenize(self, http: HttpRequest) -> Response:
        kind = TokenizeBody
        body, request = await read_request(http, kind, kind.request, self._offload)
        model = self._service.model(body.model)
        tokens = await model.tokenize(request)
        result: Json = {"tokens": tokens, "count": len(tokens)}
        if body.return_token_strs:
            names = partial(token_names, model.encoder.tokenizer, tokens)
            result["token_strs"] = await self._offload.run(names, request.size)
        return json_response(result)

    async def models(self, http: HttpRequest) -> Response:
        cards = list(map(self._card, self._service.models))
        return json_response({"object": "list", "data": cards})

    async def model(self, http: HttpRequest) -> Response:
        return json_response(self._card(self._service.model(http.path_params["model"])))

    def _card(self, model: Model) -> Json:
        return {
            "id": model.spec.name,
            "object": "model",
            "created": self._service.started,
            "owned_by": "baton",
            "max_model_len": model.spec.max_context,
        }


def _settings(model: Model, body: Body) -> Json:
    return {
        "model": model.spec.name,
        "tokenizer": model.encoder.tokenizer,
        "style": body.reply_style(),
    }
