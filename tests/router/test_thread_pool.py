import asyncio
import threading

import pytest

from router.errors import Problem, RequestError
from router.limits import MAX_BODY_BYTES
from router.thread_pool import ThreadPool


async def test_waiting_work_is_bounded_by_its_size():
    pool, gate = ThreadPool(4), threading.Event()
    held = [asyncio.create_task(pool.run(gate.wait, "a", 64 << 20)) for _ in range(3)]
    await asyncio.sleep(0)
    try:
        with pytest.raises(RequestError) as refusal:
            await pool.run(gate.wait, "a", 64 << 20)
        assert await pool.run(lambda: "small", "a") == "small"
    finally:
        gate.set()
    await asyncio.gather(*held)
    assert refusal.value.problem is Problem.BUSY
    assert await pool.run(gate.wait, "a", MAX_BODY_BYTES)
