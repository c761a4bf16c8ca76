"""The handlers of OpenAI's Batch API."""

import time
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.batches.entries import RETRY_HEADERS, Entries, Flaw
from router.api.batches.files import Lifetime, find_file, read_chunks
from router.api.batches.outputs import Details, details_of, output_id
from router.api.batches.pages import ObjectPage
from router.api.batches.splitting import Lines, in_utf8
from router.api.http.parsing import parse, read_query, run_parser
from router.api.http.uploads import read_bytes
from router.api.openapi.document import Operation
from router.batch.files import File
from router.batch.formats import OpenAiEndpoint
from router.batch.records import Batch, list_staged
from router.errors import invalid
from router.service import Service

_Status = Literal["in_progress", "completed", "failed", "cancelled"]
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class ExpiresAfter(Struct):
    seconds: Lifetime
    anchor: Literal["created_at"] = "created_at"


class BatchBody(Struct):
    input_file_id: str
    endpoint: OpenAiEndpoint
    completion_window: Literal["24h"] | None = None
    metadata: _Metadata | None = None
    output_expires_after: ExpiresAfter | None = None


class BatchListQuery(Struct):
    after: Annotated[str, Meta(pattern="^batch_[0-9a-f]{32}$", max_length=38)] | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class BatchErrors(Struct, tag_field="object", tag="list"):
    data: list[Flaw]


class BatchUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class BatchObject(Struct, tag_field="object", tag="batch", kw_only=True):
    id: str
    endpoint: str
    model: str | None
    input_file_id: str
    completion_window: Literal["24h"] = "24h"
    status: _Status
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    in_progress_at: int | None
    expires_at: int
    finalizing_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: None = None
    cancelling_at: int | None
    cancelled_at: int | None
    request_counts: dict[Literal["total", "completed", "failed"], int]
    usage: BatchUsage
    metadata: dict[str, str] | None


async def create_openai_batch(service: Service, http: HttpRequest) -> Response | BatchObject:
    """Queues a file's requests. If a line is at fault, the batch has failed, and none runs."""
    data, threads = await read_bytes(http, is_decoded_at_once=True), service.thread_pools.background
    body = await run_parser(http, lambda: parse(data, BatchBody), len(data), threads)
    file = await find_file(service, http, body.input_file_id)
    if file.purpose != "batch":
        raise invalid("input_file_id", f"the file's purpose is {file.purpose}, and not batch")
    entries = Entries(service, http, "openai", body.endpoint)
    async with entries.staging():
        await _read_lines(service, file, entries)
        seconds = body.output_expires_after.seconds if body.output_expires_after else None
        details = msgspec.json.encode(Details(file.id, body.metadata, seconds, entries.flaws))
        if not entries.flaws:
            return await entries.submit(details, _describe)
        model = entries.model.spec.name if entries.model else ""
        return _describe(await entries.batch.fail(model, details))


async def list_openai_batches(service: Service, http: HttpRequest) -> ObjectPage[BatchObject]:
    """The account's OpenAI batches, newest first."""
    query, account = read_query(http, BatchListQuery), http.state.caller.account
    wanted = account, "openai", query.after, query.limit + 1
    found = await service.queue.read_for(account, list_staged, *wanted)
    page = list(map(_describe, found[: query.limit]))
    return ObjectPage.of(page, has_more=len(found) > query.limit)


async def get_openai_batch(service: Service, http: HttpRequest) -> BatchObject:
    """An OpenAI batch's progress, and its output files once it has ended."""
    return _describe(await _named(service, http))


async def cancel_openai_batch(service: Service, http: HttpRequest) -> BatchObject:
    """Cancels an OpenAI batch's unfinished requests."""
    batch = await _named(service, http)
    return _describe(await service.queue.cancel(batch.account, batch.id))


async def _named(service: Service, http: HttpRequest) -> Batch:
    account = http.state.caller.account
    return await service.queue.find(account, http.path_params["batch_id"], "openai")


async def _read_lines(service: Service, file: File, entries: Entries) -> None:
    lines = Lines()
    async for block in in_utf8(read_chunks(service, file)):
        if not await entries.hold(lines.number, len(lines.rest), len(block)):
            return
        await entries.add(lines.feed(block))
        if entries.is_hopeless:
            return
    await entries.add(lines.feed(b"\n"))
    if not (entries.count or entries.flaws):
        entries.flaws.append(Flaw("empty_file", "The file has no requests."))


def _describe(batch: Batch) -> BatchObject:
    """As at OpenAI, a batch whose requests all failed has still `completed`."""
    details, created = details_of(batch), int(batch.created)
    status: _Status = "cancelled" if batch.status == "cancelled" else "completed"
    status = "failed" if details.flaws else status if batch.ended else "in_progress"
    ended = {status: int(batch.ended or 0)}
    return BatchObject(
        id=batch.id,
        endpoint=batch.endpoint or "",
        model=batch.model or None,
        input_file_id=details.input_file_id,
        status=status,
        errors=BatchErrors(details.flaws) if details.flaws else None,
        output_file_id=output_id(batch, of_errors=False),
        error_file_id=output_id(batch, of_errors=True),
        created_at=created,
        in_progress_at=None if details.flaws else created,
        expires_at=int(batch.window_end(time.time())),
        finalizing_at=ended.get("completed"),
        completed_at=ended.get("completed"),
        failed_at=ended.get("failed"),
        cancelling_at=ended.get("cancelled"),
        cancelled_at=ended.get("cancelled"),
        request_counts={"total": batch.total, "completed": batch.succeeded, "failed": batch.failed},
        usage=BatchUsage(
            batch.input_tokens,
            {"cached_tokens": batch.cached_tokens},
            batch.output_tokens,
            {"reasoning_tokens": batch.reasoning_tokens},
            batch.input_tokens + batch.output_tokens,
        ),
        metadata=details.metadata,
    )


OPERATIONS = [
    Operation("/batches", create_openai_batch, BatchObject, BatchBody, headers=RETRY_HEADERS),
    Operation("/batches", list_openai_batches, ObjectPage[BatchObject], query=BatchListQuery),
    Operation("/batches/{batch_id}", get_openai_batch, BatchObject),
    Operation("/batches/{batch_id}/cancel", cancel_openai_batch, BatchObject, method="POST"),
]
