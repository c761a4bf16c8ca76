"""A worker: one scheduler, its runner, and its links. It serves either role, and needs no Ray.

All state belongs to the event loop. Only the runner's step and NIXL's calls are on other threads,
so a request is accepted, aborted or leased from without waiting for a step to end.
"""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from baton.link import ROUTER_PURPOSE, Link, listen
from baton.messages import Command, GpuUse, Load, Peer, Resync, Submit, WorkerInfo
from baton.rates import Rates, Tier
from baton.specs import GroupSpec
from engine.distributed.lockstep import Lockstep
from engine.runner.gpu import Gauge
from engine.runner.grammar import Grammars
from engine.runner.model_runner import ModelRunner
from engine.runner.overlap import Ended, Overlap
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration, first_rates
from engine.scheduler.offload import OffloadManager
from engine.scheduler.plan import GrammarMatcher, ImageSlot, Policy, Span
from engine.scheduler.scheduler import TICK_SECONDS, Plan, Scheduler
from engine.scheduler.speculation import Speculator
from engine.worker.commands import CommandHandler
from engine.worker.offload_worker import OffloadWorker
from kvtransfer import exchange
from kvtransfer.shards import Shards

logger = logging.getLogger(__name__)

_STEPS_FOR_AN_IMAGE = 10
# Enough that reading the weights no longer hides the cost of a token.
_PROBE_TOKENS = {"cpu": 32, "cuda": 2048}
_PROBE_WORK = 8 << 30  # tokens x bytes of weights; a small model needs more to outweigh Python


class Worker:
    def __init__(
        self,
        name: str,
        group: GroupSpec,
        policy: Policy,
        runner: ModelRunner,
        shards: Shards,
        tiers: dict[Tier, BlockPool],
        engine_thread: Executor,
        lockstep: Lockstep | None,
    ) -> None:
        self._name, self._group, self._policy, self.runner = name, group, policy, runner
        self._engine_thread, self._lockstep = engine_thread, lockstep
        self._overlap = Overlap(runner) if group.overlaps else None
        self._started: Plan | None = None  # overlapped, and not yet committed
        self._gauge = Gauge(runner.kernels.device) if group.device == "cuda" else None
        self._gpu: GpuUse | None = None
        pool = BlockPool(len(runner.memory.blocks) - 1)
        self.calibration = Calibration(Rates())
        self.tiers = OffloadManager(pool, tiers, self.calibration)
        self._spare = BackgroundBudget(self.calibration)
        drafter = policy.drafter()
        drafts = Speculator(drafter, self.calibration, pool) if drafter else None
        self.scheduler = Scheduler(
            pool, policy, self.tiers, self._spare, drafts, looks_ahead=group.overlaps
        )
        self._offload_worker = OffloadWorker(
            self.tiers,
            shards,
            self.scheduler,
            self.calibration,
            group.transfer_timeout,
            self._changed,
        )
        self._block_bytes = group.model.kv.block_bytes
        self.exchange = exchange.Exchange(
            shards,
            pool,
            self.scheduler,
            runner.images,
            block_bytes=self._block_bytes,
            timeout=group.transfer_timeout,
            on_change=self._changed,
            on_read=self.calibration.fetched,
        )
        self.commands = CommandHandler(
            self.scheduler, tiers, self._spare, self.exchange, self.load, self._matchers
        )
        self.grammars: Grammars | None = None
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._step_began: float | None = None
        self._shortest_step = 0.0

    async def start(self, host: str, fingerprint: bytes, pids: list[int]) -> WorkerInfo:
        await asyncio.wrap_future(self._engine_thread.submit(self._warm_up))
        self._host, key, group = host, secrets.token_urlsafe(), self._group
        handlers = {ROUTER_PURPOSE: self._serve_router, exchange.PURPOSE: self.exchange.serve}
        self._server, address = await listen(host, key, handlers)
        return WorkerInfo(
            peer=Peer(self._name, address, key, host),
            model=group.model.name,
            edition=group.model.edition,
            group=group.name,
            role=group.role,
            pid=pids[0],
            shard_pids=pids,
            kernels=self.runner.kernels.name,
            fingerprint=fingerprint,
            block_bytes=self._block_bytes,
            blocks_total=self.scheduler.pool.size,
            tier_blocks={tier: pool.size for tier, pool in self.tiers.pools.items()},
            step_tokens=self._policy.step_tokens,
            max_running=self._policy.max_running,
            short_tail=self._policy.short_tail,
            hardware=f"{group.device}@{host}" if group.shares_hardware else "",
        )

    async def run(self) -> None:
        """Ends only by failing or being cancelled."""
        works = self._run_steps(), self._tick(), self._offload_worker.run()
        tasks = [asyncio.create_task(work) for work in works]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def drain(self) -> None:
        self.commands.drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._group.drain_timeout):
                await self._drained.wait()

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        await self.exchange.close()
        if self.grammars:
            self.grammars.close()
        if self.runner.images:
            self.runner.images.close()

    def wake(self) -> None:
        self._wake.set()

    def load(self) -> Load:
        load = self.scheduler.load()
        load.leases = len(self.exchange.leases)
        load.kv_bytes_received = self.exchange.pulls.blocks_received * self._block_bytes
        load.kv_read_seconds = self.exchange.pulls.read_seconds
        load.images_encoded = self.runner.images.encoded if self.runner.images else 0
        load.grammars_compiled = self.grammars.compiled if self.grammars else 0
        load.failed_transfers = self.exchange.failures
        load.gpu = self._gpu
        load.blocks_loaded, load.failed_copies = self.tiers.blocks_loaded, self.tiers.failures
        load.rates, load.prompt_steps = self.calibration.rates, self.calibration.prompt_steps
        return load

    async def _run_steps(self) -> None:
        while True:
            await self._step()

    async def _step(self) -> None:
        self._wake.clear()
        plan = self.scheduler.plan()
        is_due = self._lockstep.is_due(bool(plan.spans)) if self._lockstep else bool(plan.spans)
        spans = plan.spans if is_due else None
        step = self._engine_thread.submit(self._compute, spans) if is_due or self._started else None
        for fetch in plan.fetches:
            self.exchange.pulls.reserved(fetch.request, fetch.first, fetch.blocks, time.monotonic())
        for slot in plan.images:
            self._fill(slot)
        # The last step's tokens go out while this one runs.
        self.exchange.advance()
        self._offload_worker.advance()
        self.commands.report()
        if step:
            self._step_began = began = time.monotonic()
            ended = await asyncio.wrap_future(step)
            self._step_began = None
            due = plan if plan.spans else None
            if self._overlap:
                due, self._started = self._started, due
            if due and ended:
                self.scheduler.commit(due, ended.results)
                self.exchange.advance(stepped=True)
                self._offload_worker.advance()
                self.calibration.stepped(ended.spans, ended.seconds)
                self._shortest_step = min(self._shortest_step, ended.seconds)
                await self._keep_pace(began)
        elif not (plan.fetches or plan.images):  # which may have been dealt with at once
            await self._wake.wait()

    def _fill(self, slot: ImageSlot) -> None:
        def on_done(result: asyncio.Future) -> None:
            if not result.cancelled() and (error := result.exception()):
                logger.error("An image could not be encoded", exc_info=error)
                self.scheduler.fail(slot.request, "image", type(error).__name__)
            if is_background:
                self._spare.encoded(time.monotonic() - began)
            self._changed()

        assert self.runner.images
        is_background, began = self.scheduler.is_background(slot.request), time.monotonic()
        if encoding := self.runner.images.fill(slot):
            asyncio.wrap_future(encoding).add_done_callback(on_done)

    async def _keep_pace(self, began: float) -> None:
        # In lockstep, one worker's rest would hold up all the others.
        backlog = 0 if self._lockstep else self.exchange.waiting_on(self._host)
        if (
            rest := began + self._policy.pace(backlog) * self._shortest_step - time.monotonic()
        ) > 0:
            self.commands.report()
            await asyncio.sleep(rest)

    def _compute(self, spans: list[Span] | None) -> Ended | None:
        """Runs a step, unless given None. With overlap, what ends is the one before."""
        if spans is not None and self._lockstep and not self._lockstep.agree(bool(spans)):
            spans = None
        if self._overlap:
            return self._overlap.advance(spans)
        if spans is None:
            return None
        start = time.perf_counter()
        return Ended(self.runner.run(spans), spans, time.perf_counter() - start)

    def _warm_up(self) -> None:
        if self._policy.generates:  # not on demand: it holds the GIL for a second
            self.grammars = Grammars(self._group.model)
        group = self._group
        probe = max(_PROBE_TOKENS[group.device], _PROBE_WORK // max(group.rank_bytes, 1))
        probe = min(probe, self._policy.step_tokens)
        times = [self.runner.time_step(tokens) for tokens in [1, probe] * 2]
        self._shortest_step = min(times[::2])
        self.calibration.rates = first_rates(group, self._shortest_step, probe, min(times[1::2]))

    async def _tick(self) -> None:
        timeout = self._group.step_timeout
        while True:
            await asyncio.sleep(TICK_SECONDS)
            encoding_since = self.runner.images.encoding_since if self.runner.images else None
            _check_age("a step", self._step_began, timeout)
            _check_age("an image", encoding_since, _STEPS_FOR_AN_IMAGE * timeout)
            if encoding_since:
                self.exchange.advance(stepped=True)  # so that readers know that it is at work
            if self._gauge:
                self._gpu = await asyncio.to_thread(self._gauge.read)
            load = self.commands.tick()
            if self.commands.is_drained:
                self._drained.set()
            # A deadline that passed just after the last plan may have let a waiting request in.
            if self.exchange.leases or self.exchange.pulls or load.waiting or load.background:
                self._changed()

    def _changed(self) -> None:
        self.exchange.advance()
        self._wake.set()

    async def _serve_router(self, router: Link) -> None:
        try:
            self.commands.handle(router, Resync())
            async for command in router.read(Command):
                self.commands.handle(router, command)
                self._changed()
        finally:
            self.commands.leave(router)
            self._changed()

    def _matchers(self, submit: Submit) -> list[GrammarMatcher] | None:
        if not (submit.grammar and self.grammars):
            return None
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self.wake)
        return [*self.grammars.matchers(submit, wake)]


def _check_age(what: str, began: float | None, limit: float) -> None:
    if began and time.monotonic() - began > limit:
        raise TimeoutError(f"{what} has taken over the {limit:g} s that step_timeout allows it")
