"""The HTTP application: the table of routes, authentication, and error replies."""

import asyncio
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from router.accounts.report import UsageQuery
from router.api import accounts
from router.api.admin import accounts as admin_accounts
from router.api.admin import cluster as admin_cluster
from router.api.anthropic import routes as anthropic
from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.replies import AnthropicError, AnthropicMessage, anthropic_error
from router.api.batches import anthropic as message_batches
from router.api.batches import files
from router.api.batches import openai as openai_batches
from router.api.console import console_routes
from router.api.health import Health, HealthQuery, get_health
from router.api.http.delivery import json_response
from router.api.http.types import Json
from router.api.http.uploads import WatchedReceive
from router.api.middleware.browsers import BrowserPolicy
from router.api.middleware.recording import RecordingMiddleware
from router.api.openai import routes as openai
from router.api.openai import tokenizer_routes as tokenizer
from router.api.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from router.api.openai.replies import error_reply
from router.api.openai.reply_types import ChatCompletion, Completion, Envelope, Error
from router.api.openapi.document import Operation, openapi_document
from router.api.responses import routes as responses
from router.api.workers_ai import batches, catalog
from router.api.workers_ai import routes as workers_ai
from router.api.workers_ai.bodies import LegacyBody, WorkersBody
from router.api.workers_ai.legacy import LegacyResult
from router.api.workers_ai.replies import error_envelope
from router.errors import Problem, RequestError, crashed, invalid
from router.open_calls import OpenCall
from router.service import Service

ACCOUNT = "/client/v4/accounts/{account}/ai"
_ERROR_REPLIES: dict[type, Any] = {
    Error: error_reply,
    Envelope: error_envelope,
    AnthropicError: anthropic_error,
}
_DATA_EVENTS = "`data:` frames of JSON, then `data: [DONE]`; or an error frame, and no `[DONE]`."


class Version(Struct):
    version: str


async def get_version(service: Service, http: HttpRequest) -> Version:
    """The release of Baton that the answering router runs."""
    return Version(http.app.state.openapi["info"]["version"])


async def get_openapi(service: Service, http: HttpRequest) -> Json:
    """The OpenAPI document."""
    return http.app.state.openapi


_V1 = [  # served under both /v1 and ACCOUNT/v1
    Operation(
        "/chat/completions", openai.create_chat_completion, ChatCompletion, ChatBody, _DATA_EVENTS
    ),
    Operation("/completions", openai.create_completion, Completion, CompletionBody, _DATA_EVENTS),
    *responses.OPERATIONS,
    Operation("/models", openai.list_models, openai.ModelList),
    Operation("/models/{model:path}", openai.get_model, openai.ModelCard),
    Operation(
        "/messages",
        anthropic.create_message,
        AnthropicMessage,
        MessagesBody,
        "Named events, from `message_start` to `message_stop` or `error`.",
        error=AnthropicError,
    ),
    Operation(
        "/messages/count_tokens",
        anthropic.count_message_tokens,
        anthropic.InputTokens,
        MessagesBody,
        error=AnthropicError,
    ),
    *files.OPERATIONS,
    *openai_batches.OPERATIONS,
    *message_batches.OPERATIONS,
]
_WORKERS_AI = [  # served under ACCOUNT
    Operation(
        "/run/{model:path}",
        workers_ai.run_model,
        (Envelope[ChatCompletion], Envelope[LegacyResult], Envelope[batches.BatchResults]),
        (WorkersBody, LegacyBody, batches.BatchSubmit, batches.BatchPoll),
        _DATA_EVENTS,
        query=workers_ai.RunQuery,
        headers={"idempotency-key": "A repeated submit with the same value makes no second batch."},
        other_replies={"202": batches.BatchEnvelope},
    ),
    Operation(
        "/models/search",
        catalog.search_models,
        (catalog.CatalogPage, catalog.OpenRouterPage),
        query=catalog.Search,
    ),
    Operation(
        "/models/schema",
        workers_ai.get_model_schema,
        workers_ai.SchemaEnvelope,
        query=workers_ai.SchemaQuery,
    ),
    Operation("/usage", accounts.get_usage, accounts.UsageEnvelope, query=UsageQuery),
    Operation("/batches", batches.list_batches, batches.BatchPage, query=batches.BatchQuery),
    Operation("/batches/{request_id}", batches.get_batch, batches.BatchEnvelope),
    Operation(
        "/batches/{request_id}/cancel", batches.cancel_batch, batches.BatchEnvelope, method="POST"
    ),
]
OPERATIONS = [
    *(replace(each, path="/v1" + each.path) for each in _V1),
    *(replace(each, path=ACCOUNT + each.path, error=Envelope) for each in _WORKERS_AI),
    *(replace(each, path=f"{ACCOUNT}/v1{each.path}", id_prefix="account_") for each in _V1),
    *admin_accounts.OPERATIONS,
    *admin_cluster.OPERATIONS,
    Operation("/tokenize", tokenizer.tokenize, tokenizer.TokenIds, TokenizeBody),
    Operation("/detokenize", tokenizer.detokenize, tokenizer.TokenText, tokenizer.DetokenizeBody),
    Operation(
        "/tokenizer_info",
        tokenizer.get_tokenizer_info,
        tokenizer.TokenizerInfo,
        query=tokenizer.TokenizerQuery,
    ),
    Operation("/account", accounts.get_account, accounts.Account, access="any"),
    Operation(
        "/health",
        get_health,
        Health,
        query=HealthQuery,
        other_replies={"503": Health},
        access="public",
    ),
    Operation("/version", get_version, Version, access="public"),
    Operation("/openapi.json", get_openapi, Json, access="public"),
]


def build_app(service: Service) -> Starlette:
    browsers = BrowserPolicy(service.settings)
    by_path = groupby(OPERATIONS, lambda each: each.path)
    methods = {path: {each.method: each for each in own} for path, own in by_path}
    routes = [
        Route(path, _Endpoint(service, browsers, own), methods=list(own))
        for path, own in methods.items()
    ]
    errors = (RequestError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(
        routes=routes + console_routes(),
        middleware=[Middleware(RecordingMiddleware, service.observer), *browsers.cors()],
        exception_handlers=dict.fromkeys(errors, _on_error),
    )
    app.state.openapi = openapi_document(OPERATIONS)
    return app


@dataclass
class _Endpoint:
    """Authenticates the caller into `http.state.caller`, before any of the body is read."""

    service: Service
    browsers: BrowserPolicy
    by_method: dict[str, Operation]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, service = HttpRequest(scope), self.service
        operation = self.by_method["GET" if http.method == "HEAD" else http.method]
        http.state.error_reply, record = _ERROR_REPLIES[operation.error], http.state.record
        refusal = self.browsers.refusal(http.headers)
        if refusal and await service.authenticator.is_open():
            raise refusal
        if operation.access == "public":
            await self._answer(operation, scope, receive, send)
            return
        http.state.caller = caller = await service.authenticator.identify(
            http.headers, http.path_params.get("account"), operation.access
        )
        try:
            async with service.calls.open(record, caller, has_body=bool(operation.body)) as call:
                http.state.call = call
                with closing(WatchedReceive(receive, call)) as watched, _time_limit(http, call):
                    await self._answer(operation, scope, watched, send)
        except RequestError as error:
            if not record.status:
                raise
            record.error = error  # the reply has begun, so its connection can only be closed

    async def _answer(
        self, operation: Operation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        reply = await operation.handler(self.service, HttpRequest(scope, receive))
        response = reply if callable(reply) else json_response(reply)  # an ASGI callable
        await response(scope, receive, send)


def _time_limit(http: HttpRequest, call: OpenCall) -> ExitStack:
    stack = ExitStack()
    with suppress(KeyError, ValueError):
        if (seconds := float(http.headers["x-request-timeout-seconds"])) > 0:
            error = RequestError(Problem.TIMED_OUT, f"The request's own {seconds:g} s have passed.")
            stack.callback(asyncio.get_running_loop().call_later(seconds, call.stop, error).cancel)
    return stack


async def _on_error(http: HttpRequest, cause: Exception) -> Response:
    headers: dict[str, str] = getattr(http.state, "reply_headers", {})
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
    else:  # Starlette re-raises the exception afterwards, which logs it
        error = crashed()
    http.state.record.error = error
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    if error.problem is Problem.OVER_BUDGET:
        headers["x-should-retry"] = "false"  # or the SDKs would retry it like any 429
    if error.problem is Problem.NO_KEY:
        headers["www-authenticate"] = "Bearer"
    status, body = getattr(http.state, "error_reply", error_reply)(error)
    return json_response(body, status, headers)
