"""Opens a worker's tiers, and copies blocks to and from them. Runs on the event loop."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import xxhash

from baton.rates import Tier
from baton.specs import GroupSpec
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.offload import TierCopy
from engine.worker.core import EngineCore
from kvtransfer.shards import Shards
from kvtransfer.tiers.disk import VERSION
from kvtransfer.tiers.storage import CopyBlocks, OpenTiers


class Tiers(NamedTuple):
    blocks: dict[Tier, BlockPool]
    states: dict[Tier, BlockPool]


async def open_tiers(group: GroupSpec, shards: Shards, fingerprint: bytes) -> Tiers:
    # A model's name may be a long path.
    name = group.model.name.encode(errors="surrogatepass")
    model = f"{quote(name, safe='')[-60:]}-{xxhash.xxh32_hexdigest(name)}"
    folder = Path(group.disk_folder, f"kv-{VERSION}", model, group.name)
    blocks = OpenTiers(group.host_blocks, group.disk_blocks, str(folder), fingerprint)
    states = OpenTiers(group.host_states, group.disk_states, str(folder / "states"), fingerprint)
    return Tiers(
        await _open(shards, blocks, group.layout.dcp),
        await _open(shards.states, states, 1) if shards.states else {},
    )


async def _open(shards: Shards, config: OpenTiers, dcp: int) -> dict[Tier, BlockPool]:
    pools: dict[Tier, BlockPool] = {}
    records = await shards.open_tiers(config) if config.host or config.disk else None
    if config.host:
        pools["host"] = BlockPool(config.host, dcp=dcp)
    if records is not None:
        pools["disk"] = BlockPool(config.disk, [(r.slot, r.hash) for r in records], dcp)
    return pools


class OffloadWorker:
    def __init__(
        self, core: EngineCore, shards: Shards, timeout: float, on_change: Callable[[], None]
    ) -> None:
        self._core, self._shards, self._timeout, self._on_change = core, shards, timeout, on_change
        self.queue: asyncio.Queue[TierCopy] = asyncio.Queue()

    async def run(self) -> None:
        """Ends only by failing or being cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._copy(await self.queue.get()))

    async def _copy(self, copy: TierCopy) -> None:
        blocks, slots = ([own[i] for i in copy.indices] for own in (copy.blocks, copy.slots))
        hashes = [copy.hashes[index] for index in copy.indices]
        parents = [copy.hashes[index - 1] if index else b"" for index in copy.indices]
        job = CopyBlocks(copy.tier, copy.is_load, blocks, slots, hashes, parents)
        began = time.monotonic()
        deadline = asyncio.get_running_loop().call_later(self._timeout, self._time_out, copy)
        try:
            num_copied = await self._shards.select(copy.is_state).copy(job)
        finally:
            deadline.cancel()
        self._core.end_copy(copy, num_copied, time.monotonic() - began)
        self._core.advance_transfers()
        self._on_change()

    def _time_out(self, copy: TierCopy) -> None:
        """The request stops waiting. The copy keeps its own pins until it ends."""
        self._core.scheduler.end_load(copy)
        self._on_change()
