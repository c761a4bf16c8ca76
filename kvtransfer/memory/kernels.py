"""Compiles kernels.cu and runs it beside compute, on a stream of its own."""

import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cupy import cuda
from cupy.cuda import runtime
from cupy_backends.cuda.libs import nvrtc

from baton.errors import SetupError
from kvtransfer.memory.pool import Memory, Run

_VECTOR_BYTES, _THREADS, _TILE_BYTES = 16, 256, 16 << 10  # as in kernels.cu
_BATCH = 4096  # KV blocks in one launch
# This many thread blocks saturate PCIe. More would only take SMs from the forward pass.
_HOST_GRID = 32


@cache
def compile_kernels(architecture: str) -> bytes:
    """CuPy's `RawModule` is not used because it refuses to work without the CUDA headers."""
    source = Path(__file__).with_suffix(".cu").read_text()
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        nvrtc.compileProgram(program, [f"-arch=sm_{architecture}", "--std=c++17"])
        return nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte
    except nvrtc.NVRTCError:
        log = nvrtc.getProgramLog(program)
        raise SetupError(f"The KV transfer kernels did not compile: {log}") from None
    finally:
        nvrtc.destroyProgram(program)


def pinned_bytes(size: int) -> np.ndarray:
    """Allocates pinned host memory that kernels can use at the same address."""
    memory = cuda.PinnedMemory(size, runtime.hostAllocPortable | runtime.hostAllocMapped)
    return np.frombuffer(cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)


class Kernels:
    """Runs on the current device, for parts of up to `heads` heads. It is thread-safe.

    A call returns once its event has completed, so every stream sees what it wrote. No call
    allocates, since that can synchronize the device.
    """

    def __init__(self, heads: int) -> None:
        device = cuda.Device()
        self.gpu: int = device.id
        module = cuda.Module()
        module.load(compile_kernels(device.compute_capability))
        self._checksum = module.get_function("checksum_heads")
        self._copy = module.get_function("copy_heads")
        # Without priority, a transfer would queue behind the whole grid of a long prefill kernel.
        self._stream = cuda.Stream(non_blocking=True, priority=-1)
        self._event = cuda.Event(block=True, disable_timing=True)
        self._lock = threading.Lock()
        self._blocks, self._sums = _StagingBuffer(2 * _BATCH), _StagingBuffer(heads * _BATCH)

    def zero(self, address: int, size: int) -> None:
        with self._lock:
            runtime.memsetAsync(address, 0, size, self._stream.ptr)
            self._wait()

    def checksums(self, pool: Memory, blocks: Sequence[int], part: int) -> list[bytes]:
        listed = _checked(pool, blocks)
        with self._lock:
            runtime.setDevice(self.gpu)
            batches = [self._checksum_batch(pool, batch, part) for batch in _batches(listed)]
        return [row.tobytes() for batch in batches for row in batch]

    def copy(
        self,
        source: Memory,
        source_blocks: Sequence[int],
        target: Memory,
        target_blocks: Sequence[int],
        run: Run,
    ) -> None:
        pairs = np.stack([_checked(source, source_blocks), _checked(target, target_blocks)])
        size = run.size
        ends = *_locate(source, run.theirs, size), *_locate(target, run.ours, size)
        with self._lock:
            runtime.setDevice(self.gpu)
            for batch in _batches(pairs):
                count = batch.shape[1]
                self._blocks.send(batch.ravel(), self._stream)
                grid = _grid(count, size, source, target)
                self._launch(self._copy, grid, *ends, self._blocks.ptr, count, _vectors(size))
                self._wait()

    def _checksum_batch(self, pool: Memory, blocks: np.ndarray, part: int) -> np.ndarray:
        shape = pool.spec.parts[part]
        count, heads, size = len(blocks), shape.heads, shape.head_bytes
        origin = _locate(pool, pool.offset(part), shape.block_bytes)
        self._blocks.send(blocks, self._stream)
        runtime.memsetAsync(self._sums.ptr, 0, count * heads * 8, self._stream.ptr)
        arguments = *origin, self._blocks.ptr, count, heads, _vectors(size), self._sums.ptr
        self._launch(self._checksum, _grid(count * heads, size, pool), *arguments)
        sums = self._sums.fetch(count * heads, self._stream)
        self._wait()
        return sums.reshape(count, heads).copy()

    def _launch(self, kernel: Any, grid: int, *arguments: int) -> None:
        kernel((grid,), (_THREADS,), tuple(map(np.uint64, arguments)), stream=self._stream)

    def _wait(self) -> None:
        self._event.record(self._stream)
        self._event.synchronize()


class _StagingBuffer:
    """Holds 64-bit words on the device, and a pinned host copy that keeps memcpy asynchronous."""

    def __init__(self, count: int) -> None:
        self._host = pinned_bytes(8 * count).view(np.uint64)
        self._device = cuda.Memory(8 * count)
        self.ptr: int = self._device.ptr

    def send(self, words: np.ndarray, stream: cuda.Stream) -> None:
        self._host[: len(words)] = words
        host, kind = self._host.ctypes.data, runtime.memcpyHostToDevice
        runtime.memcpyAsync(self.ptr, host, 8 * len(words), kind, stream.ptr)

    def fetch(self, count: int, stream: cuda.Stream) -> np.ndarray:
        """The result is valid only once the stream has run this copy."""
        host, kind = self._host.ctypes.data, runtime.memcpyDeviceToHost
        runtime.memcpyAsync(host, self.ptr, 8 * count, kind, stream.ptr)
        return self._host[:count]


def _checked(pool: Memory, blocks: Sequence[int]) -> np.ndarray:
    """Checks bounds here, because a kernel's invalid access would end the whole CUDA context."""
    listed, count = np.asarray(blocks, np.int64), pool.blocks.shape[0]
    if ((listed < 0) | (listed >= count)).any():
        raise IndexError(f"A block lies outside the pool of {count}.")
    return listed


def _locate(pool: Memory, offset: int, size: int) -> tuple[int, int]:
    """Returns the address of `offset` in block 0, and the stride between blocks."""
    block_bytes = pool.blocks.shape[1]
    if not 0 <= offset <= block_bytes - size:
        raise IndexError(f"A run of bytes lies outside the block's {block_bytes}.")
    return pool.address + offset, _vectors(block_bytes)


def _batches(blocks: np.ndarray) -> list[np.ndarray]:
    return [blocks[..., start : start + _BATCH] for start in range(0, blocks.shape[-1], _BATCH)]


def _grid(runs: int, size: int, *pools: Memory) -> int:
    tiles = runs * -(-size // _TILE_BYTES)
    return min(tiles, _HOST_GRID) if any(pool.gpu is None for pool in pools) else tiles


def _vectors(size: int) -> int:
    return size // _VECTOR_BYTES
