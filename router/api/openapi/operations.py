"""Each HTTP route: what it takes, and what it gives."""

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Struct

from router.accounts.report import Report, UsageQuery
from router.api.accounts import Account
from router.api.admin import QueueState
from router.api.anthropic.bodies import MessagesBody
from router.api.http.delivery import Json
from router.api.openai.bodies import ChatBody, CompletionBody, TokenizeBody
from router.api.openapi import shapes
from router.api.responses.bodies import ResponsesBody
from router.api.workers_ai.batches import BatchQuery
from router.api.workers_ai.bodies import LegacyBody, WorkersBody
from router.api.workers_ai.catalog import Search
from router.api.workers_ai.routes import RunQuery
from router.api.workers_ai.schema import model_schema
from router.batch.controls import Changes
from router.status import Status

_ENDS_WITH_DONE = "`data:` frames of JSON, then `data: [DONE]`; or an error frame, and no `[DONE]`."


@dataclass(frozen=True)
class Operation:
    """`reply` is a type that msgspec can describe, or a JSON schema."""

    path: str
    name: str
    summary: str
    reply: Any
    bodies: tuple[type, ...] = ()  # any one of them
    method: str | None = None  # by default, post if it has a body, and else get
    query: type | None = None
    events: str | None = None  # what its stream holds, if it generates
    error: type = shapes.Error
    other_replies: dict[str, type] = field(default_factory=dict)  # by status; not errors
    headers: dict[str, str] = field(default_factory=dict)  # its own in a request, described
    has_csv: bool = False
    is_text: bool = False  # and not JSON


class SchemaQuery(Struct):
    model: str | None = None


def operations(account: str) -> list[Operation]:
    versioned, workers = [*_openai(), *_anthropic()], [*_workers(), *_batches()]
    return [
        *(replace(each, path="/v1" + each.path) for each in versioned),
        *(replace(each, path=account + each.path, error=shapes.Envelope) for each in workers),
        *(
            replace(each, path=f"{account}/v1{each.path}", name=f"account_{each.name}")
            for each in versioned
        ),
        *_own(),
    ]


def _openai() -> list[Operation]:
    return [
        Operation(
            "/chat/completions",
            "create_chat_completion",
            "OpenAI chat completions",
            model_schema("chat")["output"],
            (ChatBody,),
            events=_ENDS_WITH_DONE,
        ),
        Operation(
            "/completions",
            "create_completion",
            "OpenAI text completions",
            shapes.Completion,
            (CompletionBody,),
            events=_ENDS_WITH_DONE,
        ),
        Operation(
            "/responses",
            "create_response",
            "OpenAI Responses, without stored state",
            shapes.ResponseObject,
            (ResponsesBody,),
            events="Named events, ending with `response.completed`, `.incomplete` or `.failed`.",
            headers={"x-baton-reasoning-context": "A default for `reasoning.context`."},
        ),
        Operation("/models", "list_models", "The served models", shapes.ModelList),
        Operation("/models/{model}", "get_model", "One model, by name or alias", shapes.ModelCard),
    ]


def _anthropic() -> list[Operation]:
    both: Json = {"bodies": (MessagesBody,), "error": shapes.AnthropicError}
    return [
        Operation(
            "/messages",
            "create_message",
            "Anthropic Messages",
            shapes.AnthropicMessage,
            events="Named events, from `message_start` to `message_stop` or `error`.",
            **both,
        ),
        Operation(
            "/messages/count_tokens",
            "count_message_tokens",
            "The length of the prompt that these messages make",
            shapes.InputTokens,
            **both,
        ),
    ]


def _workers() -> list[Operation]:
    results = {"$ref": "#/components/schemas/BatchResults"}
    result = {"anyOf": [model_schema("chat")["output"], model_schema("legacy")["output"], results]}
    return [
        Operation(
            "/run/{model}",
            "run_model",
            "Workers AI run, in the model's `result_shape`; or a batch's submit or poll",
            {"$ref": "#/components/schemas/Envelope", "properties": {"result": result}},
            (WorkersBody, LegacyBody, shapes.BatchSubmit, shapes.BatchPoll),
            query=RunQuery,
            other_replies={"202": shapes.BatchEnvelope},
            events=_ENDS_WITH_DONE,
        ),
        Operation(
            "/models/search",
            "search_models",
            "The Workers AI catalog",
            shapes.CatalogPage,
            query=Search,
        ),
        Operation(
            "/models/schema",
            "get_model_schema",
            "JSON schemas of a model's input and output",
            shapes.SchemaEnvelope,
            query=SchemaQuery,
        ),
        Operation(
            "/usage",
            "get_usage",
            "The account's usage and cost, by model and day",
            shapes.UsageEnvelope,
            query=UsageQuery,
            has_csv=True,
        ),
    ]


def _batches() -> list[Operation]:
    one, reply = "/batches/{request_id}", shapes.BatchEnvelope
    return [
        Operation(
            "/batches", "list_batches", "The newest first", shapes.BatchPage, query=BatchQuery
        ),
        Operation(one, "get_batch", "A batch's progress", reply),
        Operation(
            one + "/cancel", "cancel_batch", "Drops what has not ended", reply, method="post"
        ),
    ]


def _own() -> list[Operation]:
    return [
        Operation(
            "/tokenize",
            "tokenize",
            "The token ids of `messages`, or of a raw `prompt`",
            shapes.TokenIds,
            (TokenizeBody,),
        ),
        Operation(
            "/health",
            "get_health",
            "Whether every model can serve a request",
            shapes.Health,
            other_replies={"503": shapes.Health},
        ),
        Operation("/account", "get_account", "The key's account, and its limits", Account),
        Operation(
            "/admin/usage",
            "get_all_usage",
            "Usage and cost, by account, model and day",
            Report,
            query=UsageQuery,
            has_csv=True,
        ),
        Operation("/admin/queue", "get_queue", "The queue's controls and backlogs", QueueState),
        Operation(
            "/admin/queue", "control_queue", "Sets its controls", QueueState, (Changes,), "patch"
        ),
        Operation("/admin/status", "get_status", "Workers, their load, and totals", Status),
        Operation(
            "/admin/placements",
            "get_placements",
            "This router's latest decisions, with their estimates",
            shapes.Placements,
        ),
        Operation(
            "/metrics",
            "get_metrics",
            "The whole cluster's metrics, for Prometheus",
            {"type": "string"},
            is_text=True,
        ),
        Operation("/openapi.json", "get_openapi", "This document", {"type": "object"}),
    ]
