"""The catalog of models: its entries, filters and pages."""

import uuid
from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.specs import Price
from router.api.http.delivery import Json
from router.api.workers_ai.replies import envelope
from router.model import Model
from router.service import Service

_SOURCE = 1
_TASK = "Text Generation"
_Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class Search(Struct):
    """No model is experimental or deprecated, so the filters for those are left out."""

    page: _Positive = 1
    per_page: _Positive = 100
    search: str = ""
    author: str | None = None
    task: str = _TASK
    source: float = _SOURCE
    format: Literal["openrouter"] | None = None

    def finds(self, model: Model) -> bool:
        names = [model.spec.name, *model.spec.aliases]
        authors = [name.casefold().split("/")[-2] for name in names if "/" in name]
        return (
            any(self.search.casefold() in text.casefold() for text in (*names, _describe(model)))
            and (self.author is None or self.author.casefold() in authors)
            and self.task.casefold() in (_TASK.casefold(), _stable_id(_TASK))
            and self.source == _SOURCE
        )


def search_catalog(service: Service, search: Search) -> Json:
    """A page past the end is empty: Cloudflare's client asks for more until it gets one."""
    found = list(filter(search.finds, service.models))
    page = found[(search.page - 1) * search.per_page :][: search.per_page]
    counts = {"count": len(page), "total_count": len(found)}
    info = {"result_info": {"page": search.page, "per_page": search.per_page} | counts}
    if search.format is None:
        return envelope(list(map(_entry, page))) | info
    entries = [_openrouter_entry(model, service.started) for model in page]
    return envelope(entries) | info | {"data": entries}


def _entry(model: Model) -> Json:
    abilities = {
        "function_calling": model.encoder.tool_format is not None,
        "reasoning": model.encoder.reasons,
        "vision": model.spec.architecture.vision is not None,
    }
    properties: Json = {"context_window": str(model.spec.max_context), "async_queue": "true"}
    properties |= {name: "true" for name, is_able in abilities.items() if is_able}
    if price := model.spec.price:
        amounts = {"input": price.input, "cached input": price.cached, "output": price.output}
        properties["price"] = [
            {"unit": f"per M {name} tokens", "price": float(amount), "currency": "USD"}
            for name, amount in amounts.items()
        ]
    return {
        "id": _stable_id(model.spec.name),
        "source": _SOURCE,
        "name": model.spec.name,
        "aliases": model.spec.aliases,
        "description": _describe(model),
        "tags": [],
        "task": {"id": _stable_id(_TASK), "name": _TASK, "description": "Chat and completion."},
        "properties": [{"property_id": name, "value": value} for name, value in properties.items()],
    }


def _openrouter_entry(model: Model, created: int) -> Json:
    features = ["tools"] if model.encoder.tool_format else []
    features += ["json_mode", "structured_outputs"]
    return {
        "id": model.spec.name,
        "name": model.spec.name,
        "created": created,
        "description": _describe(model),
        "input_modalities": ["text", "image"] if model.spec.architecture.vision else ["text"],
        "output_modalities": ["text"],
        "context_length": model.spec.max_context,
        "max_output_length": model.spec.max_context - 1,
        "supported_features": [*features, "reasoning"] if model.encoder.reasons else features,
    } | ({"pricing": _openrouter_pricing(model.spec.price)} if model.spec.price else {})


def _openrouter_pricing(price: Price) -> Json:
    amounts = {"prompt": price.input, "input_cache_read": price.cached, "completion": price.output}
    return {name: f"{amount.scaleb(-6).normalize():f}" for name, amount in amounts.items()}


def _describe(model: Model) -> str:
    return f"A {model.spec.architecture.family} model."


def _stable_id(name: str) -> str:
    """The same from every router, and after a restart."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, name))
