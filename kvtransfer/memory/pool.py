"""The KV pool's memory as transfers see it: contiguous blocks, each of contiguous KV heads."""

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
    """A KV pool in host memory or on a GPU."""

    blocks: Any  # uint8 [block, head, byte], a numpy or CuPy array; both export DLPack
    address: int
    head_bytes: int
    gpu: int | None = None

    @abstractmethod
    def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        """Returns, for each block, the concatenated checksums of its heads."""

    @abstractmethod
    def host_pool(self, spec: KVSpec, count: int) -> "Memory":
        """Allocates a pool in host memory that can be copied to and from this one."""

    @abstractmethod
    def copy_from(self, source: Any, theirs: Sequence[int], ours: Sequence[int]) -> None: ...

    def enter_thread(self) -> None:  # noqa: B027, as host memory needs nothing
        """Lets libraries that are called from this thread reach the pool."""

    def extents(self, pool: Shard, heads: range, blocks: Sequence[int]) -> np.ndarray:
        """Returns a NIXL descriptor (address, length, device) for `heads` of each block."""
        origin = pool.address + (heads.start - pool.first_head) * self.head_bytes
        stride, size = len(pool.heads) * self.head_bytes, len(heads) * self.head_bytes
        device = pool.gpu or 0
        return np.array([(origin + block * stride, size, device) for block in blocks], np.uint64)


class CpuMemory(Memory):
    """Starts as zeros. The OS commits its pages only as blocks are first written."""

    def __init__(self, spec: KVSpec, count: int) -> None:
        self.head_bytes = spec.head_bytes
        size = count * spec.block_bytes
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise SetupError(f"No memory for a KV pool of {size} bytes: {error}.") from None
        with suppress(OSError):  # attention reads scattered blocks, so small pages miss the TLB
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.blocks = np.frombuffer(memory, np.uint8).reshape(count, spec.heads, -1)
        self.address = self.blocks.ctypes.data

    def host_pool(self, spec: KVSpec, count: int) -> "CpuMemory":
        return CpuMemory(spec, count)

    def copy_from(self, source: Memory, theirs: Sequence[int], ours: Sequence[int]) -> None:
        for their, our in zip(theirs, ours, strict=True):
            self.blocks[our] = source.blocks[their]

    def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        return [
            b"".join(xxhash.xxh3_64_digest(head.data) for head in self.blocks[block])
            for block in blocks
        ]
