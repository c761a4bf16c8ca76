"""The operations that treat each token alone, in plain torch."""

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.interface.base import Norm, Rope, RowKernels


class ReferenceRows(RowKernels):
    name = "reference"

    kv_format = "rows"

    device, dtype, is_async = torch.device("cpu"), torch.float32, False

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        angles = torch.tensor(batch.positions).float().outer(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight
