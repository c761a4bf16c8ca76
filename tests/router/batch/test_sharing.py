"""How accounts share the queue's database turns and its memory."""

import asyncio
from functools import partial

from hypothesis import given
from hypothesis import strategies as st

from router.batch.fairness import Shares
from router.batch.turns import Turns


async def test_a_flood_of_jobs_delays_another_account_by_one():
    turns, order = Turns(1), []

    async def job(account):
        order.append(account)

    await asyncio.gather(*(turns.run(name, partial(job, name)) for name in "aaaaaab"))
    assert "".join(order) == "abaaaaa"


async def test_a_job_whose_caller_has_left_keeps_its_turn():
    turns, began, gate, order = Turns(1), asyncio.Event(), asyncio.Event(), []

    async def job(name):
        began.set()
        order.append(name)
        await gate.wait()

    names = "running", "dropped", "kept"
    running, dropped, kept = (asyncio.create_task(turns.run("a", partial(job, n))) for n in names)
    await began.wait()
    running.cancel(), dropped.cancel()
    for _ in range(20):
        await asyncio.sleep(0)
    assert order == ["running"]
    gate.set()
    await kept
    assert order == ["running", "kept"]


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 400))))
def test_shares_never_exceed_their_size(items):
    shares = Shares(1000)
    for account, size in items:
        if size <= shares.room_for_one(account):
            shares.add(account, size)
        assert shares.total <= 1000


def test_an_account_leaves_half_for_the_next():
    shares = Shares(1000)
    shares.add("a", shares.room("a"))
    assert (shares.room_for_one("a"), shares.room("b"), shares.room_for_one("b")) == (0, 250, 500)
