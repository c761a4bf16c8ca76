"""The routes of Workers AI."""

import re
from functools import partial

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from router.api.delivery import Delivery, json_response
from router.api.intake import read_request
from router.api.workers.bodies import LegacyBody, WorkersBody
from router.api.workers.catalog import read_search, search_catalog
from router.api.workers.legacy import LegacyReply
from router.api.workers.replies import FunctionsRunReply, RunReply, envelope, error_envelope
from router.api.workers.schema import model_schema
from router.errors import Problem, RequestError, invalid
from router.model import Model
from router.service import Service

# `@cf/author/model`, or a plain name such as a cluster file gives.
_WELL_FORMED = re.compile(r"@[\w.-]+(/[\w.:-]+){2,}|[\w.:-]+(/[\w.:-]+)*")


class WorkersAi:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return [
            Route(base + "/run/{model:path}", self.run, methods=["POST"]),
            Route(base + "/models/search", self.search),
            Route(base + "/models/schema", self.schema),
        ]

    async def run(self, http: HttpRequest) -> Delivery:
        http.state.error_reply = error_envelope
        model = self._model(http.path_params["model"])
        if http.query_params.get("queueRequest") == "true":
            raise invalid("queueRequest", "the asynchronous API is not supported")
        deliver = self._run_legacy if model.spec.result_shape == "legacy" else self._run_chat
        return await deliver(http, model)

    async def search(self, http: HttpRequest) -> Response:
        http.state.error_reply = error_envelope
        return json_response(search_catalog(self._service, read_search(http.query_params)))

    async def schema(self, http: HttpRequest) -> Response:
        http.state.error_reply = error_envelope
        model = self._model(http.query_params.get("model"))
        return json_response(envelope(model_schema(model.spec.result_shape)))

    async def _run_chat(self, http: HttpRequest, model: Model) -> Delivery:
        offload = self._service.offload
        body, request = await read_request(http, WorkersBody, WorkersBody.request, offload)
        kind = FunctionsRunReply if body.uses_functions else RunReply
        tokenizer = model.prompter.tokenizer
        reply = partial(kind, model=model.spec.name, tokenizer=tokenizer, usage_chunk=True)
        return Delivery(model, request, bool(body.stream), reply)

    async def _run_legacy(self, http: HttpRequest, model: Model) -> Delivery:
        convert = partial(LegacyBody.request_for, spec=model.spec)
        body, request = await read_request(http, LegacyBody, convert, self._service.offload)
        is_json = request.format is not None and request.format.kind == "json"
        return Delivery(model, request, bool(body.stream), lambda _: LegacyReply(is_json))

    def _model(self, name: str | None) -> Model:
        """A name that is served is never malformed, whatever it looks like."""
        try:
            return self._service.model(name)
        except RequestError:
            if name is None or _WELL_FORMED.fullmatch(name):
                raise
        message = f"{name[:200]!r} is not a model name. One looks like @cf/author/model."
        raise RequestError(Problem.MALFORMED_MODEL, message, "model")
