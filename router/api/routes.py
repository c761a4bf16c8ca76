"""The HTTP routes."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api import bodies
from router.api.delivery import Delivery, json_response
from router.api.replies import ChatReply, CompletionReply, Reply, RunReply, error_reply
from router.errors import Problem, RequestError, invalid
from router.model import Model
from router.offload import Offload
from router.request import Request
from router.service import Service

MAX_BODY_BYTES = 32 << 20
RETRY_AFTER_SECONDS = 2
_INLINE_BODY_BYTES = 64 << 10  # larger bodies are parsed off the event loop
_ACCOUNT = "/client/v4/accounts/{account}/ai"

_Body = TypeVar(
    "_Body", bodies.RunBody, bodies.ChatBody, bodies.CompletionBody, bodies.TokenizeBody
)


def build_app(service: Service) -> Starlette:
    api = _Api(service)
    routes = [
        Route(_ACCOUNT + "/run/{run_model:path}", api.run, methods=["POST"]),
        Route("/tokenize", api.tokenize, methods=["POST"]),
        Route("/health", api.health),
        Route("/admin/status", api.status),
    ]
    for base in ("/v1", _ACCOUNT + "/v1"):
        routes += [
            Route(base + "/chat/completions", api.chat, methods=["POST"]),
            Route(base + "/completions", api.complete, methods=["POST"]),
            Route(base + "/models", api.models),
            Route(base + "/models/{model:path}", api.model),
        ]
    kinds = (RequestError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _on_error))


class _Api:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def run(self, http: HttpRequest) -> Delivery:
        model = self._service.model(http.path_params["run_model"])
        if http.query_params.get("queueRequest") == "true":
            raise invalid("queueRequest", "the asynchronous API is not supported")
        body, request = await _read(http, bodies.RunBody, self._service.offload)
        return _deliver(model, body, request, RunReply, always_usage=True)

    async def chat(self, http: HttpRequest) -> Delivery:
        body, request = await _read(http, bodies.ChatBody, self._service.offload)
        return _deliver(self._service.model(body.model), body, request, ChatReply)

    async def complete(self, http: HttpRequest) -> Delivery:
        body, request = await _read(http, bodies.CompletionBody, self._service.offload)
        if body.echo and not isinstance(request.prompt, str):
            raise invalid("echo", "it needs `prompt` to be text")
        reply = partial(CompletionReply, echo=str(request.prompt) if body.echo else "")
        return _deliver(self._service.model(body.model), body, request, reply)

    async def tokenize(self, http: HttpRequest) -> Response:
        body, request = await _read(http, bodies.TokenizeBody, self._service.offload)
        tokens = await self._service.model(body.model).tokenize(request)
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def models(self, http: HttpRequest) -> Response:
        return json_response(
            {"object": "list", "data": list(map(self._card, self._service.models))}
        )

    async def model(self, http: HttpRequest) -> Response:
        return json_response(self._card(self._service.model(http.path_params["model"])))

    async def health(self, http: HttpRequest) -> Response:
        ready = self._service.is_ready()
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    async def status(self, http: HttpRequest) -> Response:
        return json_response(self._service.status())

    def _card(self, model: Model) -> dict:
        return {
            "id": model.spec.name,
            "object": "model",
            "created": self._service.started,
            "owned_by": "baton",
            "max_model_len": model.spec.max_context,
        }


def _deliver(
    model: Model,
    body: bodies.Body,
    request: Request,
    reply: Callable[..., Reply],
    *,
    always_usage: bool = False,
) -> Delivery:
    usage_chunk = always_usage or bool(body.stream_options and body.stream_options.include_usage)
    make_reply = partial(
        reply, model=model.spec.name, tokenizer=model.prompter.tokenizer, usage_chunk=usage_chunk
    )
    return Delivery(model, request, bool(body.stream), make_reply)


async def _read(http: HttpRequest, kind: type[_Body], offload: Offload) -> tuple[_Body, Request]:
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB."
            raise RequestError(Problem.TOO_LARGE, message, "body")

    def parse() -> tuple[_Body, Request]:
        body = bodies.parse(bytes(data), kind)
        return body, body.request()

    size = len(data)
    body, request = parse() if size <= _INLINE_BODY_BYTES else await offload.run(parse, size)
    request.size = size
    request.session = http.headers.get("x-session-affinity") or request.session
    return body, request


async def _on_error(http: HttpRequest, cause: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(cause, RequestError):
        error = cause
    elif isinstance(cause, HTTPException):
        problem = Problem.WRONG_METHOD if cause.status_code == 405 else Problem.NO_ROUTE
        error = RequestError(
            problem, f"There is no route {http.method} {http.scope['path'][:200]}."
        )
        headers.update(cause.headers or {})
    elif isinstance(cause, ClientDisconnect):
        error = invalid("body", "it was cut short")
    else:  # Starlette raises it again afterwards, so it is logged
        error = RequestError(Problem.FAILED, "The router failed; its log has the cause.")
    if error.problem in (Problem.BUSY, Problem.UNAVAILABLE):
        headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    status, body = error_reply(error, run_route="run_model" in http.path_params)
    return json_response(body, status, headers)
