"""The routes of Workers AI."""

import re
from functools import partial

from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.http.delivery import Delivery, json_response
from router.api.http.parsing import read_bytes, read_query, stamp, work_on
from router.api.workers_ai.batches import Batches, polled_batch
from router.api.workers_ai.catalog import Search, search_catalog
from router.api.workers_ai.replies import envelope
from router.api.workers_ai.run import read_run
from router.api.workers_ai.schema import model_schema
from router.errors import Problem, RequestError, invalid
from router.model import Model
from router.service import Service

# `@cf/author/model`, or a plain name such as a cluster file gives.
_WELL_FORMED = re.compile(r"@[\w.-]+(/[\w.:-]+){2,}|[\w.:-]+(/[\w.:-]+)*")


class RunQuery(Struct):
    queue_request: bool = field(default=False, name="queueRequest")


class WorkersAi:
    def __init__(self, service: Service) -> None:
        self._service, self._batches = service, Batches(service)

    def routes(self, base: str) -> list[Route]:
        return [
            Route(base + "/run/{model:path}", self.run, methods=["POST"]),
            Route(base + "/models/search", self.search),
            Route(base + "/models/schema", self.schema),
            *self._batches.routes(base),
        ]

    async def run(self, http: HttpRequest) -> Delivery | Response:
        data = await read_bytes(http)
        if (batch := polled_batch(data)) is not None:  # its model need no longer be served
            http.state.is_about_a_batch = True
            return await self._batches.poll(http, batch)
        model = self._model(http.path_params["model"])
        if http.query_params and read_query(http, RunQuery).queue_request:
            http.state.is_about_a_batch = True
            return await self._batches.submit(http, model, data)
        try:
            run = await work_on(
                data, partial(read_run, data, model), self._service.thread_pools.people
            )
        except RequestError as error:
            if error.field == "messages" and b'"requests"' in data:
                raise invalid("requests", "a batch needs `?queueRequest=true` in its URL") from None
            raise
        request = stamp(run.request, http, len(data))
        return Delivery(model.start, request, run.stream, run.make_reply)

    async def search(self, http: HttpRequest) -> Response:
        return json_response(search_catalog(self._service, read_query(http, Search)))

    async def schema(self, http: HttpRequest) -> Response:
        model = self._model(http.query_params.get("model"))
        return json_response(envelope(model_schema(model.spec.result_shape)))

    def _model(self, name: str | None) -> Model:
        """A name that is served is never malformed, whatever it looks like."""
        try:
            return self._service.model(name)
        except RequestError:
            if name is None or _WELL_FORMED.fullmatch(name):
                raise
        message = f"{name[:200]!r} is not a model name. One looks like @cf/author/model."
        raise RequestError(Problem.MALFORMED_MODEL, message, "model")
