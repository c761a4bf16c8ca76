"""Runs one batch item once, as a background request."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from router.accounts.usage import entry_for
from router.batch.ack_buffer import AckBuffer
from router.batch.acks import Ack, Nack
from router.batch.claims import LOST_WORKER, Task
from router.errors import Problem, RequestError, WorkerLost, crashed
from router.fleet.generation import Generation
from router.limits import MAX_BATCH_VALUES
from router.memory import BACKGROUND, Reservation, body_cost
from router.model import Model
from router.request import Delta, Request
from router.telemetry.record import Record
from router.thread_pool import checked

logger = logging.getLogger(__name__)

Render: TypeAlias = Callable[[Generation, list[Delta]], bytes]

MAX_RESULT_BYTES = 64 << 20
_BACKOFF_SECONDS = 1
_SLICE_BYTES = 256 << 10
_GRPC_BYTES_PER_VALUE = 16  # an estimate, since counting fields takes as long as decoding them
_INLINE_TOKENS = 8192  # with logprobs' alternatives; a larger result is rendered on a thread


@dataclass
class Runnable:
    """What an API makes of a stored item's body."""

    request: Request
    render: Render
    start: Callable[[Request, Record], Awaitable[Generation]]
    reword: Callable[[RequestError], RequestError] | None = None  # into the API's own terms


ItemParser: TypeAlias = Callable[[bytes, Model], Runnable]


class Attempt:
    def __init__(
        self,
        task: Task,
        model: Model,
        parse: ItemParser,
        holder: str,
        threshold: float,
        *,
        acks: AckBuffer,
        on_placed: Callable[[], None],
    ) -> None:
        self.task, self.model, self._parse, self._holder = task, model, parse, holder
        self._threshold, self._acks, self._on_placed = threshold, acks, on_placed
        self.lane, self.began = (model.spec.name, task.caller.account), time.monotonic()
        self.is_placed = False  # true once a worker's load includes the item, or it has failed
        self.is_rejected = False
        self._record = Record(
            protocol="batch", operation="chat", caller=task.caller, model=model.spec.name
        )
        self._generation: Generation | None = None
        self._reword: Callable[[RequestError], RequestError] | None = None

    @property
    def is_generating(self) -> bool:
        return self._generation is not None and not self.is_rejected

    async def run(self) -> Ack | Nack:
        ack = await self._try()
        if self.is_rejected:
            await asyncio.sleep(_BACKOFF_SECONDS)  # avoids a busy loop of claims and rejections
        return ack

    async def _try(self) -> Ack | Nack:
        task_id = self.task.id
        memory = Reservation(self.model.memory, self.task.caller.account, BACKGROUND)
        try:
            memory.resize_now(await self._decoded_size())
            result: bytes | RequestError = await self._generate()
        except WorkerLost:
            return Nack(task_id, self._holder, LOST_WORKER)
        except RequestError as error:
            if error.problem in (Problem.BUSY, Problem.UNAVAILABLE, Problem.NO_DATABASE):
                self.is_rejected = True
                return Nack(task_id, self._holder)
            result = self._record.error = self._reword(error) if self._reword else error
        except Exception:
            logger.exception("A queued request failed.")
            result = self._record.error = crashed()
        finally:
            memory.release()
            self._mark_placed()
            if not self.is_rejected:  # a rejection does not count as an attempt
                self.model.observer.finish(self._record)
        if not self._generation:
            return Ack(task_id, result)
        state = self._generation.state
        entry = entry_for(state, self.model.spec, self.task.caller, time.time())
        if isinstance(result, RequestError) and result.problem.status >= 500:
            entry = replace(entry, price=None)  # the router may have failed after the worker ended
        return Ack(task_id, result, entry)

    async def _decoded_size(self) -> int:
        """A body of many small values grows many times over, and is held until the item ends."""
        body, threads = self.task.body, self.model.thread_pools.background

        def count() -> int:
            starts = checked(range(0, len(body), _SLICE_BYTES))
            return sum(body.count(mark, at, at + _SLICE_BYTES) for at in starts for mark in b",[{")

        if self.task.api == "grpc":
            values = len(body) // _GRPC_BYTES_PER_VALUE
        elif len(body) <= _SLICE_BYTES:
            values = count()
        else:
            values = await threads.run(count, self.task.caller.account, len(body))
        return body_cost(len(body), min(values, MAX_BATCH_VALUES))

    async def _generate(self) -> bytes:
        body, threads = self.task.body, self.model.thread_pools.background
        parse = partial(self._parse, body, self.model)
        item = await threads.run(parse, self.task.caller.account, len(body))
        request, render, self._reword = item.request, item.render, item.reword
        request.caller, request.size = self.task.caller, len(body)
        request.is_background = request.may_queue = True
        request.busy_threshold, request.is_flex = self._threshold, False
        self._generation = generation = await item.start(request, self._record)
        self._mark_placed()
        try:
            result = await self._render(render, generation, await generation.collect())
        finally:
            generation.close()
        if len(result) > MAX_RESULT_BYTES:
            message = f"The result is over the limit of {MAX_RESULT_BYTES >> 20} MiB."
            raise RequestError(Problem.TOO_LARGE, message)
        return result

    async def _render(self, render: Render, generation: Generation, choices: list[Delta]) -> bytes:
        account, state = self.task.caller.account, generation.state
        tokens = state.usage.completion_tokens * (1 + (state.submit.sampling.logprobs or 0))
        tokens += sum(choice.prompt_log.num_values for choice in choices if choice.prompt_log)
        job, is_large = partial(render, generation, choices), tokens > _INLINE_TOKENS
        async with self._acks.room_for(account, MAX_RESULT_BYTES if is_large else 0):
            return await self.model.thread_pools.background.run(job, account) if is_large else job()

    def _mark_placed(self) -> None:
        self.is_placed = True
        self._on_placed()
