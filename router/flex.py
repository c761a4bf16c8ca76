"""The flex tier: a synchronous request waits for the room that a batch item would need."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from weakref import WeakValueDictionary

from router.errors import Problem, RequestError, stopping
from router.fleet.generation import Generation
from router.placement.headroom import background_slots
from router.placement.view import WorkerView
from router.request import Caller, Request
from router.telemetry.record import Record

_POLL_SECONDS = 0.05  # at most, and at random, or the batch queue could always see room first
_LONGEST_BACKOFF_SECONDS = 5  # since an admin may raise a rate limit meanwhile
_TRANSIENT = Problem.BUSY, Problem.LIMITED, Problem.UNAVAILABLE


class FlexQueue:
    """Each key's requests start in order. Only the first is tokenized, and looks for room."""

    def __init__(self, decoders: Callable[[str], list[WorkerView]]) -> None:
        self._decoders = decoders  # of an account
        self._turns: WeakValueDictionary[Caller, asyncio.Lock] = WeakValueDictionary()
        self.busy_threshold = 1.0  # follows the batch queue's
        self._draining = asyncio.Event()

    @property
    def accounts(self) -> Iterable[str]:
        """Those that wait, for which a group that is scaled to zero must start a worker."""
        return {caller.account for caller, turn in self._turns.items() if turn.locked()}

    def drain(self) -> None:
        """Sends the waiting requests to another router, before they start and are cut short."""
        self._draining.set()

    async def start(
        self, request: Request, record: Record, start: Callable[[], Awaitable[Generation]]
    ) -> Generation:
        """Calls `start` whenever there is room, until it succeeds or fails for good."""
        if not request.may_queue:
            request.busy_threshold = self.busy_threshold
            return await start()
        async with self._turns.setdefault(request.caller, asyncio.Lock()):
            while not self._draining.is_set():
                request.busy_threshold = self.busy_threshold
                seconds = random.uniform(0, _POLL_SECONDS)
                if background_slots(self._decoders(request.caller.account), self.busy_threshold):
                    try:
                        return await start()
                    except RequestError as error:
                        if error.problem not in _TRANSIENT:
                            raise
                        seconds = min(error.retry_after or 0, _LONGEST_BACKOFF_SECONDS)
                        record.state = None  # or stopping the call would end only this try
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._draining.wait()
        raise stopping()
