"""The health route, for load balancers."""

from typing import Literal

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.http.delivery import json_response
from router.api.http.parsing import read_query
from router.errors import Problem, RequestError
from router.service import Service


class Health(Struct):
    status: Literal["ok", "degraded", "unavailable"]


class HealthQuery(Struct):
    model: str | None = None


async def get_health(service: Service, http: HttpRequest) -> Health | Response:
    """Whether this router can serve any model, or the one that `model` names."""
    models = service.models
    if name := read_query(http, HealthQuery).model:
        try:
            models = [service.model(name)]
        except RequestError:  # its message lists the models, and this route needs no key
            raise RequestError(Problem.NO_MODEL, "There is no such `model`.", "model") from None
    serving = [service.can_serve(model) for model in models]
    if not (service.is_ready() and any(serving)):
        return json_response(Health("unavailable"), 503)
    return Health("ok" if all(serving) else "degraded")
