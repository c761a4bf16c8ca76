"""Lists the items that a stored response was generated from, in the forms that the API returns."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from router.api.http.types import Json
from router.errors import invalid
from router.thread_pool import checked

_PART_DEFAULTS: dict[str, Json] = {
    "input_image": {"detail": "auto"},
    "output_text": {"annotations": []},
}


class ItemQuery(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[Json]
    first_id: str
    last_id: str
    has_more: bool


def list_items(history: bytes, response: str, query: ItemQuery) -> ItemList:
    items: dict[str, Json] = {}
    for index, item in enumerate(checked(msgspec.json.decode(history, type=list[Json]))):
        # Paging needs an id for each item, and some clients give all their items the same one.
        is_named = item.get("id") and item["id"] not in items
        items[item["id"] if is_named else f"item_{response.removeprefix('resp_')}_{index}"] = item
    ids = list(items if query.order == "asc" else reversed(items))
    if query.after and query.after not in items:
        raise invalid("after", "the response has no such input item")
    rest = ids[ids.index(query.after) + 1 :] if query.after else ids
    page = rest[: query.limit]
    first, last = (page[0], page[-1]) if page else ("", "")
    data = [_listed(items[each]) | {"id": each} for each in page]
    return ItemList(data, first, last, has_more=len(rest) > len(page))


def _listed(given: Json) -> Json:
    item: Json = {"type": "message", "status": "completed"} | _without_nulls(given)
    if item["type"] == "reasoning":
        return {"summary": []} | item
    if item["type"] != "message":
        return item
    kind = "output_text" if item.get("role") == "assistant" else "input_text"
    content = item.get("content", [])
    parts = [{"type": kind, "text": content}] if isinstance(content, str) else content
    return item | {"content": [_part(_without_nulls(part), kind) for part in parts]}


def _part(part: Json, text_kind: str) -> Json:
    kind = text_kind if "text" in part else part.get("type", "")
    return _PART_DEFAULTS.get(kind, {}) | part | {"type": kind}


def _without_nulls(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value is not None}
