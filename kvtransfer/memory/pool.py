"""The pool's memory as transfers see it: a run of blocks, each a run of KV heads."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from baton.errors import SetupError
from baton.specs import KVSpec
from kvtransfer.messages import Shard


class Memory(ABC):
    """A pool, in host memory or on a GPU."""

    blocks: Any  # uint8 [block, head, byte], of numpy or CuPy; both export DLPack
    address: int
    head_bytes: int
    gpu: int | None = None

    @abstractmethod
    def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        """For each block, the checksums of its heads, end to end."""

    @abstractmethod
    def host_pool(self, spec: KVSpec, count: int) -> "Memory":
        """One in host memory, that can be copied to and from this one."""

    @abstractmethod
    def copy_from(self, source: Any, theirs: Sequence[int], ours: Sequence[int]) -> None: ...

    def enter_thread(self) -> None:  # noqa: B027, as host memory needs nothing
        """Lets libraries that are called from this thread reach the pool."""

    def extents(self, pool: Shard, heads: range, blocks: Sequence[int]) -> np.ndarray:
        """The address, length and device of some heads in each block of this or another pool."""
        origin = pool.address + (heads.start - pool.first_head) * self.head_bytes
        stride, size = len(pool.heads) * self.head_bytes, len(heads) * self.head_bytes
        device = pool.gpu or 0
        return np.array([(origin + block * stride, size, device) for block in blocks], np.uint64)


class PoolMemory(Memory):
    """Zeroed, and backed by the system only as blocks are first written."""

    def __init__(self, spec: KVSpec, count: int) -> None:
        self.head_bytes = spec.head_bytes
        size = count * spec.block_bytes
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise SetupError(f"No memory for a KV pool of {size} bytes: {error}.") from None
        with suppress(OSError):  # attention hops between blocks, so small pages miss the TLB
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.blocks = np.frombuffer(memory, np.uint8).reshape(count, spec.heads, -1)
        self.address = self.blocks.ctypes.data

    def host_pool(self, spec: KVSpec, count: int) -> "PoolMemory":
        return PoolMemory(spec, count)

    def copy_from(self, source: Memory, theirs: Sequence[int], ours: Sequence[int]) -> None:
        for their, our in zip(theirs, ours, strict=True):
            self.blocks[our] = source.blocks[their]

    def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        return [
            b"".join(xxhash.xxh3_64_digest(head.data) for head in self.blocks[block])
            for block in blocks
        ]
