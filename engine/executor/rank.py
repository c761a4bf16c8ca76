"""One rank of a replica. A worker's first rank runs its scheduler; the others only compute.

Steps and transfers travel on links between the ranks, so a rank needs no Ray.
"""

import asyncio
import logging
import os
import secrets
import threading
from array import array
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from baton.errors import SetupError
from baton.hub.fetch import fetch_model
from baton.link import Handler, Link, dial, listen
from baton.messages import Peer, WorkerInfo
from baton.pools import PoolSizes
from baton.specs import GroupSpec
from engine.distributed.groups import ParallelGroups
from engine.distributed.lockstep import Lockstep
from engine.distributed.probe import probe_group
from engine.distributed.rendezvous import RendezvousStore
from engine.distributed.symmetric import use_symmetric_memory
from engine.executor.messages import RankInfo, Step
from engine.executor.progress import LoadProgress
from engine.kernels.backends import kernels_for
from engine.kernels.batch import Batch
from engine.kernels.cpu.library import STACK_BYTES
from engine.kernels.interface import Kernels
from engine.runner.drafting import DraftPass
from engine.runner.gpu import gpu_pool_sizes
from engine.runner.model_runner import ModelRunner
from engine.scheduler.batch import Policy
from engine.worker.offload_worker import open_tiers
from engine.worker.worker import Worker
from kvtransfer.shards import Shards
from kvtransfer.transport.agent import Agent
from kvtransfer.transport.remote import RemoteAgent, serve_agent

logger = logging.getLogger(__name__)

_STEPS, _TRANSFERS, _WAVES = "Steps", "Transfers", "Waves"


class Rank:
    runner: ModelRunner
    agent: Agent
    _kernels: Kernels
    worker: Worker | None = None

    def __init__(
        self,
        replica: str,
        group: GroupSpec,
        policy: Policy,
        index: int,
        *,
        host: str,
        store: RendezvousStore,
        on_progress: Callable[[float], None],
    ) -> None:
        self._replica, self._group, self._policy = replica, group, policy
        self._host, self._store = host, store
        self._progress = LoadProgress(index, group.layout.ranks, store, on_progress)
        self._groups = ParallelGroups(group.layout, index, deterministic=group.deterministic)
        threading.stack_size(STACK_BYTES)  # under `ulimit -s unlimited` threads get 2 MiB
        self._thread = ThreadPoolExecutor(1, initializer=_prepare_thread)
        self._failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._cleanup = AsyncExitStack()
        self._cleanup.callback(self._thread.shutdown, wait=False)
        self._lockstep_links: list[Link] = []
        start_wave = partial(_send_all, self._lockstep_links)
        self._lockstep = Lockstep(start_wave, self._groups.peers.all_reduce_max)
        # Warnings for `baton doctor`. A worker's first rank also collects those of its others.
        self._slow_transports: list[str] = []
        self._leader: Link | None = None

    async def prepare(self) -> None:
        self._progress.begin()
        self._cleanup.push_async_callback(self._progress.end)
        self._kernels = await self._on_thread(kernels_for, self._group)

    async def connect(self) -> None:
        self._report_slow(await self._on_thread(self._connect))

    async def load(self) -> dict[int, int]:
        self.runner = await self._on_thread(self._load_runner)
        return self.runner.weight_checksums

    async def reserve(self) -> RankInfo:
        groups, name = self._groups, f"{self._replica}/{self._groups.rank}"
        await self._on_thread(self._reserve)
        model, pools = self._group.model, self.runner.pools
        heads = model.kv.heads(groups.layout, groups.rank)
        state_heads = model.state.heads(groups.layout, groups.rank) if model.state else []
        self.agent = Agent(name, pools.memory, heads, pools.state_memory, state_heads)
        self._cleanup.push_async_callback(asyncio.to_thread, self.agent.close)
        self._spawn(self._watch_agent(), "its NIXL agent")
        call_soon, transports = (
            asyncio.get_running_loop().call_soon_threadsafe,
            self.agent.transports,
        )
        transports.on_warning = partial(call_soon, self._report_slow, transports.warnings)
        transports.on_warning()
        peer = Peer(name, "", "") if groups.is_single_rank else await self._listen(name)
        states = self.agent.states.pool if self.agent.states else None
        return RankInfo(peer, os.getpid(), self.agent.pool, states)

    async def start(self, infos: list[RankInfo], weights: int) -> WorkerInfo | None:
        info = await self._start_worker(infos, weights) if self._groups.shards.is_leader else None
        await self._progress.end()
        return info

    async def failure(self) -> str:
        return await asyncio.shield(self._failure)

    async def drain(self) -> None:
        if self.worker:
            await self.worker.drain()

    async def stop(self) -> None:
        self._fail("it was stopped")
        await self._cleanup.aclose()

    async def _start_worker(self, infos: list[RankInfo], weights: int) -> WorkerInfo:
        groups, group = self._groups, self._group
        own = [infos[rank] for rank in groups.shards.members]
        agents = [
            RemoteAgent(await self._dial(info, _TRANSFERS), info.pool, info.states)
            for info in own[1:]
        ]
        for agent in agents:
            self._spawn(agent.follow(), "the link to another shard")
        if followers := [await self._dial(info, _STEPS) for info in own[1:]]:
            self.runner.broadcast = send = partial(
                _broadcast, asyncio.get_running_loop(), followers
            )
            if self.runner.draft:
                self.runner.draft.broadcast = send
        for follower in followers:
            self._cleanup.callback(asyncio.create_task(self._collect_slow(follower)).cancel)
        others = [infos[rank] for rank in groups.peers.members if rank != groups.rank]
        self._lockstep_links += [await self._dial(info, _WAVES) for info in others]

        name = self._replica
        name += f"-dp{groups.rank // groups.layout.shards}" if groups.layout.dp > 1 else ""
        shards = Shards([self.agent, *agents], groups.layout.dcp)
        fingerprint = self.runner.fingerprint(weights)
        self.worker = worker = Worker(
            name,
            group,
            self._policy,
            self.runner,
            shards,
            await open_tiers(group, shards, fingerprint),
            self._thread,
            self._lockstep if others else None,
        )
        worker.slow_transports = self._slow_transports
        started = await worker.start(self._host, fingerprint, [info.pid for info in own])
        self._cleanup.push_async_callback(worker.stop)
        self._spawn(worker.run(), "its engine")
        return started

    def _connect(self) -> list[str]:
        """Returns a warning for each slow group."""
        groups, timeout, device = self._groups, self._group.step_timeout, self._kernels.device
        groups.connect(self._store, self._host, timeout, device)
        with _within_memory(self._group):
            warnings = [probe_group(group, device, self._replica) for group in groups.connected()]
            for group in groups.connected():
                if device.type == "cuda" and group in (groups.shards, groups.attention):
                    use_symmetric_memory(group, device, timeout, self._replica)
        return list(filter(None, warnings))

    def _load_runner(self) -> ModelRunner:
        model = self._group.model
        fetch_model(model, self._progress.fetched)
        with _within_memory(self._group):
            return ModelRunner(
                model,
                self._kernels,
                groups=self._groups,
                generates=self._policy.generates,
                on_progress=self._progress.loaded,
            )

    def _reserve(self) -> None:
        groups, group, runner = self._groups, self._group, self.runner
        with _within_memory(group):
            sizes = PoolSizes(group.kv_blocks, group.state_slots)
            if group.device == "cuda":
                sizes = gpu_pool_sizes(runner, group)
            blocks, slots = (min(groups.shards.all_gather_int(count)) for count in sizes)
            runner.reserve(blocks, self._policy.step_tokens, self._policy.max_running, slots)

    async def _listen(self, name: str) -> Peer:
        handlers: dict[str, Handler] = {
            _STEPS: self._follow_steps,
            _TRANSFERS: partial(serve_agent, self.agent),
            _WAVES: self._follow_waves,
        }
        handlers = {purpose: partial(self._serve, handler) for purpose, handler in handlers.items()}
        key = secrets.token_urlsafe()
        server, address = await listen(self._host, key, handlers)
        self._cleanup.push_async_callback(server.stop, None)
        return Peer(name, address, key, self._host)

    async def _serve(self, handler: Handler, link: Link) -> None:
        await self._supervise(handler(link), "the link from another rank")

    async def _dial(self, info: RankInfo, purpose: str) -> Link:
        return await self._cleanup.enter_async_context(dial(info.peer, purpose))

    async def _follow_steps(self, leader: Link) -> None:
        self._leader = leader
        leader.send(self._slow_transports)
        async for step in leader.read(Step):
            arrays: Any = (array("i", data) for data in step.batch)
            batch, draft = Batch(*arrays), self.runner.draft
            if draft and step.draft_pass:
                await self._on_thread(draft.compute, batch, step.rows, step.draft_pass)
            else:
                await self._on_thread(self.runner.compute, batch, step.rows)

    async def _follow_waves(self, caller: Link) -> None:
        async for wave in caller.read(int):
            self._lockstep.on_wave_started(wave)
            if self.worker:
                self.worker.wake()

    async def _watch_agent(self) -> None:
        while self.agent.is_working(self._group.step_timeout):  # noqa: ASYNC110, as it is a thread
            await asyncio.sleep(1)

    async def _collect_slow(self, follower: Link) -> None:
        async for warnings in follower.read(list[str]):
            self._report_slow(warnings)

    def _report_slow(self, warnings: list[str]) -> None:
        if new := [warning for warning in warnings if warning not in self._slow_transports]:
            self._slow_transports += new
            if self._leader:
                self._leader.send(new)

    def _on_thread(self, work: Callable[..., Any], *arguments: Any) -> asyncio.Future:
        return asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _spawn(self, work: Coroutine, what: str) -> None:
        self._cleanup.callback(asyncio.create_task(self._supervise(work, what)).cancel)

    async def _supervise(self, work: Any, what: str) -> None:
        """Runs a task that must never end, and fails the rank if it does."""
        try:
            await work
        except Exception as error:
            if not self._failure.done():
                logger.exception("Rank %d of %s failed", self._groups.rank, self._replica)
            self._fail(f"{what} failed with {error!r}")
        finally:
            self._fail(f"{what} has ended")

    def _fail(self, reason: str) -> None:
        if not self._failure.done():
            self._failure.set_result(reason)


@contextmanager
def _within_memory(group: GroupSpec) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            f"The GPU ran out of memory while starting {group.model.name}. End other programs on "
            "it, lower kv_memory or step_tokens, or raise tp."
        ) from None


def _broadcast(
    loop: asyncio.AbstractEventLoop,
    followers: list[Link],
    batch: Batch,
    rows: list[int],
    draft_pass: DraftPass | None = None,
) -> None:
    step = Step([values.tobytes() for values in batch.arrays], rows, draft_pass)
    loop.call_soon_threadsafe(_send_all, followers, step)


def _send_all(links: list[Link], message: object) -> None:
    for link in links:
        link.send(message)


def _prepare_thread() -> None:
    torch.set_num_threads(1)  # the kernels have their own threads, and torch's would spin
    # So that `top -H` and the footprint benchmark can identify the engine thread.
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_text("baton-engine")
