"""The formats of quantized weights."""

from msgspec import Struct

INT4_GROUP = 32  # input columns that share a scale


INT8_GROUP = 64


class Quantization(Struct, frozen=True, kw_only=True):
    pass
