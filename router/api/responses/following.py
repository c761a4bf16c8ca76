"""Streams a background response's stored events, from any of them on, on any router."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from starlette.types import Receive, Scope, Send

from router.api.http.delivery import KEEP_ALIVE_SECONDS, stream_start
from router.api.http.types import Json
from router.errors import RequestError, stopping
from router.responses.records import status_of
from router.responses.runner import POLL_SECONDS, STEP_SECONDS
from router.responses.runs import Page
from router.service import Service
from router.store.database import Unavailable

_POLLS_PER_SECOND = 200  # of all of an account's streams; more streams get larger pieces
_END = b"\n\n"  # of a frame; its JSON has no line break
# The API has no event for a cancel, and without a last event it would look like a lost connection.
_LAST_EVENTS = {"completed": "response.completed", "failed": "response.failed"}


@dataclass
class FollowedResponse:
    """An ASGI response. `events` is the number of events that the client has."""

    service: Service
    account: str
    response: str
    events: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(stream_start({}))
        last, streams = b"", self.service.responses.streams
        streams[self.account] += 1
        try:
            async for data in self._frames():
                await send({"type": "http.response.body", "body": data, "more_body": True})
        except RequestError as error:
            last = self._failure(error)
        finally:
            streams[self.account] -= 1
        await send({"type": "http.response.body", "body": last})

    async def _frames(self) -> AsyncIterator[bytes]:
        step, storage = 0, self.service.responses
        sent_at = heard_at = time.monotonic()
        while not self.service.is_stopping:
            page = Page([], None)
            with suppress(Unavailable):  # the response waits for the database too
                page = await storage.page(self.account, self.response, step, self.events)
            if page.object:
                if self.events <= page.events:
                    yield _last_frame(page.object, page.events)
                return
            if page.steps:
                yield self._new_frames(page)
                step, sent_at = page.steps[-1].number + 1, (heard_at := time.monotonic())
            elif time.monotonic() - sent_at >= KEEP_ALIVE_SECONDS:
                yield b": keep-alive" + _END
                sent_at = time.monotonic()
            if not page.has_more:
                is_quiet = time.monotonic() - heard_at > 1
                crowded = storage.streams[self.account] / _POLLS_PER_SECOND
                await asyncio.sleep(max(POLL_SECONDS if is_quiet else STEP_SECONDS, crowded))
        raise stopping()

    def _new_frames(self, page: Page) -> bytes:
        first, *others = page.steps
        frames = first.frames.split(_END)[-1 - (first.events - self.events) :]
        self.events = page.steps[-1].events
        return b"".join([_END.join(frames), *(step.frames for step in others)])

    def _failure(self, error: RequestError) -> bytes:
        """It is not an event of the response, so it repeats the last one's number."""
        cause = {"code": error.problem.code, "message": error.message, "param": None}
        return _frame({"type": "error", "sequence_number": self.events - 1, "error": cause} | cause)


def _last_frame(response: bytes, number: int) -> bytes:
    kind = _LAST_EVENTS.get(status_of(response), "response.incomplete")
    return _frame({"type": kind, "response": msgspec.Raw(response), "sequence_number": number})


def _frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b" % (event["type"].encode(), msgspec.json.encode(event)) + _END
