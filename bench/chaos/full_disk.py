"""Fills a cluster's state disk, and then kills its worker and its router.

The disk is a small tmpfs, in a mount namespace that only this module's own process is in.
"""

import asyncio
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from msgspec import json

from bench.chaos.losses import Outcome, billed_tokens, eventually, serves
from bench.chaos.tenants import Tenants, two_tenants

NAME = "The state disk is full"
_OWN_MOUNTS = ("unshare", "--user", "--map-root-user", "--mount")


def run_on_full_disk(model: dict[str, Any], folder: Path) -> Outcome | None:
    """Returns None if this user may not make a namespace."""
    if subprocess.run([*_OWN_MOUNTS, "true"], capture_output=True).returncode:
        return None
    folder.mkdir()
    command = [*_OWN_MOUNTS, sys.executable, "-m", __name__, json.encode(model).decode(), folder]
    if (run := subprocess.run(list(map(str, command)), stdout=subprocess.PIPE)).returncode:
        return Outcome("the run failed", False)
    return json.decode(run.stdout, type=Outcome)


async def _fill_and_kill(tenants: Tenants) -> Outcome:
    (worker,), filler = tenants.admin.call("/admin/status")["workers"], tenants.folder / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    psutil.Process(worker["pid"]).kill()
    tenants.router.kill()
    if not await eventually(partial(serves, tenants)):
        return Outcome("the worker and the router were not replaced", False)
    filler.unlink()
    is_billed = await eventually(lambda: asyncio.to_thread(billed_tokens, tenants, tenants.key))
    usage = "was written once there was room" if is_billed else "was lost"
    return Outcome(f"a killed worker and router were replaced, and usage {usage}", is_billed)


if __name__ == "__main__":
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "none", sys.argv[2]], check=True)
    with two_tenants(json.decode(sys.argv[1]), Path(sys.argv[2])) as running:
        print(json.encode(asyncio.run(_fill_and_kill(running))).decode())
