"""Random weights, for running a model without a checkpoint."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

from engine.models.loader.weights import Part, Region


class RandomWeights:
    """Seeded by each tensor's name, so that every worker, in any layout, draws the same model."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._device = device or torch.device("cpu")  # CPUs and GPUs generate different numbers
        self.weight_checksums: dict[int, int] = {}

    def read(
        self,
        parts: Sequence[Part],
        shape: tuple[int, ...],
        device: torch.device,
        *,
        words: torch.dtype | None,
    ) -> Tensor:
        drawn = [self._draw(name, shape, region, words) for name, region in parts]
        return (torch.stack(drawn) if len(drawn) > 1 else drawn[0][None]).contiguous().to(device)

    def _draw(
        self, name: str, shape: tuple[int, ...], region: Region, words: torch.dtype | None
    ) -> Tensor:
        is_scale = name.endswith("_scale")
        if region.matrix is not None:
            name, shape = f"{name}.{region.matrix}", shape[1:]
        generator = torch.Generator(self._device).manual_seed(xxhash.xxh32_intdigest(name.encode()))
        options: dict[str, Any] = {"generator": generator, "device": self._device}
        if words == torch.int32:
            return torch.randint(-(2**31), 2**31, shape, **options).int()[region.slices]
        if words:
            codes = torch.randint(0, 256, shape, dtype=torch.uint8, **options)[region.slices]
            if words == torch.float8_e8m0fnu:
                return 127 - (codes & 1)
            if words == torch.float8_e4m3fn:  # magnitudes from 0.5 to 2; scales are positive
                return codes & (0x0F if is_scale else 0x8F) | 0x30
            return codes
        # Uniform draws, unlike normal ones, are the same on every kind of CPU.
        values = (torch.rand(shape, **options) * 2 - 1)[region.slices]
        if is_scale:  # `scaled.normalized` gives the matrix its size
            return 1 + values / 2 if "global" in name else values
        if len(shape) == 1:
            return values * 0.1 + ("norm" in name and name.endswith("weight"))
        return values * (3 / math.prod(shape[1:])) ** 0.5

    def has(self, name: str) -> bool:
        return True

    def expect(self, name: str, values: tuple[int, ...]) -> None:
        pass

    def integers(self, name: str, count: int) -> tuple[int, ...]:
        return (0,) * count
