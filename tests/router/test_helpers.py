import asyncio
import os
import signal
import threading
from functools import partial

import psutil
import pytest

from router.thread_pool import ThreadPool
from router.thread_pool.helpers import OverLimit, call_in_helper, reserved
from tests.router.test_thread_pool import Endless, until

MIB = 1 << 20


def call(function, *arguments, seconds=10):
    with reserved(32 * MIB):
        return call_in_helper(partial(function, *arguments), 32 * MIB, seconds)


def test_a_helper_has_a_low_priority_and_outlives_an_error():
    pid = call(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        call(int, "x")
    assert call(os.getpid) == pid != os.getpid()
    assert call(os.nice, 0) == min(os.nice(0) + 10, 19)


def test_a_call_is_ended_at_its_limit_of_memory_or_cpu_time():
    with pytest.raises(OverLimit):
        call(bytearray, 64 * MIB)
    with pytest.raises(OverLimit):
        call(sum, range(10**12), seconds=0.05)
    assert len(call(bytes, 16 * MIB)) == 16 * MIB


def test_a_helper_that_died_while_idle_fails_no_call():
    os.kill(pid := call(os.getpid), signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert call(os.getpid) != pid


async def test_a_helper_is_killed_when_the_client_leaves():
    pid, has_begun = call(os.getpid), threading.Event()

    def job():
        with reserved(MIB):
            has_begun.set()
            call_in_helper(signal.pause, MIB, 10)

    run = asyncio.create_task(ThreadPool(4).run(job, "a"))
    await until(has_begun.is_set)
    run.cancel()
    await asyncio.wait([run])
    assert not psutil.pid_exists(pid)


async def test_memory_is_shared_out_so_that_one_account_leaves_some():
    pool, inner, holders = ThreadPool(4), Endless(), []

    def hold(name, size):
        with reserved(size * MIB):
            holders.append(name)
            inner()

    runs = []
    try:
        for name, size in (("a1", 700), ("a2", 200), ("b1", 700), ("c1", 300)):
            runs.append(asyncio.create_task(pool.run(partial(hold, name, size), name[0])))
            await until(lambda: holders)
        await until(lambda: "c1" in holders)
        assert holders == ["a1", "c1"]
    finally:
        inner.may_end.set()
    await asyncio.gather(*runs)
    assert len(holders) == 4
