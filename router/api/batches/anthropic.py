"""The handlers of Anthropic's Message Batches API."""

import asyncio
import time
from dataclasses import replace
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Raw, Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.anthropic.replies import AnthropicError, anthropic_error
from router.api.batches.downloads import download, result_lines
from router.api.batches.entries import RETRY_HEADERS, Entries, Flaw
from router.api.batches.pages import IdPage
from router.api.batches.splitting import ListedObjects, in_utf8
from router.api.http.parsing import parse, read_query, run_parser
from router.api.http.types import Json
from router.api.http.uploads import read_blocks
from router.api.openapi.document import Operation
from router.batch.formats import MESSAGES
from router.batch.outbox import timestamp
from router.batch.records import Batch, Result, list_staged
from router.batch.staged_batches import staged_bytes
from router.batch.submissions import delete_batch
from router.errors import Problem, RequestError, invalid
from router.service import Service

_Id = Annotated[str, Meta(pattern="^msgbatch_[0-9a-f]{32}$", max_length=41)]
_Count = Literal["processing", "succeeded", "errored", "canceled", "expired"]
_SLICE_BYTES = 128 << 10  # split between two turns of the event loop


class MessageBatchRequest(Struct):
    custom_id: str
    params: Json


class MessageBatchBody(Struct):
    """Each request's `params` are a body of the Messages route."""

    requests: list[MessageBatchRequest]


class _Outline(Struct):
    requests: list[dict[str, Raw]]


class MessageBatchQuery(Struct):
    before_id: _Id | None = None
    after_id: _Id | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 20


class MessageBatch(Struct, tag="message_batch", kw_only=True):
    id: str
    processing_status: Literal["in_progress", "ended"]
    request_counts: dict[_Count, int]
    created_at: str
    expires_at: str
    ended_at: str | None
    cancel_initiated_at: str | None
    archived_at: None = None
    results_url: str | None


class DeletedMessageBatch(Struct, tag="message_batch_deleted"):
    id: str
    message_batch_id: str


async def create_message_batch(service: Service, http: HttpRequest) -> Response:
    """Queues Messages requests, and replies once they are on disk."""
    blocks = read_blocks(http, staged_bytes(service.settings.queue))
    entries, objects = Entries(service, http, "anthropic", MESSAGES), ListedObjects()
    async with entries.staging():
        async for block in in_utf8(blocks):
            if await entries.hold(entries.count, len(objects.rest), len(block)):
                await entries.add(enumerate(await _split(objects, block), entries.count))
            if objects.outline.lstrip().startswith(b"["):
                raise invalid("body", 'it should be {"requests": [...]}, and not a bare list')
            if entries.flaws:
                raise _refusal(entries.flaws[0])
        outline, threads = objects.outline, service.thread_pools.background
        if objects.rest:
            raise invalid("body", f"it is not valid JSON: request {entries.count} does not end")
        listed = await run_parser(http, lambda: parse(outline, _Outline), len(outline), threads)
        if len(listed.requests) != entries.count:
            raise invalid("body", "it should have one list of objects, `requests`")
        if not entries.model:
            raise entries.unknown_model or invalid("requests", "it needs at least one request")
        return await entries.submit(b"", _describe)


async def list_message_batches(service: Service, http: HttpRequest) -> IdPage[MessageBatch]:
    """The account's message batches, newest first."""
    query, account = read_query(http, MessageBatchQuery), http.state.caller.account
    if query.before_id and query.after_id:
        raise invalid("before_id", "it cannot be given with `after_id`")
    start, is_backwards = query.before_id or query.after_id, bool(query.before_id)
    wanted = account, "anthropic", start, query.limit + 1, is_backwards
    found = await service.queue.read_for(account, list_staged, *wanted)
    page = list(map(_describe, found[: query.limit]))[:: -1 if is_backwards else 1]
    return IdPage.of(page, has_more=len(found) > query.limit)


async def get_message_batch(service: Service, http: HttpRequest) -> MessageBatch:
    """A message batch's progress."""
    return _describe(await _named(service, http))


async def cancel_message_batch(service: Service, http: HttpRequest) -> MessageBatch:
    """Cancels a message batch's unfinished requests."""
    batch = await _named(service, http)
    return _describe(await service.queue.cancel(batch.account, batch.id))


async def delete_message_batch(service: Service, http: HttpRequest) -> DeletedMessageBatch:
    """Deletes a message batch that has ended, with its results."""
    batch = await _named(service, http)
    await service.queue.write(delete_batch, batch.account, batch.id, account=batch.account)
    return DeletedMessageBatch(batch.id, batch.id)


async def get_message_batch_results(service: Service, http: HttpRequest) -> Response:
    """JSON Lines of an ended message batch's results, in the order of its requests."""
    if not (batch := await _named(service, http)).ended:
        raise RequestError(Problem.INVALID, "The batch has not ended, so it has no results yet.")
    lines = result_lines(service, http.state.call.memory, batch, _result_line)
    return await download(lines)


async def _named(service: Service, http: HttpRequest) -> Batch:
    account = http.state.caller.account
    return await service.queue.find(account, http.path_params["batch_id"], "anthropic")


async def _split(objects: ListedObjects, block: bytes) -> list[bytes]:
    found = []
    for at in range(0, len(block), _SLICE_BYTES):
        found += objects.feed(block[at : at + _SLICE_BYTES])
        await asyncio.sleep(0)
    return found


def _refusal(flaw: Flaw) -> RequestError:
    problem = Problem.TOO_LARGE if flaw.code == Problem.TOO_LARGE.code else Problem.INVALID
    return RequestError(problem, f"requests[{flaw.line}]: {flaw.message}")


def _describe(batch: Batch) -> MessageBatch:
    """As at Anthropic, every request counts as `processing` until the whole batch has ended.

    `results_url` is relative to the client's base URL, since a proxy may hide that from the router.
    """
    ended = timestamp(batch.ended) if batch.ended else None
    counts = (
        (0, batch.succeeded, batch.failed, batch.cancelled) if ended else (batch.total, 0, 0, 0)
    )
    return MessageBatch(
        id=batch.id,
        processing_status="ended" if ended else "in_progress",
        request_counts=dict(zip(get_args(_Count), (*counts, 0), strict=True)),
        created_at=timestamp(batch.created),
        expires_at=timestamp(batch.window_end(time.time())),
        ended_at=ended,
        cancel_initiated_at=ended if batch.status == "cancelled" else None,
        results_url=ended and f"/v1/messages/batches/{batch.id}/results",
    )


def _result_line(result: Result) -> bytes:
    outcome: Json = {"type": "succeeded", "message": Raw(result.data)}
    if result.is_cancelled:
        outcome = {"type": "canceled"}
    elif result.error_code is not None:
        if (error := result.failure()).problem is Problem.TOO_LARGE:  # a type that results lack
            error.problem = Problem.INVALID
        outcome = {"type": "errored", "error": anthropic_error(error)[1]}
    return (
        msgspec.json.encode({"custom_id": Raw(result.reference or b""), "result": outcome}) + b"\n"
    )


_OPERATIONS = [
    Operation("", create_message_batch, MessageBatch, MessageBatchBody, headers=RETRY_HEADERS),
    Operation("", list_message_batches, IdPage[MessageBatch], query=MessageBatchQuery),
    Operation("/{batch_id}", get_message_batch, MessageBatch),
    Operation("/{batch_id}", delete_message_batch, DeletedMessageBatch, method="DELETE"),
    Operation("/{batch_id}/cancel", cancel_message_batch, MessageBatch, method="POST"),
    Operation("/{batch_id}/results", get_message_batch_results, bytes),
]
OPERATIONS = [
    replace(each, path=f"/messages/batches{each.path}", error=AnthropicError)
    for each in _OPERATIONS
]
