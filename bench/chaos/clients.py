"""Times one account's requests while another runs each hostile client."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from subprocess import PIPE

import aiohttp
import psutil
from msgspec import json

from baton.errors import SetupError
from bench.chaos.hostile.catalog import CLIENTS
from bench.chaos.hostile.senders import Door, Sockets
from bench.chaos.tenants import HOSTILE, Tenants, short_chat
from bench.common.load import send_all

_PAUSE_SECONDS = 0.05
_CONNECTING_SECONDS, _SENDING_SECONDS = 4, 0.5  # for a client to reach its full load
_NOT_REPLIES = {"sent", "hung up", "connections at once"}


@dataclass
class Timing:
    ttfts: list[float]
    gaps: list[float]  # between tokens
    failed: list[str]


@dataclass
class Beside:
    client: str
    quiet: Timing  # just before the client ran
    beside: Timing
    seen: dict[str, int]  # by the hostile client
    unexpected: list[str]
    router_growth: int  # bytes, from before the client to the peak


async def run_client(
    tenants: Tenants, name: str, requests: int, seed: str, min_seconds: float = 0
) -> Beside:
    await tenants.settle()
    quiet = await _time(tenants, requests // 4 + 1, f"{seed}/quiet/{name}")
    before = _reset_peak(tenants.router)
    async with _running(tenants, name) as seen:
        timing = _time(tenants, requests, f"{seed}/beside/{name}")
        beside, _ = await asyncio.gather(timing, asyncio.sleep(min_seconds))
        beside.failed += await _check_health(tenants.url)
        growth = _peak(tenants.router) - before
    unexpected = seen.keys() - _NOT_REPLIES - set(CLIENTS[name].replies.split())
    return Beside(name, quiet, beside, dict(seen), sorted(unexpected), growth)


async def _time(tenants: Tenants, requests: int, seed: str) -> Timing:
    bodies = (short_chat(f"{seed}/{number}", ignore_eos=True) for number in range(requests))
    samples = await send_all(tenants.target(), bodies, 1, 60, _PAUSE_SECONDS)
    good = [sample for sample in samples if not sample.error]
    gaps = [later - earlier for each in good for earlier, later in pairwise(each.arrivals)]
    return Timing([each.ttft for each in good], gaps, [s.error for s in samples if s.error])


async def _check_health(url: str) -> list[str]:
    try:
        async with aiohttp.request("GET", f"{url}/health", raise_for_status=True):
            return []
    except (aiohttp.ClientError, TimeoutError) as error:
        return [f"/health: {error!r}"]


@asynccontextmanager
async def _running(tenants: Tenants, name: str) -> AsyncIterator[Counter[str]]:
    """The counts are filled in at the end."""
    port, sender = int(tenants.url.rpartition(":")[2]), CLIENTS[name].sender
    key = tenants.new_key(HOSTILE)
    door = json.encode(Door(port, tenants.grpc_port, key, tenants.model))
    command, seen = (sys.executable, "-m", "bench.chaos.hostile", name), Counter[str]()
    start = asyncio.create_subprocess_exec
    processes = [await start(*command, stdin=PIPE, stdout=PIPE) for _ in range(sender.processes)]
    try:
        for process in processes:
            assert process.stdin and process.stdout
            process.stdin.write(door + b"\n")
            await process.stdout.readline()
        await asyncio.sleep(
            _CONNECTING_SECONDS if isinstance(sender, Sockets) else _SENDING_SECONDS
        )
        yield seen
    finally:
        for process in processes:
            assert process.stdin
            process.stdin.close()
        outputs = [(await process.communicate())[0] for process in processes]
    tenants.revoke(key)  # which cancels its batches
    if not all(outputs):
        raise SetupError(f"The hostile client {name!r} failed.")
    for output in outputs:
        seen.update(json.decode(output))


def _reset_peak(router: psutil.Process) -> int:
    for process in (router, *router.children()):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return _peak(router)


def _peak(router: psutil.Process) -> int:
    """Adds the peaks of the helper processes that the router has now."""
    kibibytes = 0
    for process in (router, *router.children()):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            kibibytes += sum(map(int, re.findall(r"VmHWM:\s+(\d+)", status)))
    return kibibytes << 10
