"""Random weights, for running a model without a checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from baton.models.quantization import INT4_GROUP
from engine.models.loader.weights import Part, Region

_INT4_STD = 4.6  # the standard deviation of 16 equally likely levels


class RandomWeights:
    """Seeded by each tensor's name, so that every worker, in any layout, draws the same model."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")  # CPUs and GPUs generate different numbers
        self.weight_checksums: dict[int, int] = {}

    def read(
        self, parts: Sequence[Part], shape: tuple[int, ...], device: torch.device, *, words: bool
    ) -> Tensor:
        drawn = [self._draw(name, shape, region, words=words) for name, region in parts]
        return (torch.stack(drawn) if len(drawn) > 1 else drawn[0][None]).to(device)

    def _draw(self, name: str, shape: tuple[int, ...], region: Region, *, words: bool) -> Tensor:
        if region.matrix is not None:
            name, shape = f"{name}.{region.matrix}", shape[1:]
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        options: dict[str, Any] = {"generator": generator, "device": self._device}
        if words:
            return torch.randint(-(2**31), 2**31, shape, **options).int()[region.slices]
        # Uniform draws, unlike normal ones, are the same on every kind of CPU.
        values = (torch.rand(shape, **options) * 2 - 1)[region.slices]
        if len(shape) == 1:
            return values * 0.1 + ("norm" in name and name.endswith("weight"))
        values = values * (3 / math.prod(shape[1:])) ** 0.5
        if name.endswith("weight_scale"):
            return (values / (_INT4_STD * INT4_GROUP**0.5)).bfloat16()
        return values

    def has(self, name: str) -> bool:
        return True

    def expect(self, name: str, values: tuple[int, ...]) -> None:
        pass

    def integers(self, name: str, count: int) -> tuple[int, ...]:
        return (0,) * count
