"""What all CUDA kernels share: the GPU and the staged batch. Activations have the weights' type."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from baton.errors import SetupError
from engine.kernels.batch import Batch
from engine.kernels.cuda import rowwise
from engine.kernels.cuda.graphs import Recorder
from engine.kernels.cuda.launch import Gpu
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.base import Norm, Rope, RowKernels

_MIN_CAPABILITY = 80


class CudaOps(RowKernels):
    """With `deterministic`, a token's results have the same bits in every batch."""

    kv_format = "rows"

    is_async = True

    def __init__(
        self,
        dtype: torch.dtype,
        gpu: Gpu | None = None,
        record: Recorder | None = None,
        *,
        deterministic: bool = False,
    ) -> None:
        self._gpu = gpu = gpu or Gpu.current()
        if 0 < gpu.capability < _MIN_CAPABILITY:
            raise SetupError(f"This GPU is sm_{gpu.capability}, and Baton needs sm_80 or later.")
        self.dtype, self.device, self._record = dtype, gpu.device, record
        self.name = f"cuda/sm_{gpu.capability}" if gpu.capability else "cuda/interpreter"
        self.deterministic = deterministic
        self._device_batch: DeviceBatch | None = None
        self._expandable_heads = 0  # of the forward pass that is being compiled

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        return rowwise.rope_cos_sin(self._gpu, rope, self._stage(batch).positions)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(self._gpu, x, norm)

    @contextmanager
    def _staged(self, part: DeviceBatch) -> Iterator[None]:
        """Lets kernels run on a part of the step's batch."""
        whole, self._device_batch = self._device_batch, part
        yield
        self._device_batch = whole

    def _stage(self, batch: Batch) -> DeviceBatch:
        if self._device_batch is None or self._device_batch.batch is not batch:
            self._device_batch = DeviceBatch(batch, batch.shape.num_tokens, self.device)
        return self._device_batch
