"""What every back end has: its device, and the operations that treat each token alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from engine.kernels.batch import Batch

Forward: TypeAlias = Callable[[Batch], Tensor]


class Norm(NamedTuple):
    weight: Tensor  # float32
    epsilon: float


class Rope(NamedTuple):
    frequencies: Tensor  # float32, one for each pair of a head's dimensions
    scale: float


class RowKernels(Protocol):
    name: str
    kv_format: str
    device: torch.device
    dtype: torch.dtype  # of activations
    is_async: bool  # calls only queue work on the device, and `compile` can capture collectives

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        """Returns [tokens, rotary_dim]: the cosines for each token's position, then the sines."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins each token's rows. The result is a copy, even of a single part."""
        return torch.cat(list(parts), dim=1)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """Returns x * sigmoid(gates). `gates` is as wide as `x`, or has one column."""
        return x * gates.sigmoid()
