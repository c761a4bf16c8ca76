"""INT4 weights, packed in the order in which the tensor cores consume them.

A panel is 128 columns: four groups, each with its own scale. A 16-bit word holds the same column of
all four, so one shift of a tile of words yields a whole group, and no value moves between threads.
"""

import triton
import triton.language as tl

from baton.models.quantization import INT4_GROUP

GROUP, GROUPS = tl.constexpr(INT4_GROUP), tl.constexpr(4)
PANEL = GROUP.value * GROUPS.value


@triton.jit
def panel_scales(scales, rows):
    """Returns one vector of scales for each of the panel's groups."""
    if scales.dtype.element_ty.primitive_bitwidth == 16:  # one load, which Triton can pipeline
        kind: tl.constexpr = scales.dtype.element_ty
        bits = tl.load(scales.to(tl.pointer_type(tl.int64)) + rows)
        return (
            bits.to(tl.int16).to(kind, bitcast=True),
            (bits >> 16).to(tl.int16).to(kind, bitcast=True),
            (bits >> 32).to(tl.int16).to(kind, bitcast=True),
            (bits >> 48).to(tl.int16).to(kind, bitcast=True),
        )
    else:
        first = scales + rows * GROUPS
        return tl.load(first), tl.load(first + 1), tl.load(first + 2), tl.load(first + 3)


def _dequantize_ptx(kind: str, high: int, one: int, offset: int) -> tl.constexpr:
    """PTX for each group. ORing a nibble into `high` makes a float, and `offset` centres it."""
    return tl.constexpr(
        tuple(
            f"""{{
            .reg .b32 x, one, offset, zero;
            mov.b32 one, {one * 0x10001}; mov.b32 offset, {offset * 0x10001};
            mov.b32 zero, 0x80008000;
            shr.b32 x, $1, {4 * group};
            lop3.b32 x, x, 0x000F000F, {high * 0x10001}, 0xEA;
            fma.rn.{kind}x2 x, x, one, offset;
            fma.rn.{kind}x2 $0, x, $2, zero;
            }}"""
            for group in range(GROUPS.value)
        )
    )


_TO_BF16 = _dequantize_ptx("bf16", high=0x4300, one=0x3F80, offset=0xC308)  # 128 + n - 136
_TO_F16 = _dequantize_ptx("f16", high=0x6400, one=0x3C00, offset=0xE408)  # 1024 + n - 1032


@triton.jit
def dequantize(words, scales, INDEX: tl.constexpr, PTX: tl.constexpr):
    """Dequantizes one group: two instructions per weight in PTX, or about six in plain Triton."""
    scales = scales[:, None]
    if PTX and scales.dtype.primitive_bitwidth == 16:
        code: tl.constexpr = (_TO_BF16 if scales.dtype == tl.bfloat16 else _TO_F16)[INDEX]
        return tl.inline_asm_elementwise(code, "=r,r,r", [words, scales], scales.dtype, True, 2)
    else:
        return ((words >> 4 * INDEX & 15) - 8).to(scales.dtype) * scales
