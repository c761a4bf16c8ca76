"""The KV pool's memory as transfers see it: contiguous blocks, of parts, of KV heads."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import xxhash

from baton.errors import SetupError
from baton.models.cache import KVSpec
from kvtransfer.hello import Shard


class Run(NamedTuple):
    """Bytes that lie together in the blocks of two pools: their offset in each, and their size."""

    theirs: int
    ours: int
    size: int


class Memory(ABC):
    """A KV pool in host memory or on a GPU."""

    spec: KVSpec
    blocks: Any  # uint8 [block, byte], a numpy or CuPy array; both export DLPack
    address: int
    gpu: int | None = None

    @abstractmethod
    def checksums(self, blocks: Sequence[int], part: int) -> list[bytes]:
        """Returns, for each block, the concatenated checksums of the part's heads."""

    @abstractmethod
    def host_pool(self, spec: KVSpec, count: int) -> "Memory":
        """Allocates a pool in host memory that can be copied to and from this one."""

    @abstractmethod
    def copy_from(self, source: Any, theirs: Sequence[int], ours: Sequence[int]) -> None:
        """Copies the parts that both pools have. A tier's pool may have no heads of some."""

    def enter_thread(self) -> None:  # noqa: B027, as host memory needs nothing
        """Lets libraries that are called from this thread reach the pool."""

    def offset(self, part: int) -> int:
        return sum(earlier.block_bytes for earlier in self.spec.parts[:part])

    def part(self, part: int) -> Any:
        """Returns a view of one part of the blocks: uint8 [block, head, byte]."""
        shape, start = self.spec.parts[part], self.offset(part)
        data = self.blocks[:, start : start + shape.block_bytes]
        return data.reshape(len(data), shape.heads, shape.head_bytes)

    def runs(
        self, theirs: Sequence[range], ours: Sequence[range], parts: Container[int]
    ) -> list[Run]:
        """Locates the heads of `parts` that two pools share, given each one's heads of every part.

        Adjacent runs are joined, so between pools with the same heads a block is one run.
        """
        runs: list[Run] = []
        their_start = our_start = 0
        for part, (shape, their, our) in enumerate(zip(self.spec.parts, theirs, ours, strict=True)):
            first, end = max(their.start, our.start), min(their.stop, our.stop)
            if part in parts and first < end:
                run = Run(
                    their_start + (first - their.start) * shape.head_bytes,
                    our_start + (first - our.start) * shape.head_bytes,
                    (end - first) * shape.head_bytes,
                )
                if (
                    runs
                    and run.theirs - runs[-1].theirs == run.ours - runs[-1].ours == runs[-1].size
                ):
                    runs[-1] = runs[-1]._replace(size=runs[-1].size + run.size)
                else:
                    runs.append(run)
            their_start += len(their) * shape.head_bytes
            our_start += len(our) * shape.head_bytes
        return runs

    def extents(
        self, pool: Shard, runs: Sequence[tuple[int, int]], blocks: Sequence[int]
    ) -> np.ndarray:
        """Returns a NIXL descriptor (address, length, device) for each block's (offset, size)."""
        stride, device = self.spec.narrowed(pool.heads).block_bytes, pool.gpu or 0
        starts = (pool.address + block * stride for block in blocks)
        extents = [(start + offset, size, device) for start in starts for offset, size in runs]
        return np.array(extents, np.uint64)

    def _common_runs(self, source: "Memory") -> list[Run]:
        theirs, ours = ([range(part.heads) for part in pool.spec.parts] for pool in (source, self))
        return self.runs(theirs, ours, range(len(ours)))


class CpuMemory(Memory):
    """Starts as zeros. The OS commits its pages only as blocks are first written."""

    def __init__(self, spec: KVSpec, count: int) -> None:
        self.spec = spec
        size = count * spec.block_bytes
        try:
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise SetupError(f"No memory for a KV pool of {size} bytes: {error}.") from None
        with suppress(OSError):  # attention reads scattered blocks, so small pages miss the TLB
            memory.madvise(mmap.MADV_HUGEPAGE)
        self.blocks = np.frombuffer(memory, np.uint8).reshape(count, -1)
        self.address = self.blocks.ctypes.data

    def host_pool(self, spec: KVSpec, count: int) -> "CpuMemory":
        return CpuMemory(spec, count)

    def copy_from(self, source: Memory, theirs: Sequence[int], ours: Sequence[int]) -> None:
        for start, to, size in self._common_runs(source):
            for their, our in zip(theirs, ours, strict=True):
                self.blocks[our, to : to + size] = source.blocks[their, start : start + size]

    def checksums(self, blocks: Sequence[int], part: int) -> list[bytes]:
        data = self.part(part)
        return [
            b"".join(xxhash.xxh3_64_digest(head.data) for head in data[block]) for block in blocks
        ]
