"""Sends a generation to its client, whole or as server-sent events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from router.api.http.types import Json
from router.errors import RequestError
from router.fleet.generation import Generation
from router.request import Delta, Request, Usage
from router.telemetry.record import Record

KEEP_ALIVE_SECONDS = 10.0


class Reply(ABC):
    """Formats generated output for one API. An instance serves one request."""

    ending = b""  # the last frame of a stream that did not fail
    names_events = False  # whether each frame has an `event:` line with the object's `type`
    running_usage: Callable[[Usage], Any] | None = None  # set to put the usage in every chunk

    @abstractmethod
    def whole(self, choices: list[Delta], usage: Usage) -> Any:
        """Returns the body of a non-streamed reply, as a Struct."""

    @abstractmethod
    def opening(self, choices: int, usage: Usage) -> Iterable[Json]:
        """Returns the first events of a stream, when only the prompt's length is known."""

    @abstractmethod
    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        """Returns the events for new output. `usage` is given only with the last deltas."""

    @abstractmethod
    def failure(self, error: RequestError) -> list[Json]:
        """Returns the events that end a stream that failed."""

    def attach(self, generation: Generation) -> None:  # noqa: B027
        """Runs before any output is read."""

    async def settle(self, generation: Generation) -> None:  # noqa: B027
        """Runs before a whole reply or a stream's `ending` is sent. It may still fail the reply."""

    def frames(self, objects: Iterable[Json]) -> bytes:
        return b"".join(
            (b"event: %b\n" % item["type"].encode() if self.names_events else b"")
            + b"data: %b\n\n" % msgspec.json.encode(item)
            for item in objects
        )


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def stream_start(headers: dict[str, str]) -> Message:
    headers = headers | {
        "content-type": "text/event-stream",
        "cache-control": "no-cache",
        "x-accel-buffering": "no",
    }
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http.response.start", "status": 200, "headers": raw}


@dataclass
class GenerationResponse:
    """An ASGI response that starts its own generation, so that it can always close it."""

    start: Callable[[Request, Record], Awaitable[Generation]]
    request: Request
    stream: bool
    make_reply: Callable[[str], Reply]  # takes the request's id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request.is_streamed = self.stream
        generation = await self.start(self.request, scope["state"]["record"])
        try:
            state = generation.state
            reply = self.make_reply(state.submit.request)
            reply.attach(generation)
            headers = generation.headers
            scope["state"]["reply_headers"] = dict(headers)  # for an error reply, if one follows
            if self.stream:
                await _EventStream(generation, send).run(reply, headers)
            else:
                choices, usage = await generation.collect(), generation.usage
                whole = await generation.render(partial(reply.whole, choices, usage), choices)
                await reply.settle(generation)
                response = await generation.render(
                    partial(json_response, whole, headers=headers), choices
                )
                await response(scope, receive, send)
        finally:
            generation.close()


class _EventStream:
    def __init__(self, generation: Generation, send: Send) -> None:
        self._generation = generation
        self._send = send
        self._last_write = time.monotonic()

    async def run(self, reply: Reply, headers: dict[str, str]) -> None:
        await self._send(stream_start(headers))
        at_start = replace(self._generation.usage, completion_tokens=0, reasoning_tokens=0)
        opening = reply.opening(self._generation.num_choices, at_start)
        await self._write(self._frames(reply, opening, at_start) or b": admitted\n\n")
        timer = asyncio.create_task(self._wake_when_silent())
        try:
            async for deltas in self._generation.deltas():
                usage = self._generation.final_usage(deltas)
                job = partial(self._chunk_frames, reply, deltas, usage)
                if data := await self._generation.render(job, deltas):
                    await self._write(data)
                elif time.monotonic() - self._last_write >= KEEP_ALIVE_SECONDS:
                    await self._write(b": keep-alive\n\n")
            await reply.settle(self._generation)
        except RequestError as error:
            # No [DONE] may follow: some clients skip the error frame, and would see a clean end.
            await self._write(reply.frames(reply.failure(error)), more=False)
        else:
            await self._write(reply.ending, more=False)
        finally:
            timer.cancel()

    def _chunk_frames(self, reply: Reply, deltas: list[Delta], usage: Usage | None) -> bytes:
        return self._frames(reply, reply.chunks(deltas, usage), usage)

    def _frames(self, reply: Reply, chunks: Iterable[Json], usage: Usage | None) -> bytes:
        if reply.running_usage:
            so_far = {"usage": reply.running_usage(usage or self._generation.usage)}
            chunks = [chunk | so_far for chunk in chunks]
        return reply.frames(chunks)

    async def _write(self, data: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self._last_write = time.monotonic()

    async def _wake_when_silent(self) -> None:
        """Wakes `run` to send keep-alives. One timer is cheaper than a timeout for every token."""
        while True:
            await asyncio.sleep(max(0.05, self._last_write + KEEP_ALIVE_SECONDS - time.monotonic()))
            self._generation.changed.set()
