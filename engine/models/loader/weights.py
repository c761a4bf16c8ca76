"""The interface through which a model loads its tensors, or one rank's shard of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from baton.models.quantization import Quantization
from engine.kernels.interface.weights import Scaled, Weight, dense
from engine.models.loader.scaled import normalized, read_scaled
from engine.models.loader.storage import (
    Describe,
    Field,
    Storage,
    find_storage,
    usual_storage,
    value_names,
)


class Region(NamedTuple):
    """Part of a tensor. `matrix` indexes a stack of matrices, and None selects a whole axis."""

    rows: range | None = None
    columns: range | None = None
    matrix: int | None = None
    # How many of the first rows and columns also belong to an earlier shard, as a scale does whose
    # block is cut. Only that shard's checksum counts them.
    shared: tuple[int, int] = (0, 0)

    @property
    def slices(self) -> tuple[slice, ...]:
        rows, columns = (slice(None) if r is None else slice(r.start, r.stop) for r in self[:2])
        return (rows,) if self.columns is None else (rows, columns)


WHOLE = Region()


class Part(NamedTuple):
    name: str
    region: Region


class Source(Protocol):
    """A source that is made of files also has `describe`, as `storage.Describe` defines it."""

    # One checksum for each region read. Their sum over all ranks does not depend on the layout.
    weight_checksums: dict[int, int]

    def read(
        self,
        parts: Sequence[Part],
        shape: tuple[int, ...],
        device: torch.device,
        *,
        words: torch.dtype | None,
    ) -> Tensor:
        """Stacks regions of equal size, from tensors that all have this `shape`, on the device.

        Reads floats of 16 or 32 bits, unless `words` gives the type of a quantized matrix's codes.
        Codes of one byte may be returned as uint8.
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
    quantization: Quantization | None = None

    def scope(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def get(self, name: str, *shape: int, region: Region = WHOLE) -> Tensor:
        """Loads to the device: matrices in the serving dtype, and vectors in float32."""
        return self.concatenated([Part(name, region)], *shape)

    def concatenated(self, parts: Sequence[Part], *shape: int) -> Tensor:
        """Like `get` for several tensors of one shape. Their regions' rows follow one another."""
        values = self._read(parts, shape, None).flatten(0, 1)
        return values.to(self.dtype if len(shape) > 1 else torch.float32)

    def has(self, name: str) -> bool:
        return self.source.has(self.prefix + name)

    def has_matrix(self, weight: str) -> bool:
        return any(map(self.has, value_names(weight)))

    def is_quantized(self, name: str) -> bool:
        """What the config says of a module, which every rank and the planner can agree on."""
        return bool(self.quantization and self.quantization.scheme_of(self.prefix + name))

    def matrix(self, name: str, outputs: int, inputs: int, region: Region = WHOLE) -> Weight:
        """Loads a shard of a module's matrix, which stays quantized if the checkpoint's is."""
        weight, shape = f"{name}.weight", (outputs, inputs)
        return self.matrices([Part(weight, region)], shape, self.storage(weight, shape))

    def plain(self, name: str, outputs: int, inputs: int, region: Region = WHOLE) -> Tensor:
        """Like `matrix`, for the kernels that take no quantized weights."""
        weights = self if self._describe else replace(self, quantization=None)
        return dense(weights.matrix(name, outputs, inputs, region)).to(self.dtype)

    def storage(self, weight: str, shape: tuple[int, ...]) -> Storage | None:
        """Takes the name that the tensor has when it is not quantized."""
        if not self.quantization:
            return None
        own = self.quantization.scheme_of(self.prefix + weight.removesuffix(".weight"))
        if self._describe:
            declared = [*filter(None, [own]), *self.quantization.schemes]
            return find_storage(self._describe, self.prefix + weight, shape, declared)
        return usual_storage(own) if own else None

    def matrices(
        self, parts: Sequence[Part], shape: tuple[int, ...], storage: Storage | None
    ) -> Weight:
        """Loads the same rows and columns of several matrices. Their rows follow one another."""
        if storage is None:
            return self.concatenated(parts, *shape)
        *stack, outputs, inputs = shape
        rows, columns = (
            range(size) if lines is None else lines
            for lines, size in zip(parts[0].region[:2], (outputs, inputs), strict=True)
        )

        def read(field: Field) -> Tensor:
            cells = _cells(rows, field.cell[0] or outputs), _cells(columns, field.cell[1] or inputs)
            step = -1 if field.transposed else 1
            (first, shared_first), (second, shared_second) = cells[::step]
            shared = shared_first, shared_second
            own = [Part(field.name(n), Region(first, second, r.matrix, shared)) for n, r in parts]
            values = self._read(own, (*stack, *field.grid(outputs, inputs)[::step]), field.words)
            if not self._describe:
                values = normalized(values, field, storage, inputs)
            return values.mT if field.transposed else values

        if storage.scheme.format == "int4" and not storage.values.transposed:
            for name in dict.fromkeys(name for name, _ in parts):
                if self.has(f"{name}_shape"):
                    self.source.expect(f"{self.prefix}{name}_shape", shape)
        weight = read_scaled(read, storage, rows, columns, inputs)
        return weight if isinstance(weight, Scaled) else weight.to(self.dtype)

    @property
    def _describe(self) -> Describe | None:
        """None for weights that are made up, and so follow the config."""
        return getattr(self.source, "describe", None)

    def _read(
        self, parts: Sequence[Part], shape: tuple[int, ...], words: torch.dtype | None
    ) -> Tensor:
        parts = [Part(self.prefix + name, region) for name, region in parts]
        return self.source.read(parts, shape, self.device, words=words)


def _cells(lines: range, size: int) -> tuple[range, int]:
    """Returns the cells of `size` lines that `lines` touch, and 1 if the first begins earlier."""
    first = lines.start // size
    if not lines:
        return range(first, first), 0
    return range(first, -(-lines.stop // size)), int(lines.start % size > 0)


def head_range(heads: range, width: int) -> range:
    """The rows or columns that belong to `heads`."""
    return range(heads.start * width, heads.stop * width)
