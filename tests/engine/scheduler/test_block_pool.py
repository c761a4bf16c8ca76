import random
from collections import Counter
from itertools import chain

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from engine.scheduler.block_pool import BlockPool

SIZE = 6
HASHES = st.sampled_from([bytes([i]) for i in range(10)])


class PoolMachine(RuleBasedStateMachine):
    dcp = 1

    def __init__(self):
        super().__init__()
        self.pool = BlockPool(SIZE, dcp=self.dcp)
        self.pins, self.content, self.mirror = Counter(), {}, set()
        self.kept = []
        self.pool.give_up = lambda: self.pool.release(self.kept.pop())

    def fits(self, blocks, entries):
        shards = Counter(number % self.dcp for number in [*blocks, *entries])
        return max(shards.values(), default=0) <= SIZE // self.dcp

    @rule(count=st.integers(0, SIZE), wanted=st.lists(HASHES, max_size=3, unique=True))
    def take(self, count, wanted):
        reused = self.pool.match(wanted)
        assert [self.content[block] for block in reused] == wanted[: len(reused)]
        blocks = self.pool.take(count, reused)
        entries = range(len(reused), len(reused) + count)
        assert (blocks is not None) == self.fits({*self.pins, *reused}, entries)
        for entry, block in list(enumerate(blocks or []))[len(reused) :]:
            assert (block % self.dcp, 1 <= block // self.dcp <= SIZE // self.dcp) == (
                entry % self.dcp,
                True,
            )
            assert block not in self.pins
            assert blocks.count(block) == 1
            self.content.pop(block, None)
        self.pins.update(blocks or [])

    @precondition(lambda self: set(self.pins) - set(self.content))
    @rule(data=st.data(), block_hash=HASHES)
    def publish(self, data, block_hash):
        block = data.draw(st.sampled_from(sorted(set(self.pins) - set(self.content))))
        self.content[block] = block_hash
        assert self.content[self.pool.publish(block, block_hash)] == block_hash

    @precondition(lambda self: self.pins)
    @rule(data=st.data())
    def unpin(self, data):
        block = data.draw(st.sampled_from(sorted(self.pins)))
        self.pool.unpin([block])
        self.pins -= Counter([block])

    @rule(hashes=st.lists(HASHES, min_size=1, unique=True))
    def keep(self, hashes):
        self.kept.append(hashes)
        self.pool.keep(hashes)

    @precondition(lambda self: self.kept)
    @rule()
    def release(self):
        self.pool.release(self.kept.pop(0))

    @rule()
    def events_keep_a_mirror_exact(self):
        stored, evicted = self.pool.take_changes()
        self.mirror = self.mirror - set(evicted) | set(stored)
        assert self.mirror == set(self.pool.hashes())

    @invariant()
    def every_block_is_in_exactly_one_place(self):
        pool = self.pool
        places = chain(*pool._free, *pool._cached, pool._spared, pool._released, self.pins)
        assert sorted(places) == list(range(self.dcp, SIZE + self.dcp))

    @invariant()
    def what_is_not_in_use_is_the_room_for_a_table_from_any_position(self):
        room = self.pool.size - self.pool.in_use
        assert 0 <= self.pool.cached <= room
        assert all(self.fits(self.pins, range(first, first + room)) for first in range(self.dcp))
        assert not self.fits(self.pins, range(room + self.dcp))


class SpreadPoolMachine(PoolMachine):
    dcp = 3


TestPool, TestSpreadPool = PoolMachine.TestCase, SpreadPoolMachine.TestCase


def cache(pool, hashes):
    blocks = pool.take(len(hashes))
    pool.unpin([pool.publish(*pair) for pair in zip(blocks, hashes, strict=True)])


def test_the_least_recently_used_prefix_goes_first_and_from_its_tail():
    pool = BlockPool(4)
    for hashes in ([b"a1", b"a2"], [b"b1", b"b2"]):
        cache(pool, hashes)
    pool.unpin(pool.take(0, pool.match([b"a1", b"a2"])))
    pool.take(1)
    assert set(pool.hashes()) == {b"a1", b"a2", b"b1"}


def test_room_on_one_shard_costs_a_prefix_only_its_tail():
    pool, hashes = BlockPool(12, dcp=4), [bytes([i]) for i in range(12)]
    cache(pool, hashes)
    pool.take_for([1])
    assert pool.hashes() == hashes[:9]
    pool.take_for([2, 3])  # these were freed on the way
    assert pool.hashes() == hashes[:9]


def test_a_tier_whose_disk_is_full_reuses_only_the_slots_that_it_has_written():
    tier = BlockPool(8, dcp=2)
    cache(tier, [b"a", b"b", b"c"])
    written = tier.match([b"a", b"b", b"c"])
    tier.retire_free()
    assert (tier.size, tier.in_use, tier.take(4)) == (2, 0, None)
    assert set(tier.take(2)) <= set(written)


def use(pool, hashes):
    """Caches a prefix as a request would, and returns how much of it was there."""
    found = pool.match(hashes)
    blocks = pool.take(len(hashes) - len(found), found)
    pool.unpin([pool.publish(*pair) for pair in zip(blocks, hashes, strict=True)])
    return len(found)


def named(name, length):
    return [f"{name} {index}".encode() for index in range(length)]


@pytest.mark.parametrize("dcp", [1, 3])
@pytest.mark.parametrize("seed", range(10))
def test_no_block_is_evicted_before_its_children_whatever_is_kept(seed, dcp):
    """A hash is a path in a tree, so its parent's is one byte shorter."""
    draw, pool, kept, paths = random.Random(seed), BlockPool(24, dcp=dcp), [], [b""]
    pool.give_up = lambda: pool.release(kept.pop(draw.randrange(len(kept))))
    for _ in range(400):
        path = draw.choice(paths[-8:])[: draw.randrange(9)]
        path += bytes(draw.choices(range(3), k=draw.randrange(4)))
        paths.append(path)
        hashes, action = [path[: end + 1] for end in range(len(path))], draw.random()
        if action < 0.5:
            use(pool, hashes)
        elif action < 0.6:
            pool.promote(blocks := pool.take(0, pool.match(hashes)))
            pool.unpin(blocks)
        elif action < 0.8:
            kept.append(hashes)
            pool.keep(hashes)
        elif kept:
            pool.release(kept.pop(draw.randrange(len(kept))))
        assert all(each[:-1] in pool for each in pool.hashes() if each[:-1])
    assert pool.take(pool.size)


def test_a_kept_prefix_outlasts_newer_ones_and_goes_first_once_released():
    pool, kept = BlockPool(6), named("kept", 2)
    use(pool, kept)
    pool.keep(kept)
    for name in range(9):
        use(pool, named(name, 2))
    assert (pool.count_cached(kept), pool.in_use) == (2, 0)
    pool.release(kept)
    pool.take(1)
    assert [pool.count_cached(each) for each in (kept, named(7, 2))] == [1, 2]


def test_a_prefix_that_is_kept_and_released_twice_still_goes_from_its_tail():
    pool, kept, other = BlockPool(4), named("kept", 2), named("other", 1)
    for hashes in kept, other, kept[:1]:
        use(pool, hashes)
        pool.keep(hashes)
    use(pool, named("filler", 1))
    pool.take(1)  # spares all three
    for hashes in kept, other, kept[:1]:  # which puts `other` between the child and its parent
        pool.release(hashes)
    pool.keep(kept)
    pool.take(1)  # spares the child again, and does not reach the parent
    pool.release(kept)
    pool.take(1)
    assert pool.hashes() == kept[:1]


def test_keeping_gives_way_if_it_costs_more_hits_than_it_earns():
    pool, kept = BlockPool(40), [named(name, 4) for name in range(8)]
    pool.give_up = lambda: pool.release(kept.pop())
    for hashes in kept:
        use(pool, hashes)
        pool.keep(hashes)
    hits = [use(pool, named(f"document {turn % 4}", 4)) for turn in range(24)]
    assert (hits[4:6], hits[-4:]) == ([0, 0], [4] * 4)
    assert len(kept) >= 4
