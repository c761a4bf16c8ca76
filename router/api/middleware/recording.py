"""Creates a telemetry record for each HTTP request, and reports it when the request ends."""

from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router.api.middleware.rate_limits import rate_limit_headers
from router.errors import TooManyCalls, crashed
from router.settings import ACCEPTED_HEADER, FLOODING
from router.telemetry.observer import Observer
from router.telemetry.record import Operation, Record

_OPERATIONS: dict[str, Operation] = {  # by route suffix; the first match wins
    "/chat/completions": "chat",
    "/completions": "text_completion",
    "/messages": "chat",
    "/responses": "chat",
    "/run/{model}": "chat",
}


class RecordingMiddleware:
    """Routes find the record in `http.state.record`."""

    def __init__(self, app: ASGIApp, observer: Observer) -> None:
        self._app, self._observer = app, observer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = Record(protocol="http", headers=Headers(scope=scope), method=scope["method"])
        scope.setdefault("state", {})["record"] = record

        def send_and_record(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                _begin_reply(record, message)
                if "caller" in scope["state"]:
                    value = FLOODING if isinstance(record.error, TooManyCalls) else "1"
                    header = ACCEPTED_HEADER.encode(), value.encode()
                    message["headers"] = [*message["headers"], header]
            return send(message)

        try:
            await self._app(scope, receive, send_and_record)
        except Exception:
            record.error, record.status = crashed(), record.status or 500
            raise
        finally:
            _describe(record, scope)
            if record.problem or record.method not in ("GET", "HEAD"):  # polls are not logged
                self._observer.finish(record)
        scope["state"].clear()  # an idle connection keeps its last request's scope


def _begin_reply(record: Record, message: Message) -> None:
    record.status = message["status"]
    message["headers"] = [*message["headers"], *rate_limit_headers(record.allowances)]
    if "x-request-id" not in record.headers:  # otherwise Ray Serve echoes the client's
        message["headers"].append((b"x-request-id", record.id.encode()))


def _describe(record: Record, scope: Scope) -> None:
    state = scope["state"]
    record.caller = state.get("caller")
    record.route = route = getattr(scope.get("route"), "path_format", None)
    if route and record.method == "POST" and not state.get("is_about_a_batch"):
        record.operation = next((v for k, v in _OPERATIONS.items() if route.endswith(k)), None)
