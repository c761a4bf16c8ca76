"""The HTTP application: every API's routes, and their errors."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.anthropic.routes import Anthropic
from router.api.delivery import json_response
from router.api.openai import OpenAi
from router.api.openapi.document import openapi_document
from router.api.replies import error_reply
from router.api.responses.routes import Responses
from router.api.workers.routes import WorkersAi
from router.errors import Problem, RequestError, invalid
from router.service import Service

RETRY_AFTER_SECONDS = 2
ACCOUNT = "/client/v4/accounts/{account}/ai"


def build_app(service: Service) -> Starlette:
    async def health(http: HttpRequest) -> Response:
        ready = service.is_ready()
        return json_response({"status": "ok" if ready else "unavailable"}, 200 if ready else 503)

    async def status(http: HttpRequest) -> Response:
        return json_response(service.status())

    async def placements(http: HttpRequest) -> Response:
        return json_response({"placements": service.fleet.decisions.newest_first()})

    async def openapi(http: HttpRequest) -> Response:
        return json_response(document)

    document, openai = openapi_document(ACCOUNT), OpenAi(service)
    routes = [
        *WorkersAi(service).routes(ACCOUNT),
        Route("/tokenize", openai.tokenize, methods=["POST"]),
        Route("/health", health),
        Route("/admin/status", status),
        Route("/admin/placements", placements),
        Route("/openapi.json", openapi),
    ]
    for base in ("/v1", ACCOUNT + "/v1"):
        for api in (openai, Anthropic(service), Responses(service)):
            routes += api.routes(base)
    kinds = (RequestError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _on_error))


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
    # A route whose API has another shape of error says so first thing.
    status, body = getattr(http.state, "error_reply", error_reply)(error)
    return json_response(body, status, headers)
