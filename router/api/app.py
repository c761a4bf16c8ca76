"""The HTTP application: every API's routes, and their errors."""

from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.accounts import Accounts
from router.api.admin import Admin
from router.api.anthropic.replies import anthropic_error
from router.api.anthropic.routes import Anthropic
from router.api.console import console_routes
from router.api.http.delivery import json_response
from router.api.middleware.auth import guarded
from router.api.middleware.recording import Observed
from router.api.openai.replies import error_reply
from router.api.openai.routes import OpenAi
from router.api.openapi.document import openapi_document
from router.api.responses.routes import Responses
from router.api.workers_ai.replies import error_envelope
from router.api.workers_ai.routes import WorkersAi
from router.errors import Problem, RequestError, crashed, invalid
from router.service import Service

ACCOUNT = "/client/v4/accounts/{account}/ai"


def build_app(service: Service) -> Starlette:
    async def health(http: HttpRequest) -> Response:
        ready = service.is_ready()
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    async def openapi(http: HttpRequest) -> Response:
        return json_response(document)

    document = openapi_document(ACCOUNT)
    routes = [*_keyed_routes(service), Route("/health", health), Route("/openapi.json", openapi)]
    routes += console_routes()
    kinds = (RequestError, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=routes,
        middleware=[Middleware(Observed, service.observer)],
        exception_handlers=dict.fromkeys(kinds, _on_error),
    )


def _keyed_routes(service: Service) -> list[Route]:
    guard, openai, accounts = (
        partial(guarded, service.authenticator),
        OpenAi(service),
        Accounts(service),
    )
    workers = [*WorkersAi(service).routes(ACCOUNT), Route(ACCOUNT + "/usage", accounts.usage)]
    routes = guard(workers, error_envelope)
    for base in ("/v1", ACCOUNT + "/v1"):
        routes += guard([*openai.routes(base), *Responses(service).routes(base)])
        routes += guard(Anthropic(service).routes(base), anthropic_error)
    own = [Route("/tokenize", openai.tokenize, methods=["POST"]), Route("/account", accounts.own)]
    return routes + guard(own) + guard(Admin(service).routes(), admin=True)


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
    else:  # Starlette raises it again afterwards, so it is logged
        error = crashed()
    http.state.record.error = error
    if error.retry_after:
        headers["retry-after"] = str(error.retry_after)
    if error.problem is Problem.NO_KEY:
        headers["www-authenticate"] = "Bearer"
    status, body = getattr(http.state, "error_reply", error_reply)(error)
    return json_response(body, status, headers)
