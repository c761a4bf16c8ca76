"""One rank's storage for the tiers under its pool, and the threads that copy to and from it."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from baton.rates import LOWER_TIERS, Tier
from baton.specs import KVSpec
from kvtransfer.memory.pool import Memory
from kvtransfer.tiers.disk import DiskStorage, Record

logger = logging.getLogger(__name__)


class Opening(Struct, tag=True):
    """Sizes are in blocks. `number` picks among the disk files that a group's workers have."""

    kv: KVSpec
    host: int
    disk: int
    folder: str
    fingerprint: bytes
    number: int | None = None


class Opened(Struct):
    number: int | None
    records: list[Record]


class Copy(Struct, tag=True):
    tier: Tier
    is_load: bool
    blocks: list[int]
    slots: list[int]
    hashes: list[bytes]
    parents: list[bytes]  # empty for a chain's first block


class TierStorage(Protocol):
    """Both calls give how many of the leading blocks were copied whole."""

    def save(self, blocks: Sequence[int], records: Sequence[Record]) -> int: ...

    def load(self, blocks: Sequence[int], records: Sequence[Record]) -> int: ...


class HostStorage:
    def __init__(self, pool: Memory, kv: KVSpec, slots: int) -> None:
        self._pool, self._memory = pool, pool.host_pool(kv, slots + 1)

    def save(self, blocks: Sequence[int], records: Sequence[Record]) -> int:
        self._memory.copy_from(self._pool, blocks, [record.slot for record in records])
        return len(blocks)

    def load(self, blocks: Sequence[int], records: Sequence[Record]) -> int:
        self._pool.copy_from(self._memory, [record.slot for record in records], blocks)
        return len(blocks)


class LocalTiers:
    """Each tier has a thread for loads and one for saves, so that no load queues behind a save."""

    def __init__(self, pool: Memory, heads: range) -> None:
        self._pool, self._heads = pool, heads
        self._shelves: dict[Tier, TierStorage] = {}
        self._disk: DiskStorage | None = None
        self._threads = {
            (tier, is_load): ThreadPoolExecutor(1, f"baton-{tier}", pool.enter_thread)
            for tier in LOWER_TIERS
            for is_load in (False, True)
        }

    def open(self, opening: Opening) -> Future[Opened]:
        return self._threads["disk", True].submit(self._open, opening)

    def copy(self, copy: Copy) -> Future[int]:
        return self._threads[copy.tier, copy.is_load].submit(self._copy, copy)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)
        if self._disk:
            self._disk.close()

    def _open(self, opening: Opening) -> Opened:
        if opening.host:
            self._shelves["host"] = HostStorage(self._pool, opening.kv, opening.host)
        if not opening.disk:
            return Opened(None, [])
        folder = Path(opening.folder, f"heads-{self._heads.start}-{self._heads.stop}")
        try:
            disk = DiskStorage(self._pool, opening.kv, folder, opening.number)
            self._shelves["disk"] = self._disk = disk
            return Opened(disk.number, disk.restore(opening.fingerprint, opening.disk))
        except OSError as error:
            logger.warning("The disk tier in %s cannot be used: %s.", folder, error)
            return Opened(None, [])

    def _copy(self, copy: Copy) -> int:
        shelf = self._shelves[copy.tier]
        records = list(map(Record, copy.slots, copy.hashes, copy.parents))
        return (shelf.load if copy.is_load else shelf.save)(copy.blocks, records)
