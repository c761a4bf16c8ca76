"""The formats of quantized weights."""

from typing import Literal, TypeAlias

from msgspec import Struct

# How weights are held in memory. `engine.kernels.interface.weights.Scaled` gives the layouts.
Format: TypeAlias = Literal["int4", "fp8", "mxfp8", "nvfp4", "mxfp4"]
FOUR_BIT = ("int4", "nvfp4", "mxfp4")

INT4_GROUP = 32  # input columns that share a scale


INT8_GROUP = 64


class Quantization(Struct, frozen=True, kw_only=True):
    pass
