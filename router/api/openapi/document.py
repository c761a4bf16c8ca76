"""Builds the OpenAPI document from the types that parse requests and encode replies."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any, Literal

import msgspec

from router.accounts.authenticator import Access
from router.accounts.report import UsageQuery
from router.api.http.types import Json
from router.api.openai.reply_types import Error

_DESCRIPTION = (
    "In a request, unknown fields are ignored and null means absent. Rules that span fields, such "
    "as a chat's need of `messages`, are not in the schemas; a 400 names the field at fault."
)
_PATH_PARAMETERS = {
    "account": "The key's account. Any name, on a cluster without keys.",
    "name": "An account's name.",
    "key_id": "A key's id, which is not its secret.",
    "request_id": "A batch's id.",
    "response_id": "A stored response's id.",
    "batch_id": "A batch's id.",
    "file_id": "A file's id.",
    "model": "A model's name or alias. Its slashes may be escaped or not.",
}
_REPLY_HEADERS = {
    "x-baton-decode": "The decode worker.",
    "x-baton-prefill": "The prefill worker, or `local`.",
    "x-baton-unenforced": "The schema keywords that the grammar does not enforce, if any.",
}
_GENERATION_HEADERS = {
    "x-session-affinity": "The same value on each turn keeps a conversation near its cache.",
    "x-baton-decode": "For admins: the decode worker of the first attempt.",
    "x-baton-prefill": "For admins: its prefill worker, or `local`.",
}
_TEXT = {"type": "string"}
_EVENT = {"type": "object", "properties": {"event": _TEXT, "data": _TEXT}}


@dataclass
class Operation:
    """One method of one route. The handler's name and docstring are its id and summary."""

    path: str
    handler: Callable[..., Awaitable[Any]]  # takes the service and the HTTP request
    reply: Any  # a type, or a tuple of alternative types
    body: Any = ()  # likewise
    events: str | None = None  # describes the streamed reply, if the route generates tokens
    method: str = ""  # by default, POST if there is a body and GET otherwise
    query: type | None = None
    headers: dict[str, str] = field(default_factory=dict)  # extra request headers, described
    error: type = Error
    other_replies: dict[str, type] = field(default_factory=dict)  # by status, apart from errors
    access: Access | Literal["public"] = "key"
    id_prefix: str = ""
    body_type: str = "application/json"

    def __post_init__(self) -> None:
        self.method = self.method or ("POST" if self.body else "GET")
        if self.access == "key" and self.path.startswith("/admin/"):
            self.access = "monitor" if self.method == "GET" else "admin"


def openapi_document(operations: list[Operation]) -> Json:
    used = (
        (each.body, each.reply, each.error, *each.other_replies.values()) for each in operations
    )
    types = list(dict.fromkeys(t for own in used for kinds in own for t in _alternatives(kinds)))
    # One call covers all types, so that msgspec can tell apart those that share a name.
    template = "#/components/schemas/{name}"
    references, components = msgspec.json.schema_components(types, ref_template=template)
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for each in operations:
        path = each.path.replace(":path}", "}")
        paths.setdefault(path, {})[each.method.lower()] = _describe(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve"), "description": _DESCRIPTION},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schemas: dict[type, Json]) -> Json:
    described = {
        "operationId": operation.id_prefix + operation.handler.__name__,
        "summary": operation.handler.__doc__,
        "parameters": _parameters(operation),
        "responses": _responses(operation, schemas),
    }
    if operation.body:
        content = _content(operation.body, schemas, operation.body_type)
        described["requestBody"] = {"required": True, "content": content}
    return described


def _parameters(operation: Operation) -> list[Json]:
    found = [
        {"name": name, "in": "path", "required": True} | _text(_PATH_PARAMETERS[name])
        for name in re.findall(r"{(\w+)", operation.path)
    ]
    if query := operation.query:
        fields = msgspec.json.schema(query)["$defs"][query.__name__]["properties"]
        found += [{"name": n, "in": "query", "schema": _not_null(s)} for n, s in fields.items()]
    headers = (_GENERATION_HEADERS if operation.events else {}) | operation.headers
    return found + [{"name": name, "in": "header"} | _text(what) for name, what in headers.items()]


def _responses(operation: Operation, schemas: dict[type, Json]) -> Json:
    success: Json = {"description": "Success.", "content": _content(operation.reply, schemas)}
    if operation.events:
        events = _EVENT | {"description": f"If `stream` is true. {operation.events}"}
        success["content"]["text/event-stream"] = {"schema": events}
        success["headers"] = {name: _text(what) for name, what in _REPLY_HEADERS.items()}
    if operation.reply is str:
        success["content"] = {"text/plain": {"schema": _TEXT}}
    if operation.reply is bytes:
        success["content"] = {"application/octet-stream": {}}
    if operation.query is UsageQuery:
        success["content"]["text/csv"] = {"schema": _TEXT}
    failure = {
        "content": _content(operation.error, schemas),
        "headers": {"retry-after": _text("Seconds to wait, with status 429 or 503.")},
    }
    responses = {
        "200": success,
        "4XX": failure | {"description": "The request was refused. A 429 can be retried."},
        "5XX": failure | {"description": "The request failed (500), or can be retried (503)."},
    }
    for status, kind in operation.other_replies.items():
        responses[status] = {"description": "Not ready yet.", "content": _content(kind, schemas)}
    return responses


def _alternatives(kinds: Any) -> tuple[type, ...]:
    return kinds if isinstance(kinds, tuple) else (kinds,)


def _content(kinds: Any, schemas: dict[type, Json], media: str = "application/json") -> Json:
    forms = [schemas[kind] for kind in _alternatives(kinds)]
    return {media: {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}}


def _text(description: str) -> Json:
    return {"description": description, "schema": _TEXT}


def _not_null(schema: Json) -> Json:
    """A query string cannot express null. The client leaves the parameter out instead."""
    return next((form for form in schema.get("anyOf", ()) if form.get("type") != "null"), schema)
