import asyncio
import os
import signal
import time
from functools import partial

import psutil
import pytest

from router.thread_pool import ThreadPool, helpers
from router.thread_pool.checkpoints import current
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


def test_a_call_whose_helper_is_killed_runs_again_and_is_not_blamed(tmp_path):
    assert call(os.system, f"mkdir {tmp_path}/once && kill -9 $PPID; exit 0") == 0
    assert (tmp_path / "once").exists()
    with pytest.raises(Exception, match="killed a helper"):
        call(signal.raise_signal, signal.SIGKILL)


def test_a_helper_pauses_with_its_job(monkeypatch):
    pid, pauses = call(os.getpid), []

    class Yielding:
        must_yield = False

        def give_way(self):
            pauses.append(os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT).si_status)
            self.must_yield = False

    monkeypatch.setattr(current, "job", job := Yielding())
    monkeypatch.setattr(helpers, "checkpoint", lambda: setattr(job, "must_yield", True))
    call_in_helper(partial(time.sleep, 0.2), MIB, 10)
    assert pauses == [signal.SIGSTOP]


async def test_a_helper_is_killed_when_the_client_leaves():
    pid, idle = call(os.getpid), len(helpers._idle)
    run = asyncio.create_task(ThreadPool(4).run(partial(call, signal.pause), "a"))
    await until(lambda: len(helpers._idle) < idle)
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
        for name, size in (("a1", 700), ("a2", 300), ("b1", 700), ("c1", 300), ("d1", 192)):
            runs.append(asyncio.create_task(pool.run(partial(hold, name, size), name[0])))
            await until(lambda: holders)
        await until(lambda: {"c1", "d1"} <= set(holders))
        assert sorted(holders) == ["a1", "c1", "d1"], "a small job waits for no large one"
    finally:
        inner.may_end.set()
    await asyncio.gather(*runs)
    assert len(holders) == 5
