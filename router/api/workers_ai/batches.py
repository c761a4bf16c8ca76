"""The HTTP handlers of the asynchronous batch API."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse

from router.api.http.delivery import json_response
from router.api.http.parsing import parse, read_query
from router.api.http.types import Json
from router.api.openai.replies import openai_usage
from router.api.openai.reply_types import CompletionUsage, Envelope
from router.api.workers_ai.items import BatchResponse, read_items, response_entry
from router.batch.outbox import timestamp
from router.batch.records import DEFAULT_LIST, MAX_LIST, Batch, Page, Status, reading_cost
from router.batch.submissions import Submission, check_size, idempotency_digest
from router.errors import RequestError, invalid
from router.model import Model
from router.service import Service
from router.thread_pool import checked

_POLL_BYTES = 4 << 10


class BatchSubmit(Struct):
    """With `queueRequest`. Each is a body of this route, and may have an `external_reference`."""

    requests: list[Json]


class BatchPoll(Struct):
    request_id: str


class BatchQuery(Struct):
    limit: Annotated[int, Meta(ge=1, le=MAX_LIST)] = DEFAULT_LIST
    before: str | None = None


class BatchProgress(Struct):
    """The reply to a submit has only the first three fields."""

    status: Status
    request_id: str
    model: str
    total: int | UnsetType = UNSET
    succeeded: int | UnsetType = UNSET
    failed: int | UnsetType = UNSET
    cancelled: int | UnsetType = UNSET
    created_at: str | UnsetType = UNSET
    ended_at: str | UnsetType | None = UNSET


class BatchEnvelope(Envelope):
    result: BatchProgress


class BatchPage(Envelope):
    result: list[BatchProgress]
    result_info: dict[Literal["has_more"], bool]


class BatchResults(Struct):
    responses: list[BatchResponse]
    usage: CompletionUsage


def polled_batch_id(data: bytearray) -> str | None:
    """Returns None unless the body is a poll. Ordinary requests may have a `request_id` too."""
    if len(data) > _POLL_BYTES or b"request_id" not in data.replace(b"\0", b""):  # UTF-16 too
        return None
    try:
        body = parse(data, dict[str, Any])
    except RequestError:
        return None
    if any(body.get(key) is not None for key in ("messages", "prompt", "requests")):
        return None
    if not isinstance(batch_id := body.get("request_id"), str | None):
        raise invalid("request_id", "it should be the text that the submit gave")
    return batch_id


async def submit_batch(
    service: Service, http: HttpRequest, model: Model, data: bytearray
) -> Response:
    """A repeated submit also says "queued", so that its client goes on to poll."""
    caller, settings = http.state.caller, service.settings.queue
    model.pools.check(caller.account)
    check_size(len(data), settings)
    key = idempotency_digest(http.headers.get("idempotency-key"))
    await service.check_batch_budget(caller, key)

    def prepare() -> Submission:
        return Submission(caller, model.spec.name, "http", read_items(data, settings), key)

    submission = await service.thread_pools.background.run(prepare, caller.account, len(data))
    batch = await service.queue.submit(submission)
    return json_response(BatchEnvelope.of(BatchProgress("queued", batch.id, batch.model)), 202)


async def poll_batch(service: Service, http: HttpRequest, batch_id: str) -> Response:
    """Results can be large, so they are read from the database and sent a page at a time."""
    batch = await service.queue.find(http.state.caller.account, batch_id)
    if not batch.ended:
        return json_response(BatchEnvelope.of(progress_of(batch)), 202)
    pages, memory = await service.queue.pages(batch), http.state.call.memory
    await memory.resize(memory.size + reading_cost(pages))
    first = await _read_page(service, batch, pages[0])  # while a failure can still set the status
    empty = Envelope.of(BatchResults([], openai_usage(batch.usage)))
    head, tail = msgspec.json.encode(empty).split(b"[]", 1)

    async def body(first: bytes) -> AsyncIterator[bytes]:
        yield head + b"[" + first
        del first
        for page in pages[1:]:
            yield b"," + await _read_page(service, batch, page)
        yield b"]" + tail

    return StreamingResponse(body(first), media_type="application/json")


async def _read_page(service: Service, batch: Batch, page: Page) -> bytes:
    results = await service.queue.results(batch, page)

    def encode() -> bytes:
        entries = [response_entry(each, batch.api) for each in checked(results)]
        return msgspec.json.encode(entries)[1:-1]

    if batch.api != "grpc":  # these are stored as JSON, and only copied
        return encode()
    return await service.thread_pools.background.run(encode, batch.account, page.size)


async def list_batches(service: Service, http: HttpRequest) -> BatchPage:
    """The account's batches, newest first."""
    query = read_query(http, BatchQuery)
    found = await service.queue.newest(http.state.caller.account, query.before, query.limit + 1)
    info = {"has_more": len(found) > query.limit}
    return BatchPage.of(list(map(progress_of, found[: query.limit])), result_info=info)


async def get_batch(service: Service, http: HttpRequest) -> BatchEnvelope:
    """A batch's progress."""
    batch = await service.queue.find(http.state.caller.account, http.path_params["request_id"])
    return BatchEnvelope.of(progress_of(batch))


async def cancel_batch(service: Service, http: HttpRequest) -> BatchEnvelope:
    """Cancels a batch's unfinished items."""
    batch = await service.queue.cancel(http.state.caller.account, http.path_params["request_id"])
    return BatchEnvelope.of(progress_of(batch))


def progress_of(batch: Batch) -> BatchProgress:
    counts = batch.total, batch.succeeded, batch.failed, batch.cancelled
    times = timestamp(batch.created), timestamp(batch.ended) if batch.ended else None
    return BatchProgress(batch.status, batch.id, batch.model, *counts, *times)
