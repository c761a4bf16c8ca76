from types import SimpleNamespace

import pytest

from baton.messages import Peer
from decode.policy import DecodePolicy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.scheduler import Scheduler
from kvtransfer.messages import Close, Confirmed, Expired, Grant, Open
from kvtransfer.pulls import Pulls
from tests.support.submits import make_submit, prompt


@pytest.fixture
def reader():
    """A pull of three blocks, whose first two are being read."""
    pool = BlockPool(8)
    scheduler = Scheduler(pool, DecodePolicy(64, 4, 4))
    pulls = Pulls(pool, scheduler, timeout=30, read_blocks=2)
    submit = make_submit("r", prompt(50), source=Peer("holder", "", ""))
    scheduler.submit(submit)
    pulls.open("holder", Open("r", submit.hashes, "r"), now=0)
    fetch = scheduler.plan().fetches[0]
    pulls.reserved("r", fetch.first, fetch.blocks, now=0)
    pulls.receive(Grant("r", [7, 8, 9], True), now=1)
    return SimpleNamespace(pool=pool, scheduler=scheduler, pulls=pulls, read=pulls.reads.pop())


@pytest.mark.parametrize("is_background", [False, True])
def test_only_an_interactive_remote_prefill_is_leased_before_blocks_are_allocated(is_background):
    scheduler = Scheduler(pool := BlockPool(8), DecodePolicy(64, 4, 4))
    pulls = Pulls(pool, scheduler, timeout=30, read_blocks=2)
    submit = make_submit(
        "r", prompt(50), source=Peer("holder", "", ""), is_background=is_background
    )
    scheduler.submit(submit)
    pulls.open("holder", lease := Open("r", submit.hashes, "r"), now=0)
    assert bool(pulls.messages) != is_background
    pulls.reserved("r", 0, scheduler.plan().fetches[0].blocks, now=0)
    assert pulls.messages == [("holder", lease)]


def test_blocks_count_only_once_confirmed(reader):
    reader.pulls.read_ended(reader.read, [b"x", b"y"])
    assert reader.pool.hashes() == []
    reader.pulls.receive(Confirmed("r", [b"x", b"y"]), now=2)
    assert len(reader.pool.hashes()) == 2
    assert reader.pulls.reads[0].remote == [9]
    reader.pulls.read_ended(reader.pulls.reads.pop(), [b"z"])
    reader.pulls.receive(Confirmed("r", [b"z"]), now=3)
    assert (reader.scheduler.plan().spans[0].start, reader.pulls.failures) == (48, [])


@pytest.mark.parametrize(
    "fault",
    [
        lambda pulls: pulls.receive(Expired("r"), now=2),
        lambda pulls: pulls.receive(Confirmed("r", [b"x", b"other"]), now=2),
        lambda pulls: pulls.holder_lost("holder"),
        lambda pulls: pulls.advance(now=32),
    ],
    ids=["expired", "corrupt", "holder lost", "deadline"],
)
def test_any_fault_is_a_cache_miss(reader, fault):
    reader.pulls.read_ended(reader.read, [b"x", b"y"])
    fault(reader.pulls)
    assert reader.scheduler.plan().spans[0].start == 0
    assert reader.pulls.messages[-1] == ("holder", Close("r"))
    assert len(reader.pulls.failures) == 1


def test_after_a_deadline_the_request_recomputes_into_other_blocks(reader):
    reader.pulls.receive(Grant("r", [], False), now=30)  # a grant must not hide a stuck read
    reader.pulls.advance(now=32)
    assert not set(reader.scheduler.plan().spans[0].block_table) & set(reader.read.local)


def test_an_abort_holds_the_destination_until_the_copy_ends(reader):
    reader.scheduler.abort("r")
    reader.pulls.advance(now=2)
    assert reader.pool.in_use == 2  # a late write would corrupt their next owner
    reader.pulls.read_ended(reader.read, [b"x", b"y"])
    assert (reader.pool.in_use, reader.pool.hashes(), len(reader.pulls)) == (0, [], 0)


def test_a_silent_holder_does_not_count_as_computing(reader):
    reader.pulls.receive(Grant("r", [], False), now=1)
    assert [reader.pulls.awaited_holders(now) for now in (2, 10)] == [["holder"], []]
