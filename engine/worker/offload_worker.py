"""Opens a worker's tiers, and carries out their moves on its shards. Runs on the event loop."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import xxhash

from baton.rates import Tier
from baton.specs import GroupSpec
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import Move, OffloadManager
from engine.scheduler.scheduler import Scheduler
from kvtransfer.shards import Shards
from kvtransfer.tiers.disk import VERSION
from kvtransfer.tiers.storage import Copy, Opening


async def open_tiers(group: GroupSpec, shards: Shards, fingerprint: bytes) -> dict[Tier, BlockPool]:
    pools: dict[Tier, BlockPool] = {}
    if not (group.host_blocks or group.disk_blocks):
        return pools
    # A model's name may be a long path.
    name = group.model.name.encode(errors="surrogatepass")
    model = f"{quote(name, safe='')[-60:]}-{xxhash.xxh32_hexdigest(name)}"
    folder = Path(group.disk_folder, f"kv-{VERSION}", model, group.name)
    kv = group.model.kv.shard(group.layout)
    opening = Opening(kv, group.host_blocks, group.disk_blocks, str(folder), fingerprint)
    records = await shards.open_tiers(opening)
    if group.host_blocks:
        pools["host"] = BlockPool(group.host_blocks)
    if records is not None:
        pools["disk"] = BlockPool(group.disk_blocks, [(r.slot, r.hash) for r in records])
    return pools


class OffloadWorker:
    def __init__(
        self,
        tiers: OffloadManager,
        shards: Shards,
        scheduler: Scheduler,
        calibration: Calibration,
        timeout: float,
        on_change: Callable[[], None],
    ) -> None:
        self._tiers, self._shards, self._scheduler = tiers, shards, scheduler
        self._calibration, self._timeout, self._on_change = calibration, timeout, on_change
        self._migrations: asyncio.Queue[Move] = asyncio.Queue()

    def advance(self) -> None:
        while self._tiers.moves:
            self._migrations.put_nowait(self._tiers.moves.pop(0))

    async def run(self) -> None:
        """Ends only by failing or being cancelled."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._carry_out(await self._migrations.get()))

    async def _carry_out(self, move: Move) -> None:
        blocks, slots = ([own[i] for i in move.copied] for own in (move.blocks, move.slots))
        hashes = [move.hashes[index] for index in move.copied]
        parents = [move.hashes[index - 1] if index else b"" for index in move.copied]
        copy, began = (
            Copy(move.tier, move.is_load, blocks, slots, hashes, parents),
            time.monotonic(),
        )
        loop = asyncio.get_running_loop()
        deadline = loop.call_later(self._timeout, self._give_up, move)
        try:
            count = await self._shards.copy(copy)
        finally:
            deadline.cancel()
        if move.is_load and count == len(blocks):
            self._calibration.loaded(move.tier, count, time.monotonic() - began)
        self._scheduler.moved(move, count)
        self.advance()
        self._on_change()

    def _give_up(self, move: Move) -> None:
        self._scheduler.give_up(move)
        self._on_change()
