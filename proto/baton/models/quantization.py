"""The formats of quantized weights, and what a model's config says about which matrix has which."""

import math
import re
from typing import Literal, TypeAlias

from msgspec import Struct

# How weights are held in memory. `engine.kernels.interface.weights.Scaled` gives the layouts.
Format: TypeAlias = Literal["int4", "fp8", "mxfp8", "nvfp4", "mxfp4"]
FOUR_BIT = ("int4", "nvfp4", "mxfp4")

INT8_GROUP = 64  # input columns that share a scale
COLUMN_UNIT = 32  # a shard stays packed if its columns are cut at multiples of this
_LARGEST_GROUP = 128


class Scheme(Struct, frozen=True):
    """How a checkpoint quantizes one matrix."""

    format: Format
    block: tuple[int, int]  # the rows and columns that share a scale; 0 stands for all of them
    zeros: bool = False  # each scale has a zero point

    def group(self, columns: range) -> int | None:
        """The `Scaled.group` of a shard, or None if the kernels must take it dequantized."""
        unit = 16 if self.format == "nvfp4" else COLUMN_UNIT
        group = math.gcd(_LARGEST_GROUP, self.block[1], columns.start if self.block[1] else 0)
        return None if group % unit or columns.start % unit or len(columns) % unit else group

    def bytes(self, rows: int, columns: range) -> int | None:
        """The memory that a shard takes, or None if it is dequantized."""
        if (group := self.group(columns)) is None:
            return None
        values = len(columns) // 2 if self.format in FOUR_BIT else len(columns)
        per_group = {"int4": 2 + self.zeros, "fp8": 4}.get(self.format, 1)
        row_scale = 4 if self.format == "nvfp4" else 0
        return rows * (values + -(-len(columns) // group) * per_group + row_scale)


class Quantization(Struct, frozen=True, kw_only=True):
    """Serves for planning and for random weights. A checkpoint's own tensors overrule it."""

    # Patterns for the start of a module's name. The first match decides; None means unquantized.
    rules: tuple[tuple[str, Scheme | None], ...]

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.rules if scheme))

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(scheme.format.upper() for scheme in self.schemes))

    def scheme_of(self, module: str) -> Scheme | None:
        """Takes a whole name, such as `model.layers.3.mlp.experts.0.down_proj`."""
        return next((scheme for pattern, scheme in self.rules if re.match(pattern, module)), None)

    def matrix_bytes(self, module: str, rows: int, columns: range) -> int | None:
        """The memory that a rank's shard of a matrix takes, or None if it is held unquantized."""
        scheme = self.scheme_of(module)
        return scheme.bytes(rows, columns) if scheme else None
