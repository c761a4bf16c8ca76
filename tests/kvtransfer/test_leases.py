from types import SimpleNamespace

import pytest

from engine.scheduler.block_pool import BlockPool
from kvtransfer.leases import Leases
from kvtransfer.messages import Confirm, Expired, Grant, Open

NAMES = [b"a", b"b", b"c"]


@pytest.fixture
def holder():
    pool, live = BlockPool(4), {"r"}
    leases = Leases(
        pool, SimpleNamespace(has=live.__contains__, has_ended="gone".__eq__), lifetime=30
    )
    leases.open("reader", Open("r", NAMES, promise="r"), now=0)

    def compute(name):
        pool.unpin([pool.publish(pool.take(1)[0], name)])
        return pool.find(name)

    return SimpleNamespace(pool=pool, live=live, leases=leases, compute=compute)


def test_promised_blocks_are_pinned_as_they_appear(holder):
    assert (holder.leases.advance(5), holder.pool.in_use) == ([], 0)
    first = holder.compute(b"a")
    assert holder.leases.advance(6) == [("reader", Grant("r", [first], False))]
    rest = [holder.compute(name) for name in NAMES[1:]]
    assert holder.leases.advance(7) == [("reader", Grant("r", rest, True))]
    assert holder.pool.take(2) is None
    holder.leases.close("reader")
    assert holder.pool.in_use == 0


def test_a_lease_waits_briefly_for_a_request_that_has_not_arrived(holder):
    holder.live.clear()
    assert holder.leases.advance(1) == []
    assert holder.leases.advance(3) == [("reader", Grant("r", [], True))]


def test_a_lease_without_a_promise_takes_what_is_there_though_its_request_is_too(holder):
    """Or a prefill worker would wait for the decode worker that waits for it."""
    first = holder.compute(b"a")
    for promise in (None, "gone"):
        holder.leases.open("reader", Open("r", NAMES, promise), now=0)
        assert holder.leases.advance(0) == [("reader", Grant("r", [first], True))]


def test_a_lease_lasts_while_renewed_and_confirms_nothing_after_expiry(holder):
    blocks = [holder.compute(name) for name in NAMES]
    for now in (20, 40, 60):
        holder.leases.renew("reader", "r", now)
        holder.leases.advance(now)
    assert holder.leases.confirm("reader", Confirm("r", 1, 2)) == blocks[1:2]
    holder.pool.unpin(blocks[1:2])
    assert holder.pool.in_use == 3
    assert holder.leases.advance(91) == [("reader", Expired("r"))]
    assert holder.leases.confirm("reader", Confirm("r", 2, 3)) is None
    assert holder.pool.in_use == 0
