"""The kernel interface on the C library."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu.base import address, c_batch
from engine.kernels.cpu.delta import CpuDelta
from engine.kernels.cpu.library import CBatch, COp, CSampleParams, Kind
from engine.kernels.cpu.matmul import CpuMatmul
from engine.kernels.cpu.recording import Recording
from engine.kernels.cpu.sparse import CpuSparse
from engine.kernels.interface import Kernels, SampleParams
from engine.kernels.interface.base import Forward


class CpuKernels(CpuMatmul, CpuSparse, CpuDelta, Kernels):
    def clone(self) -> "CpuKernels":
        return CpuKernels(self._threads, self._variant)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        array = (CSampleParams * len(params))(
            *(
                CSampleParams(p.temperature, p.top_p, p.min_p, p.top_k, p.key, p.key >> 32, p.mask)
                for p in params
            )
        )
        tokens = torch.empty(len(params), dtype=torch.int32)
        op = COp(Kind.SAMPLE, inputs=logits.shape[1], x=address(logits))
        op.weight, op.out = ctypes.addressof(array), tokens.data_ptr()
        self._library.run(op, CBatch(len(params)))
        return tokens

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        self._recording = recording = Recording()
        try:
            out = forward(Batch.of([([0] * max_tokens, 0, [0])]))
        finally:
            self._recording = None
        ops = (COp * len(recording.ops))(*recording.ops)
        owners = (forward, recording)  # keeps alive all the memory that the ops point to

        def replay(batch: Batch, _owners: object = owners) -> Tensor:
            if batch.num_tokens > max_tokens:
                raise ValueError(f"{batch.num_tokens} tokens are over the limit of {max_tokens}")
            self._library.run(ops, c_batch(batch))
            return out[: batch.num_tokens]

        return replay
