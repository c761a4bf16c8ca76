"""Reads a request, with the stored items that `previous_response_id` and references stand for."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from router.api.http.parsing import INLINE_BYTES, add_http_context, parse
from router.api.http.types import Json
from router.api.http.uploads import count_marks, read_bytes
from router.api.responses.bodies import ResponsesBody
from router.api.responses.items import Item
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_VALUES
from router.memory import Reservation, body_cost
from router.pacing import FREE_BYTES
from router.request import Request
from router.responses.records import GONE, NO_ITEMS, Stored, read_history, read_outputs
from router.responses.space import Turn
from router.service import Service
from router.store.database import Unavailable
from router.thread_pool import checked

_Result = TypeVar("_Result")

_MAX_REFERENCED = 10_000  # responses, in one request
_OUTPUT_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\w+", re.ASCII)
_SLICE_BYTES = 256 << 10


class Loader:
    """Loads stored items. They count towards limits and memory as if the client had sent them."""

    def __init__(self, service: Service, memory: Reservation, field: str) -> None:
        self._service, self._storage, self._memory = service, service.responses, memory
        self._account, self._field = memory.account, field
        self.size = self.values = 0

    async def history(self, stored: Stored, *, has_last_output: bool = True) -> bytes:
        await self.reserve(stored.history_size - (0 if has_last_output else stored.output_size))
        items = await self._storage.read(self._account, read_history, stored.id, has_last_output)
        await self.reserve_values(items)
        return items

    async def outputs(self, item_ids: list[str]) -> dict[str, msgspec.Raw]:
        """Returns the output items of the responses that these ids belong to, by id."""
        owners = await self.run(lambda: _owners(item_ids))
        if len(owners) > _MAX_REFERENCED:
            raise invalid("input", f"it refers to more than {_MAX_REFERENCED:,} responses")
        found = await self._storage.find_all(self._account, owners)
        size, before = sum(each.output_size for each in found), self.size
        await self.reserve(size)
        ids = [each.id for each in found if each.ended]
        arrays = await self._storage.read(self._account, read_outputs, ids)
        items = await self.run(partial(_by_id, arrays))
        self.size = before  # the limit counts each item as often as it is referred to
        return items

    async def reserve(self, size: int, values: int = 0) -> None:
        self.size, self.values = self.size + size, self.values + values
        if self.size > (limit := self._service.memory.max_body) or self.values > MAX_VALUES:
            message = (
                f"With its stored items, the request is over the limit of {limit >> 20} MiB, or of "
                f"{MAX_VALUES:,} commas and opening brackets. Begin a shorter conversation."
            )
            raise RequestError(Problem.TOO_LARGE, message, self._field)
        if size > FREE_BYTES:
            await self._service.calls.pacer.wait(self._account, size)
        await self._memory.resize(max(self._memory.size, body_cost(self.size, self.values)))

    async def reserve_values(self, data: bytes | bytearray) -> None:
        slices = [
            memoryview(data)[at : at + _SLICE_BYTES] for at in range(0, len(data), _SLICE_BYTES)
        ]
        await self.reserve(0, await self.run(lambda: sum(map(count_marks, checked(slices)))))

    async def run(self, job: Callable[[], _Result]) -> _Result:
        pool = self._service.thread_pools.interactive
        return job() if self.size <= INLINE_BYTES else await pool.run(job, self._account, self.size)


class ReadRequest(NamedTuple):
    body: ResponsesBody
    request: Request
    turn: Turn | None  # without its output; None if it is not to be stored
    settings: bytes  # of a background response, the body without `input`


async def read_conversation(service: Service, http: HttpRequest) -> ReadRequest:
    data, account = await read_bytes(http, is_decoded_at_once=True), http.state.caller.account
    loader = Loader(service, http.state.call.memory, "input")
    loader.size = len(data)
    body = await loader.run(partial(parse, data, ResponsesBody))
    is_stored = _is_stored(service, body)
    turn = Turn(
        id=f"resp_{http.state.record.id}", account=account, previous=body.previous_response_id
    )
    references = await loader.run(body.references)
    if references or turn.previous:
        await loader.reserve_values(data)
    if turn.previous:
        turn.earlier = await _earlier(service, loader, account, turn.previous)
    items = await _referenced(loader, references) if references else {}
    settings = b""
    if is_stored or items:
        turn.input, settings = await loader.run(partial(_split, data, items, bool(body.background)))

    def convert() -> Request:
        body.earlier = parse_items(turn.earlier)
        if items:
            body.input = parse_items(turn.input)
        return body.request()

    request = add_http_context(await loader.run(convert), http, loader.size)
    return ReadRequest(body, request, turn if is_stored else None, settings)


def parse_items(items: bytes) -> list[Item]:
    return [] if items == NO_ITEMS else parse(items, list[Item])


def _is_stored(service: Service, body: ResponsesBody) -> bool:
    """A request that does not ask for storage goes without it, rather than fail."""
    storage = service.responses
    if body.background and body.store is False:
        raise invalid("background", "it needs `store`, which is false")
    if not storage.settings.retention_days and (body.store or body.background):
        field = "background" if body.background else "store"
        raise invalid(field, "this cluster stores no responses")
    if storage.is_down and (body.store or body.background):
        raise Unavailable("it has not answered since a write failed")
    return body.store is not False and bool(storage.settings.retention_days) and not storage.is_down


async def _earlier(service: Service, loader: Loader, account: str, previous: str) -> bytes:
    try:
        if not (stored := await service.responses.find(account, previous)).ended:
            raise invalid("previous_response_id", "that response has not ended yet")
        return await loader.history(stored)
    except RequestError as error:
        if error.problem is not Problem.NO_RESPONSE:
            raise
        # It begins with OpenAI's words, which clients look for.
        message = (
            f"Previous response with id {previous[:100]!r} not found. {GONE} Send the whole "
            "conversation in `input`, without `previous_response_id`."
        )
        raise RequestError(Problem.NO_PREVIOUS, message, "previous_response_id") from None


async def _referenced(loader: Loader, references: dict[int, str]) -> dict[int, msgspec.Raw]:
    stored = await loader.outputs(list(references.values()))
    for index, item in references.items():
        if item not in stored:
            complaint = f"its `item_reference` {item[:100]!r} is no output of a stored response"
            raise invalid(f"input[{index}]", complaint)
    items = {index: stored[item] for index, item in references.items()}
    await loader.reserve(sum(map(len, items.values())))
    await loader.reserve_values(b"".join(items.values()))
    return items


class _Identified(msgspec.Struct):
    id: str


def _owners(item_ids: list[str]) -> set[str]:
    return {f"resp_{found[1]}" for found in map(_OUTPUT_ID.fullmatch, checked(item_ids)) if found}


def _by_id(arrays: list[bytes]) -> dict[str, msgspec.Raw]:
    items = (
        i for each in checked(arrays) for i in msgspec.json.decode(each, type=list[msgspec.Raw])
    )
    return {msgspec.json.decode(item, type=_Identified).id: item for item in items}


def _split(
    data: bytearray, referenced: dict[int, msgspec.Raw], has_settings: bool
) -> tuple[bytes, bytes]:
    """Returns the items as the client wrote them, but without references, and the other fields."""
    fields = parse(data, Json)
    given: Any = fields.pop("input", None)
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given or []
    own = [referenced.get(index, item) for index, item in enumerate(items)]
    return msgspec.json.encode(own), msgspec.json.encode(fields) if has_settings else b""
