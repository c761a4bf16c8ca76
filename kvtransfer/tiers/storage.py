"""One rank's storage for the host and disk tiers, and the threads that offload and load blocks."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from baton.models.cache import KVSpec
from baton.rates import LOWER_TIERS, Tier
from kvtransfer.memory.pool import Memory
from kvtransfer.tiers.disk import DiskStorage, Record

logger = logging.getLogger(__name__)


class OpenTiers(Struct, tag=True):
    """`host` and `disk` count blocks. `number` prefers one of the group's numbered disk files."""

    host: int
    disk: int
    folder: str
    fingerprint: bytes
    number: int | None = None
    dcp: int = 1
    dcp_rank: int = 0
    parts: list[int] = []  # those that this rank stores, which its stripe fills in


class OpenedTiers(Struct):
    number: int | None
    records: list[Record]


class CopyBlocks(Struct, tag=True):
    tier: Tier
    is_load: bool
    blocks: list[int]
    slots: list[int]
    hashes: list[bytes]
    parents: list[bytes]  # empty for a prompt's first block


class TierStorage(Protocol):
    """Both methods return how many leading blocks were copied in full."""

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

    def __init__(self, pool: Memory, heads: Sequence[range]) -> None:
        self._pool, self._heads = pool, heads
        self._storage: dict[Tier, TierStorage] = {}
        self._disk: DiskStorage | None = None
        self._threads = {
            (tier, is_load): ThreadPoolExecutor(1, f"baton-{tier}", pool.enter_thread)
            for tier in LOWER_TIERS
            for is_load in (False, True)
        }

    def open(self, config: OpenTiers) -> Future[OpenedTiers]:
        return self._threads["disk", True].submit(self._open, config)

    def copy(self, copy: CopyBlocks) -> Future[int]:
        return self._threads[copy.tier, copy.is_load].submit(self._copy, copy)

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown(cancel_futures=True)
        if self._disk:
            self._disk.close()

    def _open(self, config: OpenTiers) -> OpenedTiers:
        heads = [own if part in config.parts else range(0) for part, own in enumerate(self._heads)]
        kv = self._pool.spec.narrowed(heads)
        if config.host:
            self._storage["host"] = HostStorage(self._pool, kv, config.host)
        if not config.disk:
            return OpenedTiers(None, [])
        # The name says which share of the KV the files hold, so another layout never reads them.
        name = "-and-".join(f"{own.start}-{own.stop}" for own in heads)
        stripe = f"-dcp-{config.dcp_rank}-of-{config.dcp}" if config.dcp > 1 else ""
        folder = Path(config.folder, f"heads-{name}{stripe}")
        try:
            disk = DiskStorage(self._pool, kv, folder, config.number)
            self._storage["disk"] = self._disk = disk
            return OpenedTiers(disk.number, disk.restore(config.fingerprint, config.disk))
        except OSError as error:
            logger.warning("The disk tier in %s cannot be used: %s.", folder, error)
            return OpenedTiers(None, [])

    def _copy(self, copy: CopyBlocks) -> int:
        storage = self._storage[copy.tier]
        records = list(map(Record, copy.slots, copy.hashes, copy.parents))
        return (storage.load if copy.is_load else storage.save)(copy.blocks, records)
