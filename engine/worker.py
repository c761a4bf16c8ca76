"""A worker: one scheduler, its runner, and its links. It serves either role, and needs no Ray.

All state belongs to the event loop. Only the runner's step and NIXL's calls are on other threads,
so a request is accepted, aborted or leased from without waiting for a step to end.
"""

import asyncio
import logging
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from baton.hashing import reusable_blocks
from baton.link import ROUTER_PURPOSE, Link, listen
from baton.messages import Abort, Command, Load, Peer, Resync, Submit, WorkerInfo
from baton.specs import GroupSpec
from engine.plan import Policy, Sampled
from engine.pool import BlockPool
from engine.reporter import Reporter
from engine.runner import ModelRunner
from engine.scheduler import Plan, Scheduler
from kvtransfer import exchange
from kvtransfer.agent import Agent

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.5  # how late a deadline may be noticed
_STALL_SECONDS = 2  # with nothing running and no room, leases hold the pool for queued readers
_PROBE_TOKENS = 32  # enough that reading the weights no longer hides the cost of a token


class Worker:
    def __init__(self, name: str, group: GroupSpec, policy: Policy, runner: ModelRunner) -> None:
        self._name, self._group, self._policy, self.runner = name, group, policy, runner
        pool = BlockPool(group.kv_blocks)
        self.scheduler = Scheduler(pool, policy)
        self.agent = Agent(name, runner.memory)
        self.exchange = exchange.Exchange(
            self.agent,
            pool,
            self.scheduler,
            block_bytes=runner.memory.block_bytes,
            timeout=group.transfer_timeout,
            on_change=self._changed,
        )
        self._reporter = Reporter(pool)
        self._engine_thread = ThreadPoolExecutor(1, initializer=_name_thread)
        self._wake = asyncio.Event()
        # The best seen, so that one disturbed measurement cannot turn routers away for good.
        self._token_seconds = self._step_seconds = float("inf")

    async def start(self, host: str) -> WorkerInfo:
        await asyncio.wrap_future(self._engine_thread.submit(self._warm_up))
        self._host, key = host, secrets.token_urlsafe()
        handlers = {ROUTER_PURPOSE: self._serve_router, exchange.PURPOSE: self.exchange.serve}
        self._server, address = await listen(host, key, handlers)
        self._tasks = [asyncio.create_task(self._run()), asyncio.create_task(self._tick())]
        return WorkerInfo(
            peer=Peer(self._name, address, key, host),
            model=self._group.model.name,
            group=self._group.name,
            role=self._group.role,
            pid=os.getpid(),
            shard_pids=[os.getpid()],
            kernels=self.runner.kernels.name,
            fingerprint=self.runner.fingerprint,
            block_bytes=self.runner.memory.block_bytes,
            blocks_total=self._group.kv_blocks,
            max_running=self._policy.max_running,
            short_tail=self._policy.short_tail,
        )

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._server.stop(grace=None)
        await self.exchange.close()
        await asyncio.to_thread(self._engine_thread.shutdown)

    @property
    def healthy(self) -> bool:
        return self.agent.alive and not any(task.done() for task in self._tasks)

    def load(self) -> Load:
        load = self.scheduler.load()
        load.leases = len(self.exchange.leases)
        load.kv_bytes_received = (
            self.exchange.pulls.blocks_received * self.runner.memory.block_bytes
        )
        load.failed_transfers = self.exchange.failures
        load.token_seconds, load.step_seconds = self._token_seconds, self._step_seconds
        return load

    async def _run(self) -> None:
        try:
            while True:
                await self._step()
        except Exception:
            logger.exception("The engine failed")
            await self._server.stop(grace=None)  # so that routers fail its requests at once

    async def _step(self) -> None:
        self._wake.clear()
        plan = self.scheduler.plan()
        step = self._engine_thread.submit(self._timed, plan) if plan.spans else None
        for fetch in plan.fetches:
            self.exchange.pulls.reserved(fetch.request, fetch.first, fetch.blocks, time.monotonic())
        # The last step's tokens go out while this one runs.
        self.exchange.advance()
        self._report()
        if step:
            began = time.monotonic()
            self.scheduler.commit(plan, await asyncio.wrap_future(step))
            self.exchange.advance(stepped=True)
            pace = self._policy.pace(self.exchange.waiting_on(self._host)) * self._step_seconds
            if (rest := began + pace - time.monotonic()) > 0:
                self._report()
                await asyncio.sleep(rest)
        elif not plan.fetches:  # which may have ended at once
            await self._wake.wait()

    def _timed(self, plan: Plan) -> list[Sampled]:
        start = time.perf_counter()
        results = self.runner.run(plan.spans)
        self._measure(sum(len(span.tokens) for span in plan.spans), time.perf_counter() - start)
        return results

    def _warm_up(self) -> None:
        for tokens in [1, min(_PROBE_TOKENS, self._policy.step_tokens)] * 2:
            seconds = self.runner.time_step(tokens)
            self._measure(tokens, seconds)

    def _measure(self, tokens: int, seconds: float) -> None:
        self._step_seconds = min(self._step_seconds, seconds)
        self._token_seconds = min(self._token_seconds, seconds / tokens)

    async def _tick(self) -> None:
        stalls = 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            load = self.scheduler.load()
            stalls = stalls + 1 if load.waiting and not load.running else 0
            if stalls * _TICK_SECONDS >= _STALL_SECONDS:
                self.scheduler.abandon_fills()
            # A deadline that passed just after the last plan may have let a waiting request in.
            if self.exchange.leases or self.exchange.pulls or load.waiting:
                self._changed()

    def _changed(self) -> None:
        self.exchange.advance()
        self._wake.set()

    def _report(self) -> None:
        reporter = self._reporter
        reporter.report(self.scheduler.take_notices(), self.load())
        reporter.owners = {k: v for k, v in reporter.owners.items() if self.scheduler.has(k)}

    async def _serve_router(self, router: Link) -> None:
        try:
            self._obey(router, Resync())
            async for command in router.read(Command):
                self._obey(router, command)
                self._changed()
        finally:
            for request in self._reporter.remove(router):
                self.scheduler.abort(request)
            self._changed()

    def _obey(self, router: Link, command: Command) -> None:
        match command:
            case Submit():
                self._reporter.owners[command.request] = router
                if self.scheduler.submit(command) and command.source:
                    hashes = command.hashes[: reusable_blocks(len(command.tokens))]
                    self.exchange.pull(command.source, command.request, hashes)
                self._report()
            case Abort():
                self.scheduler.abort(command.request, command.choice)
            case Resync():
                self._report()
                self._reporter.snapshot(router, self.load())


def _name_thread() -> None:
    """So that `top -H` and the footprint benchmark can tell the engine from what surrounds it."""
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text("baton-engine")
