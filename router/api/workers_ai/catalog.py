"""The handler of Workers AI's model search, with its entries, filters and pages."""

import uuid
from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from starlette.requests import Request as HttpRequest

from baton.specs import Price
from router.api.http.parsing import read_query
from router.api.http.types import Json
from router.api.openai.reply_types import Envelope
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

    def matches(self, model: Model) -> bool:
        names = [model.spec.name, *model.spec.aliases]
        authors = [name.casefold().split("/")[-2] for name in names if "/" in name]
        return (
            any(self.search.casefold() in text.casefold() for text in (*names, _describe(model)))
            and (self.author is None or self.author.casefold() in authors)
            and self.task.casefold() in (_TASK.casefold(), _stable_id(_TASK))
            and self.source == _SOURCE
        )


class CatalogEntry(Struct):
    id: str
    source: int
    name: str
    aliases: list[str]
    description: str
    tags: list[str]
    task: dict[str, str]
    properties: list[Json]


class OpenRouterEntry(Struct):
    id: str
    name: str
    created: int
    description: str
    input_modalities: list[str]
    output_modalities: list[str]
    context_length: int
    max_output_length: int
    supported_features: list[str]
    pricing: dict[str, str] | UnsetType = UNSET


class PageInfo(Struct):
    page: int
    per_page: int
    count: int
    total_count: int


class CatalogPage(Envelope):
    result: list[CatalogEntry]
    result_info: PageInfo


class OpenRouterPage(Envelope):
    result: list[OpenRouterEntry]
    result_info: PageInfo
    data: list[OpenRouterEntry]


async def search_models(service: Service, http: HttpRequest) -> Envelope:
    """The Workers AI catalog."""
    search = read_query(http, Search)
    found = list(filter(search.matches, service.models))
    # A page past the end is empty. Cloudflare's client asks for pages until it gets an empty one.
    page = found[(search.page - 1) * search.per_page :][: search.per_page]
    info = PageInfo(search.page, search.per_page, len(page), len(found))
    if search.format is None:
        return CatalogPage.of(list(map(_entry, page)), result_info=info)
    entries = [_openrouter_entry(model, service.started) for model in page]
    return OpenRouterPage.of(entries, result_info=info, data=entries)


def _entry(model: Model) -> CatalogEntry:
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
    return CatalogEntry(
        id=_stable_id(model.spec.name),
        source=_SOURCE,
        name=model.spec.name,
        aliases=list(model.spec.aliases),
        description=_describe(model),
        tags=[],
        task={"id": _stable_id(_TASK), "name": _TASK, "description": "Chat and completion."},
        properties=[{"property_id": name, "value": value} for name, value in properties.items()],
    )


def _openrouter_entry(model: Model, created: int) -> OpenRouterEntry:
    features = ["tools"] if model.encoder.tool_format else []
    features += ["json_mode", "structured_outputs"]
    return OpenRouterEntry(
        id=model.spec.name,
        name=model.spec.name,
        created=created,
        description=_describe(model),
        input_modalities=["text", "image"] if model.spec.architecture.vision else ["text"],
        output_modalities=["text"],
        context_length=model.spec.max_context,
        max_output_length=model.spec.max_context - 1,
        supported_features=[*features, "reasoning"] if model.encoder.reasons else features,
        pricing=_openrouter_pricing(model.spec.price) if model.spec.price else UNSET,
    )


def _openrouter_pricing(price: Price) -> Json:
    amounts = {"prompt": price.input, "input_cache_read": price.cached, "completion": price.output}
    return {name: f"{amount.scaleb(-6).normalize():f}" for name, amount in amounts.items()}


def _describe(model: Model) -> str:
    return f"A {model.spec.architecture.family} model."


def _stable_id(name: str) -> str:
    """The id is the same on every router, and after a restart."""
    return str(uuid.uuid5(uuid.NAMESPACE_URL, name))
