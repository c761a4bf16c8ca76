"""Sends files and results from the database, a page at a time."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import StreamingResponse

from router.batch.records import Batch, Result, read_results, reading_cost
from router.memory import Reservation
from router.service import Service

_ERRORS_BYTES = 1 << 20  # a page of error messages, with its copies


async def result_lines(
    service: Service,
    memory: Reservation,
    batch: Batch,
    line: Callable[[Result], bytes],
    *,
    needs_replies: bool = True,
) -> AsyncIterator[bytes]:
    pages = await service.queue.pages(batch)
    cost = reading_cost(pages) if needs_replies else _ERRORS_BYTES
    await memory.resize(max(memory.size, cost))
    for page in pages:
        read = read_results, batch, page.positions, needs_replies
        yield b"".join(map(line, await service.queue.read_for(batch.account, *read)))


async def download(
    pieces: AsyncIterator[bytes], headers: dict[str, str] | None = None
) -> StreamingResponse:
    """Reads the first piece while a failure can still set the status."""

    async def body(first: bytes) -> AsyncIterator[bytes]:
        yield first
        del first
        async for piece in pieces:
            yield piece

    headers = {"x-content-type-options": "nosniff"} | (headers or {})
    return StreamingResponse(
        body(await anext(pieces)), headers=headers, media_type="application/octet-stream"
    )
