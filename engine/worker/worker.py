"""A prefill or decode worker: an `EngineCore` with a model runner and real links. It needs no Ray.

All state belongs to the event loop. Only the runner's step and NIXL's calls run on other threads,
so a request is accepted, aborted or leased from without waiting for a step to end.
"""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Executor
from contextlib import suppress
from itertools import islice

from cachetools import TTLCache

from baton.link import ROUTER_PURPOSE, Link, listen
from baton.messages import Command, GpuUse, Load, Peer, Resync, Submit, Tenant, WorkerInfo
from baton.pauses import PauseBound
from baton.specs import GroupSpec
from engine.distributed.lockstep import Lockstep
from engine.runner.gpu import GpuMonitor
from engine.runner.grammar import Grammars
from engine.runner.model_runner import ModelRunner
from engine.scheduler.batch import Plan, Policy
from engine.scheduler.calibration import initial_rates, with_draft_rates
from engine.scheduler.offload import TierCopy
from engine.scheduler.plan import GrammarMatcher, ImageSlot, StepOutput
from engine.worker.commands import TICK_SECONDS, CommandHandler
from engine.worker.core import EngineCore, States
from engine.worker.offload_worker import OffloadWorker, Tiers
from kvtransfer import exchange
from kvtransfer.shards import Shards

logger = logging.getLogger(__name__)

_IMAGE_TIMEOUT_STEPS = 10
# How long a step waits for a grammar. A late mask wastes its row of the step, so the wait is longer
# while no other account can be delayed by it.
_GRAMMAR_SECONDS, _LONE_GRAMMAR_SECONDS = 0.001, 0.02
_SHARED_SECONDS = 10  # for which an account that has left is expected back
_NEIGHBOUR_SECONDS = 300  # the same for short steps, which cost less. An agent pauses for its tools
# On a shared worker, a step of only slow grammars first waits for this many times the last step's
# length. So another account's new request usually finds the worker free.
_REST_STEPS, _MAX_REST_SECONDS = 3, 0.1
# Tokens in the timed warm-up step: enough for their compute to outweigh reading the weights.
_PROBE_TOKENS = {"cpu": 32, "cuda": 2048}
_PROBE_WORK = 8 << 30  # tokens x bytes of weights; a small model needs more to outweigh Python


class Worker(EngineCore):
    def __init__(
        self,
        name: str,
        group: GroupSpec,
        policy: Policy,
        runner: ModelRunner,
        shards: Shards,
        tiers: Tiers,
        engine_thread: Executor,
        lockstep: Lockstep | None,
    ) -> None:
        num_blocks = len(runner.memory.blocks) - 1
        bound = PauseBound(group.model.targets.inter_token, group.shares_hardware, bool(lockstep))
        dcp, draft = group.layout.dcp, group.model.draft
        self._block_bytes, state, states = group.model.kv.block_bytes, group.model.state, None
        self._state_bytes = state.block_bytes if state else 0
        if memory := runner.pools.state_memory:
            size = -(-self._state_bytes // self._block_bytes)
            states = States(len(memory.blocks) - 1, size, tiers.states)
        super().__init__(
            num_blocks, policy, tiers.blocks, group.overlaps, dcp, bound, draft, states
        )
        self._name, self._group, self.runner = name, group, runner
        self._engine_thread, self._lockstep = engine_thread, lockstep
        self._gpu_monitor = GpuMonitor(runner.kernels.device) if group.device == "cuda" else None
        self._gpu: GpuUse | None = None
        self.slow_transports: list[str] = []  # its ranks add to it
        self._offload_worker = OffloadWorker(self, shards, group.transfer_timeout, self._changed)
        self.exchange: exchange.Exchange = exchange.Exchange(
            shards,
            self.scheduler.pool,
            self.scheduler,
            runner.images,
            states=self.scheduler.kv_cache.states,
            block_bytes=self._block_bytes,
            state_blocks=states.blocks if states else 0,
            timeout=group.transfer_timeout,
            on_change=self._changed,
            on_read=self.calibration.record_fetch,
        )
        self.commands = CommandHandler(self)
        self.grammars: Grammars | None = None
        if policy.generates:
            self.grammars = Grammars(group.model, policy.max_running, self.wake)
        self._wake, self._drained = asyncio.Event(), asyncio.Event()
        self._step_began: float | None = None
        self._rest_until = 0.0
        self._recent_tenants: TTLCache[Tenant, None] = TTLCache(2, _SHARED_SECONDS)
        self._recent_accounts: TTLCache[Tenant, None] = TTLCache(2, _NEIGHBOUR_SECONDS)

    async def start(self, host: str, fingerprint: bytes, pids: list[int]) -> WorkerInfo:
        if self.grammars:
            await self.grammars.start()
        await asyncio.wrap_future(self._engine_thread.submit(self._warm_up))
        self._host, key, group = host, secrets.token_urlsafe(), self._group
        handlers = {ROUTER_PURPOSE: self._serve_router, exchange.PURPOSE: self.exchange.serve}
        self._server, address = await listen(host, key, handlers)
        return WorkerInfo(
            peer=Peer(self._name, address, key, host),
            model=group.model.name,
            compatibility_hash=group.model.compatibility_hash,
            group=group.name,
            role=group.role,
            pid=pids[0],
            shard_pids=pids,
            kernels=self.runner.kernels.name,
            fingerprint=fingerprint,
            block_bytes=self._block_bytes,
            blocks_total=self.scheduler.pool.size,
            tier_blocks={tier: pool.size for tier, pool in self.offload.pools.items()},
            state_bytes=self._state_bytes,
            states_total=self.state_offload.pool.size if self.state_offload else 0,
            step_tokens=self.policy.step_tokens,
            max_running=self.scheduler.max_running,
            mixed_prefill_tokens=self.policy.mixed_prefill_tokens,
            hardware=f"{group.device}@{host}" if group.shares_hardware else "",
            lockstep=self._name.rpartition("-dp")[0] if self._lockstep else "",  # its replica
        )

    async def run(self) -> None:
        """Ends only by failing or being cancelled."""
        loops = self._run_steps(), self._tick(), self._offload_worker.run()
        tasks = [asyncio.create_task(work) for work in loops]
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

    def now(self) -> float:
        return time.monotonic()

    def wake(self) -> None:
        self._wake.set()

    def load(self) -> Load:
        load = super().load()
        load.kv_bytes_received = self.exchange.pulls.blocks_received * self._block_bytes
        load.kv_bytes_received += self.exchange.pulls.states_received * self._state_bytes
        load.kv_read_seconds = self.exchange.pulls.read_seconds
        load.images_encoded = self.runner.images.encoded if self.runner.images else 0
        load.grammars_compiled = self.grammars.compiled if self.grammars else 0
        load.failed_transfers = self.exchange.failures
        load.gpu, load.slow_transports = self._gpu, list(self.slow_transports)
        load.blocks_loaded, load.failed_copies = self.offload.blocks_loaded, self.offload.failures
        load.failed_copies += self.state_offload.failures if self.state_offload else 0
        return load

    def matchers(self, submit: Submit) -> list[GrammarMatcher] | None:
        return [*self.grammars.matchers(submit)] if submit.grammar and self.grammars else None

    async def _run_steps(self) -> None:
        while True:
            await self._prepare_for_grammars()
            self._wake.clear()
            plan, step = self.scheduler.plan(), None
            is_due = self._lockstep.is_due(bool(plan.spans)) if self._lockstep else bool(plan.spans)
            if is_due or self.scheduler.in_flight:
                step = self._engine_thread.submit(self._execute, plan if is_due else None)
            self.dispatch(plan, time.monotonic())
            self._note_accounts(plan)
            self.commands.report()  # the previous step's tokens go out while this step runs
            if step:
                self._step_began = began = time.monotonic()
                output = await asyncio.wrap_future(step)
                self._step_began, ended = None, time.monotonic()
                self._rest_until = ended + min(_REST_STEPS * (ended - began), _MAX_REST_SECONDS)
                if is_due and self._lockstep:
                    self.record_vote(plan, self._lockstep.largest)
                if output and output.spans:
                    self.commit(output)
                    self.advance_transfers(stepped=True)
                    await self._pace(plan, began)
            elif not (plan.fetches or plan.images):  # these may have finished at once
                await self._sleep()

    def _note_accounts(self, plan: Plan) -> None:
        accounts = {sequence.tenant for sequence, _ in plan.owners if not sequence.is_background}
        self._recent_accounts.update(dict.fromkeys(islice(accounts, 2)))
        self.scheduler.account_limit.has_several_accounts = len(self._recent_accounts) > 1

    async def _prepare_for_grammars(self) -> None:
        self._recent_tenants.update(dict.fromkeys(islice(self.scheduler.tenants, 2)))
        self.limit.is_shared = is_shared = bool(self._lockstep) or len(self._recent_tenants) > 1
        self.runner.mask_seconds = _GRAMMAR_SECONDS if is_shared else _LONE_GRAMMAR_SECONDS
        if self.grammars:
            await self.grammars.wait_for_lookaheads(self.runner.mask_seconds)
        self.limit.is_resting = is_shared and time.monotonic() < self._rest_until

    async def _sleep(self) -> None:
        rest = self._rest_until - time.monotonic() if self.limit.is_resting else None
        with suppress(TimeoutError):
            async with asyncio.timeout(rest):
                await self._wake.wait()

    def _execute(self, plan: Plan | None) -> StepOutput | None:
        """Runs on the engine thread. In lockstep, an idle worker runs steps without spans."""
        spans = plan.spans if plan else None
        if plan and self._lockstep and not self._lockstep.vote(bool(spans), self.ballot(plan)):
            spans = None
        return self.runner.step(spans, overlaps=self._group.overlaps)

    async def _pace(self, plan: Plan, began: float) -> None:
        # In lockstep, one worker's pause would delay all the others.
        backlog = 0 if self._lockstep else self.exchange.waiting_on(self._host)
        if pause := self.pause_after(plan, time.monotonic() - began, backlog):
            self.commands.report()
            await asyncio.sleep(pause)

    def _start_copy(self, copy: TierCopy) -> None:
        self._offload_worker.queue.put_nowait(copy)

    def _encode_image(self, slot: ImageSlot) -> None:
        def on_done(result: asyncio.Future) -> None:
            if not result.cancelled() and (error := result.exception()):
                logger.error("An image could not be encoded", exc_info=error)
                self.scheduler.fail(slot.request, "image", type(error).__name__)
            if is_background:
                self.budget.record_encoding(time.monotonic() - began)
            self._changed()

        assert self.runner.images
        is_background, began = self.scheduler.is_background(slot.request), time.monotonic()
        if encoding := self.runner.images.submit(slot):
            asyncio.wrap_future(encoding).add_done_callback(on_done)

    def _warm_up(self) -> None:
        group = self._group
        probe = max(_PROBE_TOKENS[group.device], _PROBE_WORK // max(group.rank_bytes, 1))
        probe = min(probe, self.policy.step_tokens)
        times = [self.runner.time_step(tokens) for tokens in [1, probe] * 2]
        self.calibration.shortest_step = step = min(times[::2])
        self.calibration.rates = initial_rates(group, step, probe, min(times[1::2]))
        if self.runner.draft and self.policy.generates:
            draft_pass = min(self.runner.time_draft_pass() for _ in range(2))
            self.calibration.rates = with_draft_rates(self.calibration.rates, group, draft_pass)

    async def _tick(self) -> None:
        timeout = self._group.step_timeout
        while True:
            await asyncio.sleep(TICK_SECONDS)
            encoding_since = self.runner.images.encoding_since if self.runner.images else None
            _check_age("a step", self._step_began, timeout)
            _check_age("an image", encoding_since, _IMAGE_TIMEOUT_STEPS * timeout)
            if encoding_since:
                self.exchange.advance(stepped=True)  # tells readers that this worker is busy
            if self._gpu_monitor:
                self._gpu = await asyncio.to_thread(self._gpu_monitor.read)
            load = self.commands.tick()
            if self.commands.is_drained:
                self._drained.set()
            # Deadlines and the background budget depend on time, so plan again.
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


def _check_age(what: str, began: float | None, limit: float) -> None:
    if began and time.monotonic() - began > limit:
        raise TimeoutError(f"{what} has taken over the {limit:g} s that step_timeout allows it")
