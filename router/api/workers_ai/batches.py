"""The asynchronous API over HTTP."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from router.api.http.delivery import Json, json_response
from router.api.http.parsing import parse, read_query
from router.api.openai.replies import openai_usage
from router.api.workers_ai.items import read_items, response_entry
from router.api.workers_ai.replies import envelope
from router.batch.outbox import timestamp
from router.batch.records import DEFAULT_LIST, MAX_LIST, Batch
from router.batch.submissions import Submission, check_size, idempotency_digest
from router.errors import RequestError, invalid
from router.model import Model
from router.service import Service

_POLL_BYTES = 4 << 10


class BatchQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=MAX_LIST)] = DEFAULT_LIST
    before: str | None = None


class _MaybePoll(Struct):
    request_id: Any = None
    messages: Any = None
    prompt: Any = None
    requests: Any = None


def polled_batch(data: bytearray) -> str | None:
    """None unless the body is a poll. Some clients put a `request_id` in ordinary requests."""
    if len(data) > _POLL_BYTES or b"request_id" not in data.replace(b"\0", b""):
        return None
    try:
        body = parse(data, _MaybePoll)
    except RequestError:
        return None
    if body.request_id is None or body != _MaybePoll(body.request_id):
        return None
    if not isinstance(body.request_id, str):
        raise invalid("request_id", "it should be the text that the submit gave")
    return body.request_id


class Batches:
    def __init__(self, service: Service) -> None:
        self._service, self._queue = service, service.queue

    def routes(self, base: str) -> list[Route]:
        return [
            Route(base + "/batches", self.newest),
            Route(base + "/batches/{request_id}", self.progress),
            Route(base + "/batches/{request_id}/cancel", self.cancel, methods=["POST"]),
        ]

    async def submit(self, http: HttpRequest, model: Model, data: bytearray) -> Response:
        """A repeat has the first one's reply, so that its client goes on to poll."""
        caller, settings = http.state.caller, self._service.settings.queue
        model.pools.check(caller.account)
        check_size(len(data), settings)
        key = idempotency_digest(http.headers.get("idempotency-key"))

        def prepare() -> Submission:
            return Submission(caller, model.spec.name, "http", read_items(data, settings), key)

        given = await self._service.thread_pools.background.run(prepare, len(data))
        batch = await self._queue.submit(given)
        result = {"status": "queued", "request_id": batch.id, "model": batch.model}
        return json_response(envelope(result), 202)

    async def poll(self, http: HttpRequest, name: str) -> Response:
        batch = await self._queue.find(http.state.caller.account, name)
        if not batch.ended:
            return json_response(envelope(_summary(batch)), 202)
        pages = self._pages(batch)
        first = await anext(pages)  # while a failure can still have its status

        async def body() -> AsyncIterator[bytes]:
            yield b'{"result":{"responses":[' + first
            async for page in pages:
                yield b"," + page
            usage = msgspec.json.encode(openai_usage(batch.usage))
            yield b'],"usage":%b},"success":true,"errors":[],"messages":[]}' % usage

        return StreamingResponse(body(), media_type="application/json")

    async def newest(self, http: HttpRequest) -> Response:
        query = read_query(http, BatchQuery)
        found = await self._queue.newest(http.state.caller.account, query.before, query.limit + 1)
        info = {"result_info": {"has_more": len(found) > query.limit}}
        return json_response(envelope(list(map(_summary, found[: query.limit]))) | info)

    async def progress(self, http: HttpRequest) -> Response:
        batch = await self._queue.find(http.state.caller.account, http.path_params["request_id"])
        return json_response(envelope(_summary(batch)))

    async def cancel(self, http: HttpRequest) -> Response:
        batch = await self._queue.cancel(http.state.caller.account, http.path_params["request_id"])
        return json_response(envelope(_summary(batch)))

    async def _pages(self, batch: Batch) -> AsyncIterator[bytes]:
        async for results in self._queue.results(batch):
            yield msgspec.json.encode([response_entry(each, batch.api) for each in results])[1:-1]


def _summary(batch: Batch) -> Json:
    return {
        "status": batch.status,
        "request_id": batch.id,
        "model": batch.model,
        **{name: getattr(batch, name) for name in ("total", "succeeded", "failed", "cancelled")},
        "created_at": timestamp(batch.created),
        "ended_at": timestamp(batch.ended) if batch.ended else None,
    }
