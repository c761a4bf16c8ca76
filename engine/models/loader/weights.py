"""The interface through which a model loads its tensors, or one rank's shard of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from baton.models.quantization import INT4_GROUP
from engine.kernels.interface.weights import Int4


class Region(NamedTuple):
    """Part of a tensor. `matrix` indexes a stack of matrices, and None selects a whole axis."""

    rows: range | None = None
    columns: range | None = None
    matrix: int | None = None

    @property
    def slices(self) -> tuple[slice, ...]:
        rows, columns = (slice(None) if r is None else slice(r.start, r.stop) for r in self[:2])
        return (rows,) if self.columns is None else (rows, columns)


WHOLE = Region()


class Part(NamedTuple):
    name: str
    region: Region


class Source(Protocol):
    # One checksum for each region read. Their sum over all ranks does not depend on the layout.
    weight_checksums: dict[int, int]

    def read(
        self, parts: Sequence[Part], shape: tuple[int, ...], device: torch.device, *, words: bool
    ) -> Tensor:
        """Stacks regions of equal size, from tensors that all have this `shape`, on the device.

        Reads floating-point values, or with `words`, the int32 words of packed INT4 weights.
        """

    def has(self, name: str) -> bool: ...

    def expect(self, name: str, values: tuple[int, ...]) -> None:
        """Raises unless the tensor holds exactly these integers."""

    def integers(self, name: str, count: int) -> tuple[int, ...]:
        """Reads a vector of integers. They are left out of `weight_checksums`."""


@dataclass(frozen=True)
class Weights:
    source: Source
    dtype: torch.dtype
    device: torch.device
    prefix: str = ""

    def scope(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int, region: Region = WHOLE) -> Tensor:
        """Loads to the device: matrices in the serving dtype, and vectors in float32."""
        return self.concatenated([Part(name, region)], *shape)

    def concatenated(self, parts: Sequence[Part], *shape: int) -> Tensor:
        """Like `get` for several tensors of one shape. Their regions' rows follow one another."""
        values = self._read(parts, shape, words=False)
        return values.to(self.dtype if len(shape) > 1 else torch.float32)

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def matrix(self, name: str, outputs: int, inputs: int, region: Region) -> Tensor:
        return self.get(f"{name}.weight", outputs, inputs, region=region)

    def int4(self, names: Sequence[str], outputs: int, inputs: int, region: Region) -> Int4:
        """Loads the same region of several INT4 matrices. Their rows follow one another."""
        for name in names:
            self.source.expect(f"{self.prefix}{name}.weight_shape", (outputs, inputs))

        def read(kind: str, unit: int, *, words: bool) -> Tensor:
            columns = range(inputs) if region.columns is None else region.columns
            local = region._replace(columns=range(columns.start // unit, columns.stop // unit))
            parts = [Part(f"{name}.{kind}", local) for name in names]
            return self._read(parts, (outputs, inputs // unit), words=words)

        return Int4(
            read("weight_packed", 8, words=True), read("weight_scale", INT4_GROUP, words=False)
        )

    def _read(self, parts: Sequence[Part], shape: tuple[int, ...], *, words: bool) -> Tensor:
        parts = [Part(self.prefix + name, region) for name, region in parts]
        return self.source.read(parts, shape, self.device, words=words).flatten(0, 1)


def head_range(heads: range, width: int) -> range:
    """The rows or columns that belong to `heads`."""
    return range(heads.start * width, heads.stop * width)
