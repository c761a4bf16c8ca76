"""Where a model's tensors come from: a safetensors checkpoint, or a fixed random draw."""

from pathlib import Path
from typing import Protocol

import torch
import xxhash
from blake3 import blake3
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.folder import weight_files


class Weights(Protocol):
    def get(self, name: str, *shape: int) -> Tensor:
        """Matrices come in the serving dtype and vectors in float32."""

    def digest(self) -> bytes:
        """Identifies all that `get` has returned."""


class Checkpoint:
    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._folder = folder
        self._dtype = dtype
        self._digest = blake3()
        self._paths: dict[str, Path] = {}
        for path in weight_files(folder):
            with _open(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self._paths:
            raise SetupError(f"The checkpoint in {self._folder} has no tensor {name}.")
        # Opened for each tensor, so that the file's pages do not stay mapped.
        with _open(self._paths[name]) as file:
            tensor = file.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise SetupError(
                f"{name} in {self._paths[name]} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json calls for floating point {list(shape)}."
            )
        self._digest.update(xxhash.xxh3_128_digest(tensor.view(torch.uint8).numpy().data))
        return tensor.to(self._dtype) if len(shape) > 1 else tensor.to(torch.float32, copy=True)

    def digest(self) -> bytes:
        return self._digest.digest()


class RandomWeights:
    """Seeded by each tensor's name, so that every worker draws the same model."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def get(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
        # Uniform draws, unlike normal ones, are the same on every kind of CPU.
        values = torch.rand(shape, generator=generator) * 2 - 1
        if len(shape) > 1:
            return (values * (3 / shape[-1]) ** 0.5).to(self._dtype)
        return values * 0.1 + ("norm" in name)

    def digest(self) -> bytes:
        return b"random"


def _open(path: Path) -> safe_open:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise SetupError(f"{path} is damaged or cut short: {error}.") from None
