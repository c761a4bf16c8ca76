"""Revokes a key, loses each of the cluster's own processes, and stops it, always under a stream."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import psutil
from sqlalchemy import func, select

from baton.errors import SetupError
from bench.chaos.tenants import DRAIN_SECONDS, HOSTILE, Tenants, short_chat
from bench.common.load import Sample, send_all
from cluster.client import Client, account_path
from router.accounts.keys import id_of
from router.store.tables import usage

_LOST_SECONDS = 5  # of a stream's usage, when its router is killed
_HEAL_SECONDS = 180
_RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}


class Outcome(NamedTuple):
    found: str
    is_right: bool


async def revoke_key(tenants: Tenants) -> Outcome:
    key = tenants.new_key(HOSTILE)
    client, base = Client(tenants.url, key), account_path(HOSTILE)
    items = {"requests": [_endless(str(number)) for number in range(300)]}
    submitted = client.call(f"{base}/run/{tenants.model}?queueRequest=true", items)
    async with _streaming(tenants, key, 1) as stream:
        tenants.revoke(key)
        revoked = time.perf_counter()
    sample, reader = stream.result(), Client(tenants.url, tenants.new_key(HOSTILE))
    batch = reader.call(f"{base}/batches/{submitted['result']['request_id']}")["result"]["status"]
    found = f"its stream ended after {sample.ended - revoked:.1f} s, and its batch is {batch}"
    return Outcome(found, "revoked" in (sample.error or "") and batch == "cancelled")


async def kill_router(tenants: Tenants) -> Outcome:
    key = tenants.new_key(HOSTILE)
    async with _streaming(tenants, key, _LOST_SECONDS + 1) as stream:
        tenants.router.kill()
    sample, billed = stream.result(), billed_tokens(tenants, key)
    lost = max(sample.output_tokens - billed, 0) * sample.mean_itl
    has_healed = await eventually(partial(serves, tenants))
    found = f"{billed} of {sample.output_tokens} tokens billed, which misses {lost:.1f} s"
    return Outcome(found, billed > 0 and lost <= _LOST_SECONDS and has_healed)


async def lose(title: str, expected: str, tenants: Tenants, *, freezes: bool = False) -> Outcome:
    """The cluster has healed only if it can replace a worker, which is killed too."""
    (worker,) = tenants.admin.call("/admin/status")["workers"]
    victim, began = tenants.titled(title)[0], time.monotonic()
    victim.suspend() if freezes else victim.kill()
    psutil.Process(worker["pid"]).kill()

    async def has_ended() -> bool:
        return tenants.has_exited or await serves(tenants)

    if not await eventually(has_ended):
        return Outcome(f"the cluster lingers after {_HEAL_SECONDS} s", False)
    end = "exited" if tenants.has_exited else "healed"
    return Outcome(f"the cluster {end} after {time.monotonic() - began:.0f} s", end == expected)


async def terminate(tenants: Tenants) -> Outcome:
    key = tenants.new_key(HOSTILE)
    async with _streaming(tenants, key, 1) as stream:
        tenants.launcher.terminate()
        signalled = time.perf_counter()
        await asyncio.sleep(DRAIN_SECONDS / 2)
        (late,) = await send_all(tenants.target(), [short_chat("late")], 1)
    await eventually(lambda: asyncio.sleep(0, tenants.has_exited))
    sample, billed = stream.result(), billed_tokens(tenants, key)
    seconds = sample.ended - signalled
    found = f"a stream ran {seconds:.1f} s more; {billed} of {sample.output_tokens} tokens billed"
    has_drained = seconds >= DRAIN_SECONDS and "stopping" in (sample.error or "")
    is_right = has_drained and billed >= sample.output_tokens and late.status == 503
    return Outcome(f"{found}; a new request got {late.status}", is_right and tenants.has_exited)


LOSSES: dict[str, Callable[[Tenants], Coroutine[None, None, Outcome]]] = {
    "A key is revoked": revoke_key,
    "The router is killed": kill_router,
    "Serve's controller is killed": partial(lose, "ServeController", "healed"),
    "HAProxy is killed": partial(lose, r"^\S*haproxy ", "healed"),
    "SIGTERM": terminate,
    "The raylet is killed": partial(lose, r"^\S*/raylet ", "exited"),
    "The raylet is frozen": partial(lose, r"^\S*/raylet ", "exited", freezes=True),
    "The control store is killed": partial(lose, r"^\S*/gcs_server ", "exited"),
}


def _endless(seed: str) -> dict:
    return short_chat(seed, max_tokens=1 << 20, ignore_eos=True)


@asynccontextmanager
async def _streaming(
    tenants: Tenants, key: str, seconds: float
) -> AsyncIterator[asyncio.Task[Sample]]:
    """Yields once a stream has run for `seconds`, and afterwards waits for its end."""

    async def stream() -> Sample:
        target = tenants.target(key)
        target.fields = _RUNNING_USAGE
        return (await send_all(target, [_endless(key)], 1))[0]

    task = asyncio.create_task(stream())
    await asyncio.sleep(seconds)
    if task.done():
        raise SetupError(f"A stream ended too soon: {task.result().error or 'a short context'}.")
    yield task
    await task


def billed_tokens(tenants: Tenants, key: str) -> int:
    with tenants.database() as connection:
        own = usage.c.key == id_of(key)
        return connection.scalar(select(func.sum(usage.c.output_tokens)).where(own)) or 0


async def serves(tenants: Tenants) -> bool:
    with suppress(SetupError):
        return not (await send_all(tenants.target(), [short_chat("")], 1, max_wait=5))[0].error
    return False


async def eventually(condition: Callable[[], Awaitable[object]]) -> bool:
    deadline = time.monotonic() + _HEAL_SECONDS
    while not (is_true := await condition()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.5)
    return bool(is_true)
