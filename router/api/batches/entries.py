"""Checks the entries of a batch, `{custom_id, body}` or `{custom_id, params}`, and stages them.

A body is validated only when it runs, so that it fails alone.
"""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct
from starlette.background import BackgroundTask
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.batches.downloads import escape_line_breaks
from router.api.http.delivery import json_response
from router.api.http.parsing import parse
from router.batch.formats import MAX_CUSTOM_ID, Endpoint, StagedApi, endpoint_of, is_custom_id
from router.batch.records import Batch
from router.batch.staged_batches import StagedBatch
from router.batch.submissions import Item, batch_items, idempotency_digest
from router.errors import Problem, RequestError
from router.memory import body_cost
from router.model import Model
from router.open_calls import OpenCall
from router.service import Service
from router.thread_pool import checked

RETRY_HEADERS = {"idempotency-key": "A repeat with the same value makes no second batch."}
_MAX_FLAWS, _AT_ONCE = 100, 2000
_ENTRY_BYTES = 200  # what is held for each entry until the last has come
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


class Flaw(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class _Entry(NamedTuple):
    item: Item
    model: Model | RequestError


class Entries:
    """Once there is a flaw it stages nothing more, and only looks for others."""

    def __init__(
        self, service: Service, http: HttpRequest, api: StagedApi, endpoint: Endpoint
    ) -> None:
        self._service, self._endpoint = service, endpoint
        idempotency = idempotency_digest(http.headers.get("idempotency-key"))
        self._is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        self._call: OpenCall = http.state.call
        self.batch = StagedBatch(service.queue, self._call.caller, api, endpoint, idempotency)
        self.flaws: list[Flaw] = []
        self.model: Model | None = None
        self.unknown_model: RequestError | None = None  # fails only its item, in a message batch
        self._is_openai = api == "openai"
        self._ids: set[int] = set()  # their hashes

    @property
    def count(self) -> int:
        return len(self._ids)

    @property
    def is_hopeless(self) -> bool:
        is_over = self.count > batch_items(self._service.settings.queue)
        return is_over or len(self.flaws) >= _MAX_FLAWS

    @asynccontextmanager
    async def staging(self) -> AsyncIterator[None]:
        await self._service.check_batch_budget(self._call.caller, self.batch.idempotency)
        async with self._call.uploading(), self.batch.holding():
            yield

    async def hold(self, number: int, unfinished: int, block: int) -> bool:
        """Reserves memory for a block, and for the entry `number`, which began before it.

        Returns False if that entry is too large.
        """
        memory = self._call.memory
        if unfinished > (limit := memory.budget.max_body):
            message = f"The request is over the limit of {limit >> 20} MiB."
            self.flaws.append(Flaw(Problem.TOO_LARGE.code, message, line=number))
            return False
        if (size := body_cost(unfinished + block) + _ENTRY_BYTES * self.count) > memory.size:
            await memory.resize(size)
        return True

    async def add(self, numbered: Iterable[tuple[int, bytes]]) -> None:
        """Always writes, which keeps a slow upload from being taken for a leftover."""
        threads, account = self._service.thread_pools.background, self._call.caller.account
        numbered, is_last = iter(numbered), False
        while not (is_last or self.is_hopeless):
            some = list(islice(numbered, _AT_ONCE))
            size, is_last = sum(len(text) for _, text in some), len(some) < _AT_ONCE
            entries = await threads.run(partial(self._read_all, some), account, size)
            items = []
            for (number, _), entry in zip(some, entries, strict=True):
                found = entry if isinstance(entry, Flaw) else self._compare(entry)
                if isinstance(found, Item):
                    items.append(found)
                elif len(self.flaws) < _MAX_FLAWS:
                    self.flaws.append(msgspec.structs.replace(found, line=number))
            await self.batch.add([] if self.flaws else items)

    async def submit(self, details: bytes, describe: Callable[[Batch], Struct]) -> Response:
        assert self.model
        batch = await self.batch.submit(self.model.spec.name, details, is_retry=self._is_retry)
        reply = json_response(describe(batch))
        reply.background = BackgroundTask(self.batch.mark_answered, batch)
        return reply

    def _compare(self, entry: _Entry) -> Item | Flaw:
        """Checks an entry against the earlier ones."""
        item, model = entry
        if hash(item.reference) in self._ids:
            name = (item.reference or b"").decode()
            message = f"The `custom_id` {name} is also that of an earlier request."
            return Flaw("duplicate_custom_id", message, "custom_id")
        self._ids.add(hash(item.reference))
        if isinstance(model, RequestError):
            self.unknown_model = self.unknown_model or model
            return Flaw(model.problem.code, model.message, "model") if self._is_openai else item
        if not self.model:
            model.pools.check(self._call.caller.account)
            self.model = model
        if model is not self.model:
            message = (
                f"The `model` is {model.spec.name}, and an earlier request's is "
                f"{self.model.spec.name}. A batch runs on one model."
            )
            return Flaw("mismatched_model", message, "model")
        return item

    def _read_all(self, some: list[tuple[int, bytes]]) -> list[_Entry | Flaw]:
        return [self._read(text) for _, text in checked(some)]

    def _read(self, text: bytes) -> _Entry | Flaw:
        try:
            text.decode()  # a `Raw` is not checked for it
            return self._entry(parse(text, dict[str, Raw]))
        except UnicodeDecodeError:
            return Flaw("invalid_json_line", "The request is not in UTF-8.")
        except RequestError as error:
            reason = error.message.removeprefix("Invalid `body`: ")
            reason = reason.replace(": line 1 column", ", at column")  # of the line, not the file
            place = " on a line of its own" * self._is_openai
            return Flaw("invalid_json_line", f"A request is one JSON object{place}: {reason}")

    def _entry(self, fields: dict[str, Raw]) -> _Entry | Flaw:
        name, custom_id = "body" if self._is_openai else "params", _value(fields.get("custom_id"))
        if not is_custom_id(custom_id, may_be_number=self._is_openai):
            return _wrong(fields, "custom_id", f"text of 1 to {MAX_CUSTOM_ID} characters")
        if self._is_openai and (flaw := self._check_route(fields)):
            return flaw
        if not (body := bytes(fields.get(name, b""))).startswith(b"{"):
            return _wrong(fields, name, "an object, as the route's own body is")
        parts = parse(body, dict[str, Raw])
        prompt = b"".join(parts.get(field, b"") for field in _PROMPT_FIELDS)
        reference = escape_line_breaks(msgspec.json.encode(custom_id))
        return _Entry(Item(body, reference, prompt), self._model(parts))

    def _check_route(self, fields: dict[str, Raw]) -> Flaw | None:
        if (method := str(_value(fields.get("method")) or "POST")).upper() != "POST":
            return Flaw("invalid_method", f"`method` is {method[:80]!r}, and not POST.", "method")
        url = str(_value(fields.get("url")) or self._endpoint)
        if endpoint_of(url) != self._endpoint:
            message = f"`url` is {url[:80]!r}, and the batch's `endpoint` is {self._endpoint}."
            return Flaw("mismatched_endpoint", message, "url")
        return None

    def _model(self, body: dict[str, Raw]) -> Model | RequestError:
        name = _value(body.get("model"))
        try:
            return self._service.model(None if name is None else str(name))
        except RequestError as error:
            return error.with_traceback(None)


def _value(raw: Raw | None) -> Any:
    """Decodes a field that should be short. Failing that, it gives its first bytes."""
    if raw is None:
        return None
    with suppress(msgspec.DecodeError, RecursionError):
        if len(raw) <= 12 * MAX_CUSTOM_ID + 2:
            return msgspec.json.decode(raw)
    return bytes(raw)[:80]


def _wrong(fields: dict[str, Raw], name: str, expected: str) -> Flaw:
    if name not in fields:
        return Flaw("missing_required_parameter", f"`{name}` is missing.", name)
    return Flaw("invalid_value", f"`{name}` should be {expected}.", name)
