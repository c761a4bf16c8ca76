"""The state pool beside the block pool, between real NIXL agents whose pools hold known bytes."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from itertools import permutations
from uuid import uuid4

import numpy as np
import pytest

from baton.link import dial, listen
from baton.messages import Peer
from baton.models.cache import KVPart, KVSpec
from baton.models.layout import Layout
from kvtransfer.memory.pool import CpuMemory
from kvtransfer.shards import Shards
from kvtransfer.tiers import disk
from kvtransfer.tiers.storage import CopyBlocks, OpenTiers
from kvtransfer.transport.agent import Agent
from kvtransfer.transport.remote import RemoteAgent, serve_agent

# KV and index keys, of a target and of its draft.
BLOCK = KVSpec((KVPart(2, 3, 2, 16, "bfloat16"), KVPart(1, 2, 1, 32, "bfloat16", kind="index")) * 2)
# At tp 4 each window head is on two ranks, and each recurrent head on one.
STATE = KVSpec(
    (
        KVPart(2, 2, 2, 16, "bfloat16", kind="window", tokens=32),
        KVPart(4, 3, 1, 320, "float32", kind="delta", tokens=1),
    )
)
HASHES = [bytes([index]) * 16 for index in (1, 2)]
HELD, LOCAL = [3, 1], [2, 4]


class Pools:
    """One kind of pool on all of a worker's ranks. Its two entries are the same in every worker."""

    def __init__(self, spec, layout, dcp):
        self.heads = [spec.heads(layout, rank) for rank in range(layout.shards)]
        self.memories, self._dcp = [CpuMemory(spec.narrowed(own), 5) for own in self.heads], dcp
        random = np.random.default_rng(spec.block_bytes)
        sizes = [(2, part.heads, part.head_bytes) for part in spec.parts]
        self._contents = [random.integers(256, size=size, dtype=np.uint8) for size in sizes]

    def fill(self, ids):
        for rank, memory in enumerate(self.memories):
            memory.blocks[:] = self._expected(rank, ids)

    def holds(self, ids):
        pairs = enumerate(self.memories)
        return all(np.array_equal(own.blocks, self._expected(rank, ids)) for rank, own in pairs)

    def _expected(self, rank, ids):
        pool = np.zeros_like(self.memories[rank].blocks)
        for index, place in enumerate(ids):
            if place % self._dcp == rank % self._dcp:
                parts = zip(self._contents, self.heads[rank], strict=True)
                pool[place // self._dcp] = np.concatenate([a[index, b].ravel() for a, b in parts])
        return pool


class Worker:
    """Its ranks after the first are driven over links, as in a cluster."""

    async def start(self, layout, stack):
        self.blocks, self.states = Pools(BLOCK, layout, layout.dcp), Pools(STATE, layout, 1)
        pools = self.blocks.memories, self.blocks.heads, self.states.memories, self.states.heads
        self.agents = [Agent(uuid4().hex, *own) for own in zip(*pools, strict=True)]
        for agent in self.agents:
            stack.push_async_callback(asyncio.to_thread, agent.close)
        others = [await self._link(agent, stack) for agent in self.agents[1:]]
        self.shards = Shards([self.agents[0], *others], layout.dcp)
        self.shards.set_serving(True)
        return self

    async def _link(self, agent, stack):
        server, address = await listen("127.0.0.1", "key", {"T": partial(serve_agent, agent)})
        stack.push_async_callback(server.stop, None)
        link = await stack.enter_async_context(dial(Peer("rank", address, "key"), "T"))
        remote = RemoteAgent(link, agent.pool, agent.states.pool)
        stack.callback(asyncio.create_task(remote.follow()).cancel)
        return remote

    async def copy(self, tier, slots, *, is_load):
        copy = CopyBlocks(tier, is_load, slots, [2, 1], HASHES, [b"", b""])
        return await self.shards.states.copy(copy)


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield lambda layout: Worker().start(layout, stack)


async def test_states_and_blocks_of_four_parts_cross_together_between_any_layouts(start):
    workers = [await start(own) for own in (Layout(), Layout(tp=2), Layout(tp=4, dcp=2))]
    for holder, reader in permutations(workers, 2):
        for pools in (reader.blocks, reader.states):
            pools.fill([])
        for pools in (holder.blocks, holder.states):
            pools.fill(HELD)
        hello = holder.shards.hello
        blocks, states = await asyncio.gather(
            reader.shards.read(hello, HELD, LOCAL),
            reader.shards.states.read(hello.states, HELD, LOCAL),
        )
        assert blocks == await holder.shards.checksums(HELD)
        assert states == await holder.shards.states.checksums(HELD)
        assert reader.blocks.holds(LOCAL) and reader.states.holds(LOCAL)


async def test_ranks_that_send_only_states_also_serve_and_forget(start):
    holder, reader = await start(Layout()), await start(Layout(tp=4))
    assert len(reader.shards.hello.stripes[0]) == 2  # the other two have no KV of their own
    assert await reader.shards.states.read(holder.shards.hello.states, HELD, LOCAL)
    key = holder.agents[0].contact
    assert all(key in agent._holders.known for agent in reader.agents)
    assert all(agent.states.is_serving for agent in reader.agents)
    reader.shards.forget(holder.shards.hello)
    reader.shards.set_serving(False)
    await reader.shards.states.checksums(LOCAL)  # queued behind both
    assert not any(key in agent._holders.known for agent in reader.agents)
    assert not any(agent.states.is_serving for agent in reader.agents)


async def test_states_come_back_from_both_tiers_and_after_a_restart(start, tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_MAX_IO_BYTES", 1000)  # as for a state of several GiB
    worker, tiers = await start(Layout(tp=4, dcp=2)), OpenTiers(2, 2, str(tmp_path), bytes(32))
    assert await worker.shards.states.open_tiers(tiers) == []
    for tier in ("host", "disk"):
        worker.states.fill(HELD)
        assert await worker.copy(tier, HELD, is_load=False) == 2
        worker.states.fill([])
        assert await worker.copy(tier, LOCAL, is_load=True) == 2
        assert worker.states.holds(LOCAL) and worker.blocks.holds([]), tier
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.blocks")) == 2 * STATE.block_bytes
    for file in tmp_path.rglob("0.*"):  # the first worker keeps its files locked
        file.with_stem("1").write_bytes(file.read_bytes())
    second = await start(Layout(tp=4))
    assert {record.hash for record in await second.shards.states.open_tiers(tiers)} == set(HASHES)
    assert await second.copy("disk", LOCAL, is_load=True) == 2
    assert second.states.holds(LOCAL)
