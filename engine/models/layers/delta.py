"""Gated DeltaNet."""

from torch import Tensor

from engine.kernels.interface.base import Norm
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step


class GatedDeltaNet:
    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        raise NotImplementedError

    def write_kv(self, x: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        raise NotImplementedError
