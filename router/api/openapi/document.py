"""Assembles the document. Request schemas come from the types that parse the requests."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from router.api.http.delivery import Json
from router.api.openapi import shapes
from router.api.openapi.operations import Operation, operations

_DESCRIPTION = (
    "In a request, unknown fields are ignored and null means absent. Rules that span fields, such "
    "as a chat's need of `messages`, are not in the schemas; a 400 names the field at fault."
)
_PATH_PARAMETERS = {
    "account": "The key's account. Any name, on a cluster without keys.",
    "request_id": "A batch's id.",
    "model": "A model's name or alias. Its slashes may be escaped or not.",
}
_REPLY_HEADERS = {
    "x-baton-decode": "The decode worker.",
    "x-baton-prefill": "The prefill worker, or `local`.",
    "x-baton-unenforced": "The schema keywords that the grammar does not enforce, if any.",
}
_PINS = {
    "x-baton-decode": "For admins: the decode worker of the first attempt.",
    "x-baton-prefill": "For admins: its prefill worker, or `local`.",
}
_TEXT = {"type": "string"}
_EVENT = {"type": "object", "properties": {"event": _TEXT, "data": _TEXT}}


def openapi_document(account: str) -> Json:
    """`account` is the path under which Workers AI's routes lie."""
    listed = operations(account)
    schemas = _Schemas(listed)
    paths: dict[str, Json] = {}
    for each in listed:
        method = each.method or ("post" if each.bodies else "get")
        paths.setdefault(each.path, {})[method] = _describe(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version("baton-serve"), "description": _DESCRIPTION},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": schemas.components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


class _Schemas:
    """Made in one go, so that msgspec can tell apart types of the same name."""

    def __init__(self, listed: list[Operation]) -> None:
        used = [kind for each in listed for kind in (*each.bodies, *each.other_replies.values())]
        used += [kind for each in listed for kind in (each.reply, each.error)]
        used.append(shapes.BatchResults)  # the run route's reply refers to it by name
        kinds = list(dict.fromkeys(kind for kind in used if isinstance(kind, type)))
        template = "#/components/schemas/{name}"
        references, self.components = msgspec.json.schema_components(kinds, ref_template=template)
        self._references = dict(zip(kinds, references, strict=True))

    def content(self, *kinds: Any) -> Json:
        forms = [self._references[kind] if isinstance(kind, type) else kind for kind in kinds]
        return {"application/json": {"schema": forms[0] if len(forms) == 1 else {"anyOf": forms}}}


def _describe(operation: Operation, schemas: _Schemas) -> Json:
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": _parameters(operation),
        "responses": _responses(operation, schemas),
    }
    if operation.bodies:
        described["requestBody"] = {"required": True, "content": schemas.content(*operation.bodies)}
    return described


def _parameters(operation: Operation) -> list[Json]:
    found = [
        {"name": name, "in": "path", "required": True} | _text(_PATH_PARAMETERS[name])
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    if query := operation.query:
        fields = msgspec.json.schema(query)["$defs"][query.__name__]["properties"]
        found += [{"name": n, "in": "query", "schema": _not_null(s)} for n, s in fields.items()]
    if operation.events:
        purpose = "The same value on each turn keeps a conversation near its cache."
        found.append({"name": "x-session-affinity", "in": "header"} | _text(purpose))
        headers = _PINS | operation.headers
        found += [{"name": name, "in": "header"} | _text(what) for name, what in headers.items()]
    if "202" in operation.other_replies:
        purpose = "A repeated submit with the same value makes no second batch."
        found.append({"name": "idempotency-key", "in": "header"} | _text(purpose))
    return found


def _responses(operation: Operation, schemas: _Schemas) -> Json:
    success: Json = {"description": "Success.", "content": schemas.content(operation.reply)}
    if operation.events:
        events = _EVENT | {"description": f"If `stream` is true. {operation.events}"}
        success["content"]["text/event-stream"] = {"schema": events}
        success["headers"] = {name: _text(what) for name, what in _REPLY_HEADERS.items()}
    if operation.is_text:
        success["content"] = {"text/plain": {"schema": operation.reply}}
    if operation.has_csv:
        success["content"]["text/csv"] = {"schema": _TEXT}
    failure = {
        "content": schemas.content(operation.error),
        "headers": {"retry-after": _text("Seconds to wait, with status 429 or 503.")},
    }
    responses = {
        "200": success,
        "4XX": failure | {"description": "The request is refused; with 429, only for now."},
        "5XX": failure
        | {"description": "The request failed (500), or must wait for a part (503)."},
    }
    for status, kind in operation.other_replies.items():
        responses[status] = {"description": "Not yet.", "content": schemas.content(kind)}
    return responses


def _text(description: str) -> Json:
    return {"description": description, "schema": _TEXT}


def _not_null(schema: Json) -> Json:
    """A query cannot spell null; it leaves the parameter out."""
    return next((form for form in schema.get("anyOf", ()) if form.get("type") != "null"), schema)
