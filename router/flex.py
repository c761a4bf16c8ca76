"""The flex tier: a synchronous request waits for the room that a batch item would need."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable
from weakref import WeakValueDictionary

from router.errors import Problem, RequestError
from router.fleet.generation import Generation
from router.placement.headroom import background_slots
from router.placement.view import WorkerView
from router.request import Caller

_POLL_SECONDS = 0.05  # at most, and at random, or the batch queue could always see room first
_LONGEST_BACKOFF_SECONDS = 5  # since an admin may raise a rate limit meanwhile
_TRANSIENT = Problem.BUSY, Problem.LIMITED, Problem.UNAVAILABLE


class FlexQueue:
    """Each key's requests start in order. Only the first is tokenized, and looks for room."""

    def __init__(self, decoders: Callable[[str], list[WorkerView]]) -> None:
        self._decoders = decoders  # of an account
        self._turns: WeakValueDictionary[Caller, asyncio.Lock] = WeakValueDictionary()
        self.busy_threshold = 1.0  # follows the batch queue's

    @property
    def accounts(self) -> Iterable[str]:
        """Those that wait, for which a group that is scaled to zero must start a worker."""
        return {caller.account for caller, turn in self._turns.items() if turn.locked()}

    async def start(self, caller: Caller, start: Callable[[], Awaitable[Generation]]) -> Generation:
        async with self._turns.setdefault(caller, asyncio.Lock()):
            while True:
                seconds = random.uniform(0, _POLL_SECONDS)
                if background_slots(self._decoders(caller.account), self.busy_threshold):
                    try:
                        return await start()
                    except RequestError as error:
                        if error.problem not in _TRANSIENT:
                            raise
                        seconds = min(error.retry_after or 0, _LONGEST_BACKOFF_SECONDS)
                await asyncio.sleep(seconds)
