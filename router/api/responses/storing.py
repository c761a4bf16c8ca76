"""A reply that is stored before its client sees it end."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from router.api.http.types import Json
from router.api.responses.replies import ResponseObject, ResponseReply, past_items
from router.errors import RequestError
from router.fleet.generation import Generation
from router.request import Delta, Usage
from router.responses.space import Turn
from router.responses.storage import ASKED_SECONDS, UNASKED_SECONDS, Storage


class StoringReply(ResponseReply):
    def __init__(self, storage: Storage, turn: Turn, request_id: str, **arguments: Any) -> None:
        super().__init__(request_id, **arguments, store=True)
        self._storage, self._turn = storage, turn
        self._last: Json = {}
        self._bill: Callable[[], Awaitable[None]] | None = None

    def attach(self, generation: Generation) -> None:
        """Puts off the bill until `settle`, since a reply that cannot be stored may be free."""
        if bill := generation.before_end:

            async def bill_a_failure() -> None:
                if generation.state.log.error:
                    await bill()

            self._bill, generation.before_end = bill, bill_a_failure

    def whole(self, choices: list[Delta], usage: Usage) -> ResponseObject:
        self.chunks(choices, usage)
        return self._last["response"]

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        events = super().chunks(deltas, usage)
        if usage:
            self._last, self.count = events.pop(), self.count - 1
        return events

    async def settle(self, generation: Generation) -> None:
        response, turn, is_asked = self._last["response"], self._turn, self._body.store
        turn.object, turn.output = msgspec.json.encode(response), past_items(response)
        try:
            if is_asked or not self._storage.is_down:
                await self._storage.save(turn, ASKED_SECONDS if is_asked else UNASKED_SECONDS)
            else:
                response.store = False
        except RequestError as error:
            if is_asked:
                generation.state.log.error = error  # so it is billed and logged as a failure
                raise
            response.store = False
        finally:
            if self._bill:
                await self._bill()
        if self._body.stream:
            self.ending = self.frames([self._last])

    def failure(self, error: RequestError) -> list[Json]:
        (event,) = super().failure(error)
        event["response"].store = False
        return [event]
