"""The kernel interface on Triton, cuBLAS and cuDNN."""

from collections.abc import Sequence

from torch import Tensor

from engine.kernels.batch import BatchShape
from engine.kernels.cuda import sampling
from engine.kernels.cuda.attention import dispatch
from engine.kernels.cuda.delta.backend import CudaDelta
from engine.kernels.cuda.graphs import Graphs, cuda_recorder
from engine.kernels.cuda.linear import CudaMatmul
from engine.kernels.cuda.sparse.backend import CudaSparse
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface import Kernels, SampleParams
from engine.kernels.interface.base import Forward


class CudaKernels(CudaMatmul, CudaSparse, CudaDelta, Kernels):
    def clone(self) -> "CudaKernels":
        return CudaKernels(self.dtype, self._gpu, deterministic=self.deterministic)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        return sampling.sample(self._gpu, logits, params)

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        def on_staged(staged: DeviceBatch) -> Tensor:
            self._device_batch = staged
            return forward(staged.batch)

        def prefers_eager(shape: BatchShape) -> bool:
            return dispatch.prefers_eager(shape, expandable_heads)

        record, self._expandable_heads = self._record or cuda_recorder(), 0
        graphs = Graphs(on_staged, max_tokens, self.device, record, prefers_eager)
        expandable_heads = self._expandable_heads  # a target and its draft have their own
        return graphs
