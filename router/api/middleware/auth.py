"""Lets a request reach its route only once its caller is known."""

from collections.abc import Callable
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.routing import Route

from router.accounts.authenticator import Authenticator
from router.api.http.delivery import Json
from router.api.openai.replies import error_reply
from router.errors import RequestError


def guarded(
    gate: Authenticator,
    routes: list[Route],
    errors: Callable[[RequestError], tuple[int, Json]] = error_reply,
    *,
    admin: bool = False,
) -> list[Route]:
    """Each finds its caller in `http.state.caller`. `errors` gives the shape of its refusals."""

    def guard(route: Route) -> Route:
        async def endpoint(http: HttpRequest) -> Any:
            http.state.error_reply, account = errors, http.path_params.get("account")
            http.state.caller = await gate.identify(http.headers, account, admin=admin)
            return await route.endpoint(http)

        return Route(route.path, endpoint, methods=route.methods)

    return list(map(guard, routes))
