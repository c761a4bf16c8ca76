"""What every part of a model is built from."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from baton.models.architecture import Architecture
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.interface import Int8, Kernels, Matrix, Norm, Weight
from engine.models.loader.weights import Region, Weights


@dataclass(frozen=True)
class LayerBuilder:
    shape: Architecture
    weights: Weights
    kernels: Kernels
    groups: ParallelGroups
    int8: bool = False

    def under(self, name: str) -> Self:
        return replace(self, weights=self.weights.under(name))

    def norm(self, name: str, width: int, epsilon: float | None = None) -> Norm:
        epsilon = self.shape.norm_epsilon if epsilon is None else epsilon
        return Norm(self.weights.get(f"{name}.weight", width), epsilon)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Expert routers and vision towers, which are small and sensitive, go round this."""
        return self.kernels.pack(self._rounded(weight), bias)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self.kernels.pack_gated(self._rounded(weight), bias)

    def rows(
        self, parts: dict[str, tuple[int, range]], inputs: int, bias: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Joins some rows of several matrices. `parts` gives each one's height and those rows."""

        def joined(kind: str, *rest: int) -> Tensor:
            return torch.cat(
                [
                    self.weights.get(f"{name}.{kind}", outputs, *rest, region=Region(own))
                    for name, (outputs, own) in parts.items()
                ]
            )

        return joined("weight", inputs), joined("bias") if bias else None

    def output(self, name: str, inputs: int, own: range, team: ProcessGroup, bias: bool) -> Matrix:
        """Some columns of a matrix whose results `team` will sum. Only one member has the bias."""
        hidden = self.shape.hidden_size
        weight = self.weights.get(f"{name}.weight", hidden, inputs, region=Region(columns=own))
        offsets = self.weights.get(f"{name}.bias", hidden) if bias and team.leads else None
        return self.pack(weight, offsets)

    def _rounded(self, weight: Weight) -> Weight:
        return Int8.of(weight) if self.int8 and isinstance(weight, Tensor) else weight
