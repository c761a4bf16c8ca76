"""Blocks with a draft's part, between real NIXL agents whose pools hold known bytes."""

import asyncio
from itertools import permutations
from uuid import uuid4

import numpy as np
import pytest
import xxhash

from baton.models.layout import Layout
from kvtransfer.memory.pool import CpuMemory
from kvtransfer.shards import Shards
from kvtransfer.tiers.storage import CopyBlocks, OpenTiers
from kvtransfer.transport.agent import Agent
from tests.support.kv_parts import drafted, gqa, mla

ONE, TWO, FOUR = Layout(), Layout(tp=2), Layout(tp=4)
STRIPED, REPEATED = Layout(tp=2, dcp=2), Layout(tp=4, dcp=2)
# Only the target's heads divide, only the draft's, neither's, and both but not equally far.
SMOL = drafted(gqa(32, 32, layers=3), gqa(9, 3, layers=2, head_dim=32))
EAGLE = drafted(mla(layers=3), gqa(64, 64))
MTP = drafted(mla(layers=3), mla(rank=64))
UNEVEN = drafted(gqa(8, 2, layers=3), gqa(8, 4, head_dim=32))
POOL_BLOCKS, HELD, LOCAL = 8, [5, 2, 7], [3, 6, 4]
HASHES = [bytes([index]) * 16 for index in (1, 2, 3)]


class Worker:
    def __init__(self, model, layout):
        self.kv, self.layout = model.kv, layout
        self.pools = [CpuMemory(self.kv.shard(layout), POOL_BLOCKS) for _ in range(layout.shards)]
        self.agents = [
            Agent(uuid4().hex, pool, self.kv.heads(layout, rank))
            for rank, pool in enumerate(self.pools)
        ]
        self.shards = Shards(self.agents, layout.dcp)
        self.shards.set_serving(True)
        random = np.random.default_rng(0)
        # Each part of the three blocks, as [block, head, byte]. They are the same in every worker.
        self.contents = [
            random.integers(256, size=(3, part.heads, part.head_bytes), dtype=np.uint8)
            for part in self.kv.parts
        ]

    def expected(self, rank, blocks):
        """What the rank's pool should be, if the worker has only `contents`, in these blocks."""
        pool, dcp = np.zeros_like(self.pools[rank].blocks), self.layout.dcp
        parts = list(zip(self.contents, self.kv.heads(self.layout, rank), strict=True))
        for index, block in enumerate(blocks):
            if block % dcp == rank % dcp:
                pool[block // dcp] = np.concatenate(
                    [data[index, own].ravel() for data, own in parts]
                )
        return pool

    def fill(self, blocks):
        for rank, pool in enumerate(self.pools):
            pool.blocks[:] = self.expected(rank, blocks)

    def holds(self, blocks):
        pools = enumerate(self.pools)
        return all(np.array_equal(pool.blocks, self.expected(rank, blocks)) for rank, pool in pools)

    def checksums(self):
        return [
            b"".join(xxhash.xxh3_64_digest(head) for data in self.contents for head in data[index])
            for index in range(3)
        ]

    async def read(self, holder):
        self.fill([])
        holder.fill(HELD)
        return await self.shards.read(holder.shards.hello, HELD, LOCAL)

    def watch_reads(self, holder):
        """Returns a list that fills with the size of each descriptor that is read from `holder`."""
        sizes, theirs = [], {agent.pool for agent in holder.agents}
        for pool in self.pools:

            def extents(shard, runs, blocks, pool=pool):
                found = CpuMemory.extents(pool, shard, runs, blocks)
                sizes.extend(found[:, 1].tolist() if shard in theirs else [])
                return found

            pool.extents = extents
        return sizes

    def corrupt_draft(self, rank):
        """Flips the last bit of the first block that lands on the rank, before it is checked."""
        pool = self.pools[rank]

        def checksums(blocks, part):
            pool.blocks[blocks[0], -1] ^= part == 1
            return CpuMemory.checksums(pool, blocks, part)

        pool.checksums = checksums

    async def open_tiers(self, folder):
        return await self.shards.open_tiers(OpenTiers(8, 8, str(folder), bytes(32)))

    async def copy(self, tier, blocks, *, is_load):
        dcp = self.layout.dcp  # a block's slot is in its own stripe
        slots = [(index + 1) * dcp + block % dcp for index, block in enumerate(blocks)]
        copy = CopyBlocks(tier, is_load, blocks, slots, HASHES, [b"", *HASHES[:-1]])
        return await self.shards.copy(copy)

    async def close(self):
        await asyncio.gather(*(asyncio.to_thread(agent.close) for agent in self.agents))
        self.agents = []


@pytest.fixture
async def start():
    workers = []
    yield lambda model, layout: workers.append(Worker(model, layout)) or workers[-1]
    for worker in workers:
        await worker.close()


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        pytest.param(SMOL, [ONE, TWO, FOUR], id="smol"),
        pytest.param(EAGLE, [ONE, TWO, FOUR, STRIPED], id="eagle"),
        pytest.param(MTP, [ONE, TWO, FOUR, STRIPED], id="mtp"),
        pytest.param(UNEVEN, [ONE, TWO, FOUR, REPEATED], id="uneven"),
    ],
)
async def test_both_parts_cross_once_and_reach_every_rank_of_any_layout(start, model, layouts):
    for holder, reader in permutations([start(model, layout) for layout in layouts], 2):
        sizes, case = reader.watch_reads(holder), (holder.layout, reader.layout)
        assert await reader.read(holder) == holder.checksums(), case
        assert await holder.shards.checksums(HELD) == holder.checksums(), case
        assert reader.holds(LOCAL), case
        assert sum(sizes) == 3 * model.kv.block_bytes, case


@pytest.mark.parametrize("layout", [ONE, TWO], ids=str)
async def test_between_ranks_with_the_same_heads_a_block_is_one_descriptor(start, layout):
    holder, reader = start(UNEVEN, layout), start(UNEVEN, layout)
    sizes = reader.watch_reads(holder)
    assert await reader.read(holder)
    assert sizes == [UNEVEN.kv.shard(layout).block_bytes] * 3 * layout.tp


async def test_a_corrupt_bit_of_the_drafts_part_changes_its_blocks_checksum(start):
    holder, reader = start(EAGLE, ONE), start(EAGLE, TWO)
    reader.corrupt_draft(rank=1)
    pairs = zip(await reader.read(holder), holder.checksums(), strict=True)
    assert [ours == theirs for ours, theirs in pairs] == [False, True, True]


async def test_a_corrupt_bit_in_a_secondarys_copy_of_the_drafts_part_fails_the_read(start):
    holder, reader = start(SMOL, ONE), start(SMOL, TWO)
    reader.corrupt_draft(rank=1)
    assert await reader.read(holder) is None


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        pytest.param(SMOL, ONE, id="one rank"),
        pytest.param(SMOL, TWO, id="smol"),
        pytest.param(EAGLE, TWO, id="eagle"),
        pytest.param(MTP, STRIPED, id="mtp"),
        pytest.param(UNEVEN, FOUR, id="uneven"),
    ],
)
async def test_both_parts_come_back_from_tiers_that_hold_each_head_once(
    start, model, layout, tmp_path
):
    worker = start(model, layout)
    await worker.open_tiers(tmp_path)
    for tier in ("host", "disk"):
        worker.fill([2, 4, 6])
        assert await worker.copy(tier, [2, 4, 6], is_load=False) == 3
        worker.fill([])
        assert await worker.copy(tier, [6, 2, 4], is_load=True) == 3
        assert worker.holds([6, 2, 4]), tier
    assert (
        sum(file.stat().st_size for file in tmp_path.rglob("*.blocks")) == 3 * model.kv.block_bytes
    )


async def test_a_restart_finds_the_disks_blocks_up_to_one_with_a_corrupt_draft(start, tmp_path):
    first, second = start(EAGLE, TWO), start(EAGLE, TWO)
    await first.open_tiers(tmp_path)
    first.fill(HELD)
    await first.copy("disk", HELD, is_load=False)
    await first.close()
    file = tmp_path / "heads-0-0-and-32-64" / "0.blocks"
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    assert {record.hash for record in await second.open_tiers(tmp_path)} == set(HASHES)
    assert await second.copy("disk", LOCAL, is_load=True) == 2
    for rank, pool in enumerate(second.pools):
        assert np.array_equal(pool.blocks[LOCAL[:2]], second.expected(rank, LOCAL)[LOCAL[:2]])
