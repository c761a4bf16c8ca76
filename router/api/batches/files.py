"""The handlers of OpenAI's Files API."""

import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from msgspec import Meta, Struct, field
from sqlalchemy import Connection
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.api.batches.downloads import download
from router.api.batches.form import MAX_OVERHEAD, Form
from router.api.batches.outputs import DAY, list_outputs, output_id, output_lines
from router.api.batches.pages import ObjectPage
from router.api.http.parsing import read_query, refusal
from router.api.http.uploads import arriving, check_length, make_room
from router.api.openapi.document import Operation
from router.batch import files
from router.batch.files import CHUNK_BYTES, FILE_ID, File
from router.batch.records import sortable_id
from router.batch.staging import Staging
from router.errors import invalid
from router.service import Service
from router.store.tables import chunks

Lifetime = Annotated[int, Meta(ge=3600, le=30 * DAY)]  # seconds
Purpose = Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"]
_BATCH_FILE_SECONDS = 30 * DAY


class FileForm(Struct):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary"})]
    purpose: Purpose
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Lifetime | None = field(default=None, name="expires_after[seconds]")


class FileQuery(Struct):
    purpose: Literal[Purpose, "batch_output", "assistants_output", "fine-tune-results"] | None = (
        None
    )
    after: Annotated[str, Meta(pattern=FILE_ID, max_length=37)] | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"


class FileObject(Struct, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class FileDeleted(Struct, tag_field="object", tag="file"):
    id: str
    deleted: bool = True


async def create_file(service: Service, http: HttpRequest) -> FileObject:
    """Stores a file, and replies once it is on disk."""
    call, settings = http.state.call, service.settings.queue
    form, account = Form(http.headers.get("content-type")), call.caller.account
    limit = int(settings.max_file_size)
    check_length(int(http.headers.get("content-length", 0)) - MAX_OVERHEAD, limit, "file")
    staging = Staging(
        service.queue, call.caller, "file", partial(files.check_room, settings, account)
    )

    async def store_chunk() -> None:
        data, number = bytes(form.data[:CHUNK_BYTES]), staging.first + staging.size // CHUNK_BYTES
        del form.data[:CHUNK_BYTES]
        await staging.write(chunks.c["number", "data"], [(number, data)], len(data))

    async with call.uploading(), staging.holding(limit // CHUNK_BYTES + 1):
        async for piece in arriving(http):
            await make_room(call, len(form.data) + len(piece))
            form.feed(piece)
            check_length(form.size, limit, "file")
            while len(form.data) > CHUNK_BYTES:
                if "purpose" in form.fields:  # it may also follow the file
                    _options(form)
                await store_chunk()
        if not form.is_whole:
            raise invalid("body", "it ends before the form's last boundary")
        options = _options(form)
        if not form.size:
            raise invalid("file", "it is empty")
        await store_chunk()
        seconds = options.seconds or (_BATCH_FILE_SECONDS if options.purpose == "batch" else None)

        def commit(connection: Connection, now: float) -> File:
            names = sortable_id("file-", now), account, options.file, options.purpose
            file = File(*names, staging.first, form.size, now, seconds and now + seconds)
            return files.add_upload(connection, file, settings)

        return _describe(await staging.commit(commit))


async def list_files(service: Service, http: HttpRequest) -> ObjectPage[FileObject]:
    """The account's files, newest first."""
    query, account = read_query(http, FileQuery), http.state.caller.account
    await list_outputs(service, http.state.call.memory)
    wanted = account, query.purpose, query.after, query.limit + 1, query.order == "asc"
    found = await service.queue.read_for(account, files.list_files, *wanted, time.time())
    page = list(map(_describe, found[: query.limit]))
    return ObjectPage.of(page, has_more=len(found) > query.limit)


async def get_file(service: Service, http: HttpRequest) -> FileObject:
    """A file's name, size and times."""
    return _describe(await _named(service, http))


async def get_file_content(service: Service, http: HttpRequest) -> Response:
    """A file's bytes."""
    file, call = await _named(service, http), http.state.call
    if file.is_output:
        batch = await service.queue.read_for(file.account, files.batch_of, file)
        of_errors = file.id == output_id(batch, of_errors=True)
        pieces = output_lines(service, call.memory, batch, of_errors=of_errors)
    else:
        await make_room(call, min(file.size, CHUNK_BYTES))
        pieces = read_chunks(service, file)
    headers = {
        "content-length": str(file.size),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
    }
    return await download(pieces, headers)


async def delete_file(service: Service, http: HttpRequest) -> FileDeleted:
    """Deletes a file. Batches that were made from it go on."""
    file = await _named(service, http)
    await service.queue.write(files.delete_file, file.account, file.id, account=file.account)
    return FileDeleted(file.id)


async def read_chunks(service: Service, file: File) -> AsyncIterator[bytes]:
    for index in range(file.chunks):
        yield await service.queue.read_for(file.account, files.read_chunk, file, index)


async def find_file(service: Service, http: HttpRequest, name: str) -> File:
    account = http.state.caller.account
    await list_outputs(service, http.state.call.memory)
    return await service.queue.read_for(account, files.find_file, account, name, time.time())


async def _named(service: Service, http: HttpRequest) -> File:
    return await find_file(service, http, http.path_params["file_id"])


def _options(form: Form) -> FileForm:
    given = form.fields | ({"file": form.filename} if form.filename else {})
    try:
        return msgspec.convert(given, FileForm, strict=False)
    except msgspec.ValidationError as error:
        raise refusal(error) from None


def _describe(file: File) -> FileObject:
    expires = None if file.expires is None else int(file.expires)
    return FileObject(file.id, file.size, int(file.created), expires, file.name, file.purpose)


OPERATIONS = [
    Operation("/files", create_file, FileObject, FileForm, body_type="multipart/form-data"),
    Operation("/files", list_files, ObjectPage[FileObject], query=FileQuery),
    Operation("/files/{file_id}", get_file, FileObject),
    Operation("/files/{file_id}", delete_file, FileDeleted, method="DELETE"),
    Operation("/files/{file_id}/content", get_file_content, bytes),
]
