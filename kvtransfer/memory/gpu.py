"""KV pools that CUDA kernels can address: on the GPU, or in pinned host memory.

Nothing here waits for compute. The engine publishes or frees a block only once the event of the
last step that touched it has completed, and uses a block only once the call that fills it returns.
"""

from abc import abstractmethod
from collections.abc import Sequence

import cupy
from cupy import cuda
from cupy.cuda import runtime

from baton.errors import SetupError
from baton.models.cache import KVSpec
from kvtransfer.memory.kernels import Kernels, pinned_bytes
from kvtransfer.memory.pool import Memory, Run


class CudaMemory(Memory):
    """Starts as zeros, and has a stream of its own on the current device.

    A head has the same checksum in every `CudaMemory`, but a different one in `CpuMemory`.
    """

    def __init__(self, spec: KVSpec, count: int) -> None:
        self.spec = spec
        size, heads = count * spec.block_bytes, [part.heads for part in spec.parts]
        try:
            self._kernels = Kernels(max(heads))
            self._allocate(size, (count, spec.block_bytes))
        except runtime.CUDARuntimeError as error:
            raise SetupError(f"No CUDA memory for a KV pool of {size} bytes: {error}.") from None
        # Warm up, because a kernel's first launch may load it and synchronize the device.
        self.checksums([0], heads.index(max(heads)))
        self.copy_from(self, [0], [0])

    def enter_thread(self) -> None:
        runtime.setDevice(self._kernels.gpu)  # this makes the primary context current

    def checksums(self, blocks: Sequence[int], part: int) -> list[bytes]:
        return self._kernels.checksums(self, blocks, part)

    def host_pool(self, spec: KVSpec, count: int) -> "PinnedMemory":
        return PinnedMemory(spec, count)

    def copy_from(
        self,
        source: "CudaMemory",
        theirs: Sequence[int],
        ours: Sequence[int],
        runs: Sequence[Run] | None = None,
    ) -> None:
        """Copies `runs`, or the parts that both pools have. On return every stream sees them."""
        # A copy over PCIe is slow, so it stays off the stream that KV transfers wait for.
        kernels = (source if source.gpu is None else self)._kernels
        for run in self._common_runs(source) if runs is None else runs:
            kernels.copy(source, theirs, self, ours, run)

    @abstractmethod
    def _allocate(self, size: int, shape: tuple[int, int]) -> None:
        """Sets `blocks` and `address`."""


class DeviceMemory(CudaMemory):
    """Uses one plain `cudaMalloc`, because CUDA IPC shares only whole, unmanaged allocations."""

    def _allocate(self, size: int, shape: tuple[int, int]) -> None:
        memory = cuda.Memory(size)
        self.gpu, self.address = memory.device_id, memory.ptr
        self.blocks = cupy.ndarray(shape, cupy.uint8, cuda.MemoryPointer(memory, 0))
        self._kernels.zero(self.address, size)


class PinnedMemory(CudaMemory):
    """Its `blocks` are a numpy array."""

    def _allocate(self, size: int, shape: tuple[int, int]) -> None:
        self.blocks = pinned_bytes(size).reshape(shape)
        self.address = self.blocks.ctypes.data
        self.blocks.fill(0)
