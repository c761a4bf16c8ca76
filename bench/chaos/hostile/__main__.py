"""Runs one hostile client until its standard input closes, and prints what it saw.

It has the lowest priority, because it stands for a client on another machine.
"""

import asyncio
import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from msgspec import json

from bench.chaos.hostile.catalog import CLIENTS
from bench.chaos.hostile.senders import Door


async def main() -> None:
    door, seen = json.decode(sys.stdin.readline(), type=Door), Counter[str]()
    sending = asyncio.create_task(CLIENTS[sys.argv[1]].sender.run(door, seen))
    while not (seen or sending.done()):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    print("sending", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    if sending.done():
        sending.result()
    print(json.encode(seen).decode(), flush=True)
    os._exit(0)  # which hangs up at once


def _use_idle_cores() -> None:
    """Linux may share the cores between sessions first, whatever their processes' priorities."""
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    os.setsid()
    with suppress(OSError):  # the kernel has no such groups
        Path("/proc/self/autogroup").write_text("19")


if __name__ == "__main__":
    _use_idle_cores()
    asyncio.run(main())
