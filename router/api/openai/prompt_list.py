"""Runs a completion's list of prompts, each as a request of its own, and joins their output."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from router.errors import Problem, RequestError
from router.fleet.generation import Generation
from router.model import Model
from router.open_calls import OpenCall
from router.placement.traffic import TICK_SECONDS
from router.request import Delta, Request, Usage
from router.telemetry.record import Record

_RUNNING_CHOICES = 64  # enough to batch well, and few enough to leave room in the workers' queues
_PATIENCE_SECONDS = 60  # for a busy cluster, while none of the list's own prompts is running


@dataclass
class PromptList:
    model: Model
    prompts: list[str | list[int]]
    call: OpenCall
    route: str

    async def start(self, request: Request, record: Record) -> Generation:
        """Checks every prompt, and starts the first. The call's own record is that prompt's."""
        shown_bytes = await self.model.check_prompts(request, record, self.prompts)
        await self.call.memory.resize(self.call.memory.size + shown_bytes)
        first = await self.model.start(self.request_for(request, 0), record)
        return _ListGeneration(self, request, record, first)

    def request_for(self, request: Request, index: int) -> Request:
        prompt, may_queue = self.prompts[index], request.may_queue or index > 0
        field = f"prompt[{index}]"
        return replace(
            request, prompt=prompt, prompt_field=field, size=len(prompt), may_queue=may_queue
        )


class _ListGeneration(Generation):
    """Starts the later prompts in order, as there is room. The first error ends them all."""

    def __init__(
        self, listed: PromptList, request: Request, record: Record, first: Generation
    ) -> None:
        super().__init__(first.state, self._close)
        self._list, self._request, self._record = listed, request, record
        self.threads, self.unenforced = first.threads, first.unenforced
        self._running: dict[Generation, Record] = {}
        self._unfinished, self._finished_usage = len(listed.prompts), Usage(0, 0, 0)
        self._deltas: dict[int, Delta] = {}
        self._error: Exception | None = None
        self._has_freed = asyncio.Event()
        self._tasks: set[asyncio.Task] = set()
        listed.call.on_stop = self._fail
        self._follow(0, first, record)
        self._spawn(self._start_others)

    @property
    def num_choices(self) -> int:
        return len(self._list.prompts) * self._request.choices

    @property
    def usage(self) -> Usage:
        return sum((generation.usage for generation in self._running), self._finished_usage)

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        while True:
            self.changed.clear()
            error, ended = self._error, not self._unfinished
            deltas, self._deltas = list(self._deltas.values()), {}
            yield deltas
            if error:
                raise error
            if ended:
                return
            await self.changed.wait()

    def final_usage(self, deltas: list[Delta]) -> Usage | None:
        return self.usage if deltas and not self._unfinished else None

    async def _start_others(self) -> None:
        record = self._record
        for index in range(1, len(self._list.prompts)):
            while len(self._running) * self._request.choices >= _RUNNING_CHOICES:
                await self._wait_for_one(None)
            own = Record(protocol="http", headers=record.headers, caller=record.caller)
            own.method, own.route, own.operation = "POST", self._list.route, "text_completion"
            self._follow(index, await self._start(index, own), own)

    async def _start(self, index: int, record: Record) -> Generation:
        """The list has been admitted, so it waits out the load and the limits that it has used."""
        request, since = self._list.request_for(self._request, index), time.monotonic()
        while True:
            try:
                return await self._list.model.start(request, record)
            except RequestError as error:
                since = time.monotonic() if self._running else since
                is_patient = time.monotonic() - since < _PATIENCE_SECONDS
                if error.problem is Problem.LIMITED:
                    await asyncio.sleep(error.retry_after or 0)
                elif error.problem is Problem.BUSY and is_patient:
                    await self._wait_for_one(TICK_SECONDS)
                else:
                    raise

    async def _wait_for_one(self, seconds: float | None) -> None:
        self._has_freed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._has_freed.wait()

    def _follow(self, index: int, generation: Generation, record: Record) -> None:
        self._running[generation] = record
        self._spawn(partial(self._read, generation, index * self._request.choices))

    async def _read(self, generation: Generation, first_choice: int) -> None:
        async for deltas in generation.deltas():
            for delta in deltas:
                index = first_choice + delta.choice
                self._deltas.setdefault(index, Delta(index)).extend(delta)
                self.changed.set()
        self._unfinished -= 1
        self._release(generation)

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception as error:
                self._fail(error)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)

    def _fail(self, error: Exception) -> None:
        if self._error or not self._unfinished:
            return
        self._error = error
        if isinstance(error, RequestError):
            self._record.error = error
            for generation in self._running:  # so that each is billed as if it had failed itself
                self._list.call.dispatcher.fail(generation.state, error)
        self._close()
        self.changed.set()

    def _close(self) -> None:
        self._list.call.on_stop = None
        for task in self._tasks:
            task.cancel()
        for generation in list(self._running):
            self._release(generation)

    def _release(self, generation: Generation) -> None:
        record = self._running.pop(generation)
        self._finished_usage += generation.usage
        generation.close()
        if record is not self._record:
            self._list.model.observer.finish(record)
        self._has_freed.set()
