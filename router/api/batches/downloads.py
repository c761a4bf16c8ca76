"""Sends files and results from the database, a page at a time."""

from collections.abc import AsyncIterator, Callable

from starlette.responses import StreamingResponse

from router.batch.records import Batch, Result, read_results, reading_cost
from router.memory import Reservation
from router.service import Service

_ERRORS_BYTES = 1 << 20  # a page of error messages, with its copies


def escape_line_breaks(json: bytes) -> bytes:
    """JSON allows these in a string, but `str.splitlines` and the SDKs' `iter_lines` split at them.

    Replies and ids are stored escaped, since an output file's size is summed from theirs.
    """
    for each in "\x85\u2028\u2029":
        json = json.replace(each.encode(), b"\\u%04x" % ord(each))
    return json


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
        lines = map(line, await service.queue.read_for(batch.account, *read))
        yield b"".join(map(escape_line_breaks, lines))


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
