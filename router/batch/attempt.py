"""One try at one queued item."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from router.accounts.usage import entry_for
from router.batch.claims import LOST_WORKER, Task
from router.batch.endings import Done, GivenBack
from router.errors import Problem, RequestError, WorkerLost, crashed
from router.fleet.fleet import Generation
from router.model import Model
from router.request import Delta, Request
from router.telemetry.record import Record

logger = logging.getLogger(__name__)

# An API's two halves: an item's body to a request, and a finished reply's choices to a result.
Render: TypeAlias = Callable[[Generation, list[Delta]], bytes]
Reader: TypeAlias = Callable[[bytes, Model], tuple[Request, Render]]

MAX_RESULT_BYTES = 64 << 20
_BUSY_SECONDS = 1


class Attempt:
    def __init__(
        self, task: Task, model: Model, read: Reader, holder: str, threshold: float
    ) -> None:
        self.task, self.model, self._read, self._holder = task, model, read, holder
        self._threshold = threshold
        self.is_refused = False
        self._record = Record(
            protocol="batch", operation="chat", caller=task.caller, model=model.spec.name
        )
        self._generation: Generation | None = None
        self.placed = asyncio.Event()  # it now shows in a worker's load, or never will

    async def run(self) -> Done | GivenBack:
        turn = self.task.turn
        try:
            result: bytes | RequestError = await self._generate()
        except WorkerLost:
            return GivenBack(turn, self._holder, LOST_WORKER)
        except RequestError as error:
            if error.problem in (Problem.BUSY, Problem.UNAVAILABLE):
                self.is_refused = True
                self.placed.set()
                await asyncio.sleep(_BUSY_SECONDS)  # or it would be claimed and refused in a loop
                return GivenBack(turn, self._holder)
            result = self._record.error = error
        except Exception:
            logger.exception("A queued request failed.")
            result = self._record.error = crashed()
        finally:
            self.placed.set()
            if not self.is_refused:  # such a one has not had its try
                self.model.observer.finish(self._record)
        if not self._generation:
            return Done(turn, result)
        lifecycle = self._generation.lifecycle
        return Done(
            turn, result, entry_for(lifecycle, self.model.spec, self.task.caller, time.time())
        )

    async def _generate(self) -> bytes:
        body, offload = self.task.body, self.model.thread_pools.background
        request, render = await offload.run(partial(self._read, body, self.model), len(body))
        request.caller, request.size = self.task.caller, len(body)
        request.is_background = request.may_queue = True
        request.busy_threshold = self._threshold
        self._generation = generation = await self.model.start(request, self._record)
        self.placed.set()
        try:
            choices = await generation.collect()
        finally:
            generation.close()
        result = render(generation, choices)
        if len(result) > MAX_RESULT_BYTES:
            message = f"The result is over the limit of {MAX_RESULT_BYTES >> 20} MiB."
            raise RequestError(Problem.TOO_LARGE, message)
        return result
