"""Turns finished replies into warm-ups, one at a time, with CPU and memory that are to spare."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass

from baton.hashing import cache_scope
from baton.messages import Submit
from router.chat.next_turn import Reply
from router.chat.prompt_encoder import Prompt
from router.dispatch.request_state import ModelRouting, RequestState
from router.errors import RequestError
from router.fleet.fleet import Fleet
from router.memory import MemoryBudget, Reservation, body_cost, prompt_cost
from router.placement.view import WorkerView
from router.preprocessor import WARM_UP_ACCOUNT, Preprocessor

logger = logging.getLogger(__name__)

_MAX_WAITING = 32
_MEMORY_MULTIPLE = 1 / 8  # of the router's free memory
# After each rendering it rests this many times as long. A busy router renders slowly, so it also
# renders less often.
_REST = 3


@dataclass
class _Finished:
    submit: Submit
    prompt: Prompt
    reply: Reply
    scope: str
    worker: WorkerView
    memory: Reservation


class NextTurns:
    def __init__(
        self, routing: ModelRouting, preprocessor: Preprocessor, fleet: Fleet, memory: MemoryBudget
    ) -> None:
        self._routing, self._preprocessor = routing, preprocessor
        self._fleet, self._memory = fleet, memory
        self._waiting: deque[_Finished] = deque()
        self._has_work = asyncio.Event()

    def add(self, state: RequestState, prompt: Prompt, reply: Reply, size: int) -> None:
        """Takes a request that has ended, whose body had `size` bytes."""
        worker = self._fleet.workers.get(state.attempt.decode)
        if not (worker and state.log.outcome == "completed" and reply.is_usable):
            return
        if not self._fleet.warm_ups.has_time(worker):
            self._routing.counters.count_warm_up("dropped")
            return
        memory = Reservation(self._memory, WARM_UP_ACCOUNT, _MEMORY_MULTIPLE)
        pixels = sum(len(image.pixels) for image in prompt.images)
        tokens = 2 * (len(prompt.tokens) + state.log.generated)  # of this prompt and the next
        try:
            memory.resize_now(body_cost(size) + prompt_cost(tokens, pixels))
        except RequestError:
            self._routing.counters.count_warm_up("dropped")
            return
        if len(self._waiting) == _MAX_WAITING:  # the oldest is the likeliest to be overtaken
            self._waiting.popleft().memory.release()
            self._routing.counters.count_warm_up("dropped")
        scope = cache_scope(state.account, state.salt)
        self._waiting.append(_Finished(state.submit, prompt, reply, scope, worker, memory))
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            while self._waiting:
                began = time.monotonic()
                await self._warm_up(self._waiting.popleft())
                await asyncio.sleep(_REST * (time.monotonic() - began))
            self._has_work.clear()

    async def _warm_up(self, finished: _Finished) -> None:
        fingerprint = finished.worker.info.fingerprint
        try:
            submit = await self._preprocessor.warm_up(
                finished.submit, finished.prompt, finished.reply, finished.scope, fingerprint
            )
        except Exception:  # no client waits for it, and it must not stop the router
            logger.exception("The next turn of %s could not be rendered.", finished.submit.request)
            return
        finally:
            finished.memory.release()
        if submit:
            self._fleet.warm_up(self._routing, finished.worker, submit)
