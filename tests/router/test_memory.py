import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from router.errors import Problem, RequestError
from router.memory import BACKGROUND, MemoryBudget, Reservation


def fill(budget, account, *multiple):
    held = []
    with suppress(RequestError):
        while True:
            (reservation := Reservation(budget, account, *multiple)).resize_now(1)
            held.append(reservation)
    return held


def test_each_account_that_takes_all_it_can_leaves_some_for_the_next():
    budget = MemoryBudget(1024)
    assert [len(fill(budget, name)) for name in "abcd"] == [768, 192, 48, 12]


def test_batch_items_leave_room_for_their_own_accounts_requests():
    budget = MemoryBudget(1024)
    assert (len(fill(budget, "a", BACKGROUND)), len(fill(budget, "a"))) == (512, 256)


def test_what_could_never_fit_is_not_told_to_retry():
    with pytest.raises(RequestError, match="router_memory") as refusal:
        Reservation(MemoryBudget(1024), "a").resize_now(769)
    assert refusal.value.problem is Problem.TOO_LARGE


async def test_freed_memory_goes_to_the_account_that_holds_least(monkeypatch):
    monkeypatch.setattr("router.memory.WAIT_SECONDS", 0.05)
    budget = MemoryBudget(1000)
    first, second = Reservation(budget, "big"), Reservation(budget, "big")
    first.resize_now(100)
    second.resize_now(600)
    names = "big", "small", "gone"
    waits = [asyncio.create_task(Reservation(budget, name).resize(500)) for name in names]
    await asyncio.sleep(0)
    waits[2].cancel()
    await asyncio.sleep(0)
    second.release()
    big, small, _ = await asyncio.gather(*waits, return_exceptions=True)
    assert (big.problem, small, budget.free) == (Problem.BUSY, None, 400)


@seed(0)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 750)), max_size=40))
def test_the_budget_is_never_overdrawn_and_nothing_leaks(changes):
    budget = MemoryBudget(1000)
    reservations = [Reservation(budget, "ab"[number % 2]) for number in range(6)]
    for number, size in changes:
        with suppress(RequestError):
            reservations[number].resize_now(size)
        held = Counter()
        for each in reservations:
            held[each.account] += each.size
        assert 0 < budget.free == 1000 - held.total()
        assert max(held.values()) <= 750
    for each in reservations:
        each.release()
    assert budget.free == 1000
