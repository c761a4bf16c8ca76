from types import SimpleNamespace

import pytest

from engine.scheduler.block_pool import BlockPool
from kvtransfer.leases import Leases
from kvtransfer.messages import Confirm, Expired, Grant, Open

HASHES = [b"a", b"b", b"c"]


@pytest.fixture
def holder():
    pool, live = BlockPool(4), {"r"}
    leases = Leases(
        pool, SimpleNamespace(has=live.__contains__, has_ended="gone".__eq__), lifetime=30
    )
    leases.open("reader", Open("r", HASHES, promise="r"), now=0)

    def compute(block_hash):
        pool.unpin([pool.publish(pool.take(1)[0], block_hash)])
        return pool.find(block_hash)

    return SimpleNamespace(pool=pool, live=live, leases=leases, compute=compute)


def test_promised_blocks_are_pinned_as_they_appear(holder):
    assert (holder.leases.advance(5), holder.pool.in_use) == ([], 0)
    first = holder.compute(b"a")
    assert holder.leases.advance(6) == [("reader", Grant("r", [first], False))]
    rest = [holder.compute(block_hash) for block_hash in HASHES[1:]]
    assert holder.leases.advance(7) == [("reader", Grant("r", rest, True))]
    assert holder.pool.take(2) is None
    holder.leases.close("reader")
    assert holder.pool.in_use == 0


def test_a_lease_waits_briefly_for_a_request_that_has_not_arrived(holder):
    holder.live.clear()
    assert holder.leases.advance(1) == []
    assert holder.leases.advance(3) == [("reader", Grant("r", [], True))]


def test_a_lease_without_a_promise_is_final_at_once_even_if_its_request_is_live(holder):
    """Otherwise a prefill worker would wait for the decode worker that waits for it."""
    first = holder.compute(b"a")
    for promise in (None, "gone"):
        holder.leases.open("reader", Open("r", HASHES, promise), now=0)
        assert holder.leases.advance(0) == [("reader", Grant("r", [first], True))]


def test_a_lease_lasts_while_renewed_and_confirms_nothing_after_expiry(holder):
    blocks = [holder.compute(block_hash) for block_hash in HASHES]
    for now in (20, 40, 60):
        holder.leases.renew("reader", "r", now)
        holder.leases.advance(now)
    assert holder.leases.confirm("reader", Confirm("r", 1, 2)) == blocks[1:2]
    holder.pool.unpin(blocks[1:2])
    assert holder.pool.in_use == 3
    assert holder.leases.advance(91) == [("reader", Expired("r"))]
    assert holder.leases.confirm("reader", Confirm("r", 2, 3)) is None
    assert holder.pool.in_use == 0
