"""Tells from a checkpoint's tensors how it stores a matrix.

The config's lists of unquantized modules are often incomplete, so only the size of a block is taken
from it: the shape of the scales does not settle that where the last block is partial.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from baton.models.quantization import Format, Scheme

# Gives a tensor's safetensors type and its shape, or None if there is no such tensor.
Describe: TypeAlias = Callable[[str], tuple[str, tuple[int, ...]] | None]

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_USUAL_BLOCKS = (0, 0), (1, 0), (128, 128), (1, 128), (1, 64), (1, 32)


class Field(NamedTuple):
    """One of the tensors that make up a quantized matrix."""

    suffix: str  # follows the name of the plain weight; after a dot, it replaces `.weight`
    cell: tuple[int, int] = (0, 0)  # the outputs and inputs that one element covers; 0 is all
    words: torch.dtype | None = None  # as in `Source.read`
    transposed: bool = False

    def name(self, weight: str) -> str:
        stem = weight.removesuffix(".weight") if self.suffix.startswith(".") else weight
        return stem + self.suffix

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows, columns = self.cell
        return -(-outputs // (rows or outputs)), -(-inputs // (columns or inputs))


class Storage(NamedTuple):
    scheme: Scheme
    values: Field
    scales: Field
    zeros: Field | None = None
    global_scale: Field | None = None


def usual_storage(scheme: Scheme) -> Storage:
    """The tensors that compressed-tensors writes for a scheme."""
    scales = Field("_scale", scheme.block)
    match scheme.format:
        case "int4":
            zeros = Field("_zero_point", (8, scheme.block[1]), torch.int32)
            words = Field("_packed", (1, 8), torch.int32)
            return Storage(scheme, words, scales, zeros if scheme.zeros else None)
        case "fp8":
            return Storage(scheme, Field("", (1, 1), _E4M3), scales)
        case "mxfp8":
            return Storage(scheme, Field("", (1, 1), _E4M3), scales._replace(words=_E8M0))
        case "mxfp4":
            nibbles = Field("_packed", (1, 2), torch.uint8)
            return Storage(scheme, nibbles, scales._replace(words=_E8M0))
        case "nvfp4":
            nibbles, whole = Field("_packed", (1, 2), torch.uint8), Field("_global_scale")
            return Storage(scheme, nibbles, scales._replace(words=_E4M3), None, whole)


def value_names(weight: str) -> list[str]:
    """The names under which a checkpoint may have a matrix's values."""
    return [Field(suffix).name(weight) for suffix in ("", "_packed", "_blocks", ".qweight")]


def find_storage(
    describe: Describe, weight: str, shape: tuple[int, ...], declared: Sequence[Scheme]
) -> Storage | None:
    """Returns None for a plain matrix. `shape` may begin with the size of a stack.

    Tensors that fit no format get the nearest one, so that reading them names the mismatch.
    """

    tensors = _Tensors(describe, weight, shape, declared)
    if tensors.dtype(".qweight"):
        scales = Field(".scales", transposed=True)
        cell = tensors.block("int4", scales)
        return Storage(
            Scheme("int4", cell, zeros=True),
            Field(".qweight", (8, 1), torch.int32, transposed=True),
            scales._replace(cell=cell),
            Field(".qzeros", (8, cell[1]), torch.int32, transposed=True),
        )
    if tensors.dtype("_blocks"):
        return _renamed(usual_storage(Scheme("mxfp4", (1, 32))), "_blocks", "_scales")
    packed = tensors.dtype("_packed")
    if packed not in (None, "U8"):
        # If the config allows no other, missing zero points are an error, and not a zero of 8.
        wanted = {scheme.zeros for scheme in declared if scheme.format == "int4"}
        has_zeros = tensors.dtype("_zero_point") == "I32" or wanted == {True}
        return usual_storage(Scheme("int4", tensors.block("int4", Field("_scale")), has_zeros))

    scale = "_scale_inv" if tensors.dtype("_scale_inv") else "_scale"  # either one multiplies
    has_exponents = tensors.dtype(scale) in ("U8", "F8_E8M0")
    if packed or tensors.dtype("") == "U8":
        scheme = Scheme("mxfp4", (1, 32)) if has_exponents else Scheme("nvfp4", (1, 16))
        storage = _renamed(usual_storage(scheme), "_packed" if packed else "", scale)
        is_modelopt = storage.global_scale and not packed
        return storage._replace(global_scale=Field("_scale_2")) if is_modelopt else storage
    if tensors.dtype("") == "F8_E4M3":
        cell = tensors.block("mxfp8" if has_exponents else "fp8", Field(scale))
        scheme = Scheme("mxfp8" if has_exponents and cell[1] == 32 else "fp8", cell)
        scales = Field(scale, cell, _E8M0 if has_exponents else None)
        return usual_storage(scheme)._replace(scales=scales)
    return None


class _Tensors(NamedTuple):
    """What a checkpoint has for one matrix."""

    describe: Describe
    weight: str
    shape: tuple[int, ...]
    declared: Sequence[Scheme]

    def dtype(self, suffix: str) -> str | None:
        found = self.describe(Field(suffix).name(self.weight))
        return found[0] if found else None

    def block(self, format: Format, scales: Field) -> tuple[int, int]:
        """The first block size that gives the scales' shape. The config's are tried first."""
        blocks = [scheme.block for scheme in self.declared if scheme.format == format]
        blocks += [block for block in _USUAL_BLOCKS if format != "int4" or block[0] == 1]
        found = self.describe(scales.name(self.weight))
        for cell in blocks:
            grid = scales._replace(cell=cell).grid(*self.shape[-2:])
            shape = *self.shape[:-2], *(grid[::-1] if scales.transposed else grid)
            if found and squeezed(shape) == squeezed(found[1]):
                return cell
        return blocks[0]


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Producers differ in the axes of length 1 that they give to scales."""
    return tuple(size for size in shape if size != 1)


def _renamed(storage: Storage, values: str, scales: str) -> Storage:
    return storage._replace(
        values=storage.values._replace(suffix=values), scales=storage.scales._replace(suffix=scales)
    )
