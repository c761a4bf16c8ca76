"""An OpenAI batch's output file and error file, which are rendered from its stored results."""

from collections.abc import AsyncIterator
from functools import partial

import msgspec
from msgspec import Raw, Struct

from router.api.batches.downloads import result_lines
from router.api.batches.entries import Flaw
from router.api.http.types import Json
from router.api.openai.replies import error_reply
from router.batch.files import File, add_outputs, batches_with_files_due
from router.batch.records import Batch, Result, sortable_id, succeeded_bytes
from router.memory import Reservation
from router.service import Service

DAY = 86_400


class Details(Struct):
    """What is stored with an OpenAI batch."""

    input_file_id: str
    metadata: dict[str, str] | None
    output_seconds: int | None
    flaws: list[Flaw] = []


def details_of(batch: Batch) -> Details:
    return msgspec.json.decode(batch.details or b"", type=Details)


def output_id(batch: Batch, *, of_errors: bool) -> str | None:
    """None until the batch has ended, and if the file would be empty."""
    if not batch.ended or not (batch.total - batch.succeeded if of_errors else batch.succeeded):
        return None
    return sortable_id("file-", batch.ended, f"{batch.id[-17:]}{of_errors:d}")


def output_lines(
    service: Service, memory: Reservation, batch: Batch, *, of_errors: bool
) -> AsyncIterator[bytes]:
    line = partial(_error_line if of_errors else _output_line, batch)
    return result_lines(service, memory, batch, line, needs_replies=not of_errors)


async def list_outputs(service: Service, memory: Reservation) -> None:
    """Measures and lists the output files of the account's batches that have ended since last time.

    So ending a batch stays a short transaction, which any router and `baton keys revoke` can make.
    """
    queue, account = service.queue, memory.account
    while due := await queue.read_for(account, batches_with_files_due, account):
        for batch in due:
            files = [await _measure(service, memory, batch, errors) for errors in (False, True)]
            listed = [file for file in files if file]
            await queue.write(add_outputs, batch, listed, durable=False, account=account)


async def _measure(
    service: Service, memory: Reservation, batch: Batch, of_errors: bool
) -> File | None:
    if not (name := output_id(batch, of_errors=of_errors)):
        return None
    if of_errors:
        size = sum([len(p) async for p in output_lines(service, memory, batch, of_errors=True)])
    else:  # lines differ in length only by their `custom_id` and `body`
        size = batch.succeeded * (len(_output_line(batch, Result(0, b"0", None, b"0"))) - 2)
        size += await service.queue.read_for(batch.account, succeeded_bytes, batch)
    kept = service.settings.queue.retention_days * DAY
    seconds, ended = min(kept, details_of(batch).output_seconds or kept), batch.ended or 0
    title = f"{batch.id}_{'error' if of_errors else 'output'}.jsonl"
    return File(
        name, batch.account, title, "batch_output", batch.first, size, ended, ended + seconds
    )


def _output_line(batch: Batch, result: Result) -> bytes:
    is_own = result.error_code is None
    return _line(batch, result, {"status_code": 200, "body": Raw(result.data)}) if is_own else b""


def _error_line(batch: Batch, result: Result) -> bytes:
    if result.error_code is None:
        return b""
    if result.is_cancelled:
        error = {"code": "batch_cancelled", "message": result.data.decode()}
        return _line(batch, result, None, error)
    status, body = error_reply(result.failure())
    return _line(batch, result, {"status_code": status, "body": {"error": body["error"]}})


def _line(batch: Batch, result: Result, response: Json | None, error: Json | None = None) -> bytes:
    """The ids of a batch's lines sort in the order of its input."""
    name = f"batch_req_{batch.id[-18:]}{result.position:06d}"
    line = {"id": name, "custom_id": Raw(result.reference or b"")}
    reply = response and {"request_id": name} | response
    return msgspec.json.encode(line | {"response": reply, "error": error}) + b"\n"
