"""The handlers of Workers AI's run route and of its schema route."""

import re
from functools import partial

import msgspec
from msgspec import Struct, field
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.http.delivery import GenerationResponse
from router.api.http.parsing import add_http_context, read_query, run_parser
from router.api.http.types import Json
from router.api.http.uploads import read_bytes
from router.api.openai.reply_types import ChatCompletion, Envelope
from router.api.workers_ai.batches import poll_batch, polled_batch_id, submit_batch
from router.api.workers_ai.bodies import LegacyBody, WorkersBody, read_run
from router.api.workers_ai.legacy import LegacyResult
from router.errors import Problem, RequestError, invalid
from router.model import Model
from router.service import Service

# `@cf/author/model`, or a plain name as in a cluster file.
_WELL_FORMED = re.compile(r"@[\w.-]+(/[\w.:-]+){2,}|[\w.:-]+(/[\w.:-]+)*")
_MESSAGES_OR_PROMPT = [
    {"required": ["messages"], "properties": {"messages": {"type": "array"}}},
    {"required": ["prompt"], "properties": {"prompt": {"type": "string"}}},
]


class RunQuery(Struct):
    queue_request: bool = field(default=False, name="queueRequest")


class SchemaQuery(Struct):
    model: str | None = None


class ModelSchemas(Struct):
    input: Json
    output: Json


class SchemaEnvelope(Envelope):
    result: ModelSchemas


async def run_model(service: Service, http: HttpRequest) -> GenerationResponse | Response:
    """Runs a model, with a reply in its `result_shape`; or submits or polls a batch."""
    is_submit = bool(http.query_params) and read_query(http, RunQuery).queue_request
    data = await read_bytes(http, is_decoded_at_once=not is_submit)
    # A poll comes first, because the batch's model may no longer be served.
    if (batch_id := polled_batch_id(data)) is not None:
        http.state.is_about_a_batch = True
        return await poll_batch(service, http, batch_id)
    model = _model(service, http.path_params["model"])
    if is_submit:
        http.state.is_about_a_batch = True
        return await submit_batch(service, http, model, data)
    try:
        run = await run_parser(
            http, partial(read_run, data, model), len(data), service.thread_pools.interactive
        )
    except RequestError as error:
        if error.field == "messages" and b'"requests"' in data:
            raise invalid("requests", "a batch needs `?queueRequest=true` in its URL") from None
        raise
    request = add_http_context(run.request, http, len(data))
    return GenerationResponse(model.start, request, run.stream, run.make_reply)


async def get_model_schema(service: Service, http: HttpRequest) -> SchemaEnvelope:
    """JSON schemas of a model's input and output on the run route."""
    is_legacy = _model(service, http.query_params.get("model")).spec.result_shape == "legacy"
    body = _schema(LegacyBody if is_legacy else WorkersBody)
    body["oneOf"] = _MESSAGES_OR_PROMPT
    del body["properties"]["lora"]  # the field is parsed only so that it can be refused
    result = _schema(LegacyResult if is_legacy else ChatCompletion)
    return SchemaEnvelope.of(ModelSchemas(body, result))


def _schema(kind: type) -> Json:
    """Inlines the root type, because clients look for `properties` at the top level."""
    definitions = msgspec.json.schema(kind)["$defs"]
    return definitions.pop(kind.__name__) | {"additionalProperties": True, "$defs": definitions}


def _model(service: Service, name: str | None) -> Model:
    """Only a name that is not served can be reported as malformed."""
    try:
        return service.model(name)
    except RequestError:
        if name is None or _WELL_FORMED.fullmatch(name):
            raise
    message = f"{name[:200]!r} is not a model name. One looks like @cf/author/model."
    raise RequestError(Problem.MALFORMED_MODEL, message, "model")
