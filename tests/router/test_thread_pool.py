import asyncio
import gc
import threading
import weakref

import pytest

from router.errors import Problem, RequestError
from router.limits import MAX_BODY_BYTES
from router.thread_pool import ThreadPool
from router.thread_pool.checkpoints import checkpoint


class Endless:
    """A job that passes checkpoints until it is told to end."""

    def __init__(self):
        self.may_end, self.inside, self.starts = threading.Event(), [], 0

    def __call__(self):
        self.starts += 1
        self.inside.append(None)
        try:
            while not self.may_end.wait(0.001):
                checkpoint()
            return "done"
        finally:
            self.inside.pop()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110 - threads change it
            await asyncio.sleep(0.002)


async def test_an_accounts_backlog_is_bounded_by_its_size_and_refuses_no_other():
    pool, gate = ThreadPool(4), threading.Event()
    held = [asyncio.create_task(pool.run(gate.wait, "a", 64 << 20)) for _ in range(3)]
    await asyncio.sleep(0)
    try:
        with pytest.raises(RequestError) as refusal:
            await pool.run(gate.wait, "a", 64 << 20)
        assert await pool.run(lambda: "small", "a") == "small"
        assert await pool.run(lambda: "other", "b", MAX_BODY_BYTES) == "other"
    finally:
        gate.set()
    await asyncio.gather(*held)
    assert refusal.value.problem is Problem.BUSY
    assert await pool.run(gate.wait, "a", MAX_BODY_BYTES)


@pytest.mark.parametrize("threads", [1, 4])
async def test_a_cheap_job_passes_long_ones_that_looked_small(threads):
    pool, job = ThreadPool(threads), Endless()
    long = [asyncio.create_task(pool.run(job, "a")) for _ in range(8)]
    await until(lambda: job.starts)
    try:
        assert [await pool.run(account.upper, account) for account in "ab"] == ["A", "B"]
        await until(lambda: job.starts >= 8 and len(job.inside) == max(1, threads // 2))
    finally:
        job.may_end.set()
    assert await asyncio.gather(*long) == ["done"] * 8


async def test_a_cancelled_run_returns_once_its_job_has_stopped_or_never_starts_it():
    pool, job = ThreadPool(4), Endless()
    runs = [asyncio.create_task(pool.run(job, "a", 2 << 20)) for _ in range(6)]
    await until(lambda: job.starts == 2)
    for run in reversed(runs):
        run.cancel()
    await asyncio.wait(runs)
    assert all(run.cancelled() for run in runs)
    assert (job.starts, job.inside) == (2, [])


async def test_a_failed_jobs_memory_is_freed_without_the_garbage_collector():
    pool, held = ThreadPool(4), []

    def fail():
        large = Endless()
        held.append(weakref.ref(large))
        raise ValueError

    gc.disable()
    try:
        try:
            await pool.run(fail, "a")
        except ValueError:
            assert held[0]()
        await until(lambda: not held[0]())
    finally:
        gc.enable()
