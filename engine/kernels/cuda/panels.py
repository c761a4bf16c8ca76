"""`Scaled` weights, packed in the order in which the tensor cores consume them.

A panel is 128 columns, cut into four slices of 4-bit elements or two of 8-bit ones. A 16-bit word
holds the same column of every slice, so one shift of a tile of words yields a whole slice, and no
value moves between threads.

Each row of a panel has `FIELDS` numbers beside its words, which load as 4 or 8 bytes at a time,
since Triton pipelines nothing smaller. For each group they are:

    int4                  the scale, and maybe an offset that stands for the zero point
    fp8                   the float32 scale, as the sum of two 16-bit numbers
    mxfp8, mxfp4, nvfp4   one byte: a float16's exponent and first three bits of mantissa.
                          The rest of the scale is in `row_scales`, which multiplies the sums.

No GPU before sm_89 converts E4M3, and none before sm_100 converts E2M1. Their bits are instead
moved into a 16-bit float with the exponent unchanged. That gives the element times a power of two,
even if it is subnormal, and the packed scales make up for the power.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.launch import Gpu
from engine.kernels.cuda.matmul import exist
from engine.kernels.interface.weights import Matrix

PANEL = tl.constexpr(128)
# The float16 that is made of an element's bits is this many times smaller than the element.
SHORTFALL = {"fp8": 2.0**8, "mxfp8": 2.0**8, "mxfp4": 2.0**14, "nvfp4": 2.0**14}
BF16_EXTRA_BIAS = tl.constexpr(127 - 15)  # so a bfloat16 made in that way is smaller still
# An INT4 element n is widened to this number plus n, by ORing it into the mantissa.
INT4_BASE = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 1024}
_PLAIN_BASE = tl.constexpr(INT4_BASE[torch.float16])  # only PTX widens to bfloat16


def layout_of(gpu: Gpu, matrix: Matrix) -> dict[str, Any]:
    """The constant arguments that describe a matrix to a kernel."""
    fields = 0 if matrix.scales is None else matrix.scales.shape[-1]
    has_ptx = gpu.capability > 0 and matrix.dtype.itemsize == 2
    return {"FORMAT": matrix.format, "GROUP": matrix.group, "FIELDS": fields, "PTX": has_ptx}


def most_rows(gpu: Gpu) -> int:
    """The most tokens in a tile. Blackwell's tensor memory holds the sums once for each slice."""
    return 64 if 100 <= gpu.capability < 120 else 128


def fitting_stages(gpu: Gpu, matrix: Matrix, rows: int, outputs: int) -> int:
    """The deepest pipeline of a tile's weights and activations that fits in shared memory."""
    assert matrix.scales is not None
    row_bytes = sum(part.shape[-1] * part.itemsize for part in (matrix.data, matrix.scales))
    panel_bytes = outputs * row_bytes + rows * PANEL.value * matrix.dtype.itemsize
    # Before sm_90 the tensor cores read registers, so the last stage needs no buffer.
    return gpu.shared_bytes // panel_bytes + (gpu.capability < 90)


@triton.jit
def add_panel(
    sums, x, is_live, weights, scales, panel, lines, start, INPUTS: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, FIELDS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Adds to `sums`, [line, token], the product with the 128 columns from `start`.

    `x` points to each token's row, and `panel` is the index of the panel's first line.
    """
    words, fields = load_panel(weights, scales, panel, lines, x.dtype.element_ty, FORMAT, FIELDS)
    width: tl.constexpr = words.shape[1]
    for index in tl.static_range(PANEL // width):
        columns = start + index * width + tl.arange(0, width)[:, None]
        right = tl.load(x + columns, is_live & exist(columns, INPUTS, PANEL.value), 0)
        left = widen(words, fields, index, FORMAT, GROUP, PTX)
        sums = tl.dot(left, right, sums, input_precision="ieee")
    return sums


@triton.constexpr_function
def slice_width(format):
    return 64 if format in ("fp8", "mxfp8") else 32


@triton.jit
def load_panel(
    weights, scales, panel, lines, KIND: tl.constexpr, FORMAT: tl.constexpr, FIELDS: tl.constexpr
):
    """Returns a tile of words, and a tuple with a vector of type `KIND` for each field."""
    width: tl.constexpr = slice_width(FORMAT)
    words = tl.load(weights + (panel + lines[:, None]) * width + tl.arange(0, width)[None, :])
    size: tl.constexpr = scales.dtype.element_ty.primitive_bitwidth
    unit: tl.constexpr = tl.int32 if size * FIELDS == 32 else tl.int64
    per_load: tl.constexpr = unit.primitive_bitwidth // size
    fields = ()
    for load in tl.static_range(FIELDS // per_load):
        first = scales.to(tl.pointer_type(unit)) + (panel + lines) * (FIELDS // per_load)
        bits = tl.load(first + load)
        for index in tl.static_range(per_load):
            fields += (_field(bits, index, size, KIND),)
    return words, fields


@triton.jit
def _field(bits, INDEX: tl.constexpr, SIZE: tl.constexpr, KIND: tl.constexpr):
    if SIZE == 8:
        # Bytes become 16-bit floats two at a time, in the halves of a register.
        pair = (bits >> INDEX // 4 * 32).to(tl.int32) >> INDEX % 2 * 8 & 0x00FF00FF
        if tl.bfloat16 == KIND:
            pair = pair * 16 + (2 * BF16_EXTRA_BIAS << 7) * 0x10001
            return (pair >> INDEX % 4 // 2 * 16).to(tl.int16).to(KIND, bitcast=True)
        else:
            half = (pair * 128 >> INDEX % 4 // 2 * 16).to(tl.int16)
            return half.to(tl.float16, bitcast=True).to(KIND)
    else:
        return (
            (bits >> INDEX * SIZE).to(tl.int16 if SIZE == 16 else tl.int32).to(KIND, bitcast=True)
        )


@triton.jit
def widen(
    words, fields, INDEX: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, PTX: tl.constexpr
):
    """Dequantizes one slice, except for `row_scales`."""
    has_second: tl.constexpr = len(fields) > PANEL // GROUP
    scales = _by_column(fields, 0, INDEX, words.shape[1], GROUP)
    second = _by_column(fields, 1, INDEX, words.shape[1], GROUP) if has_second else None
    if PTX:
        code: tl.constexpr = widening_ptx(FORMAT, scales.dtype.name, INDEX, has_second)
        registers: tl.constexpr = "=r,r,r,r" if has_second else "=r,r,r"
        operands = (words, scales, second) if has_second else (words, scales)
        return tl.inline_asm_elementwise(code, registers, operands, scales.dtype, True, 2)
    elif FORMAT == "int4":
        levels = (words >> 4 * INDEX & 15).to(scales.dtype)
        return (levels + (second + _PLAIN_BASE) if has_second else levels - 8) * scales
    else:
        size: tl.constexpr = words.shape[1] // 8  # of an element, in bits
        codes = words.to(tl.int32) >> size * INDEX
        magnitudes = (codes & 127) << 7 if size == 8 else (codes & 7) << 9
        bits = ((codes << (8 if size == 8 else 12)) & 0x8000 | magnitudes).to(tl.int16)
        whole = scales.to(tl.float32) + second if has_second else scales.to(tl.float32)
        return (bits.to(tl.float16, bitcast=True) * whole).to(scales.dtype)


@triton.jit
def _by_column(
    fields, WHICH: tl.constexpr, INDEX: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr
):
    """One field of a slice's group, or of its two groups."""
    stride: tl.constexpr = len(fields) * GROUP // PANEL
    first: tl.constexpr = INDEX * WIDTH // GROUP * stride + WHICH
    if GROUP >= WIDTH:
        return fields[first][:, None]
    else:  # with `tl.where`, Triton would pass the tile through shared memory
        both = tl.join(fields[first], fields[first + stride])[:, :, None]
        return both.broadcast_to(both.shape[0], 2, GROUP).reshape(both.shape[0], WIDTH)


@triton.constexpr_function
def widening_ptx(format, kind, index, has_second):
    """Widens two words' elements in four to six instructions. Plain Triton takes about twelve.

    $1 holds the words, $2 their scales, and $3 their groups' second fields.
    """
    is_bf16 = kind == "bf16"
    fma, addend = f"fma.rn.{'bf16' if is_bf16 else 'f16'}x2", "zero"

    def twice(bits):
        return bits * 0x10001

    def shift(register, source, target):
        return f"{'shl' if target > source else 'shr'}.b32 {register}, $1, {abs(target - source)}"

    constants = {"zero": twice(0x8000)}  # which is negative, so that adding it changes nothing
    if format == "int4":
        base, one, minus_eight = (0x4300, 0x3F80, 0xC308) if is_bf16 else (0x6400, 0x3C00, 0xE408)
        constants = {"y": twice(one), "z": "$3" if has_second else twice(minus_eight)} | constants
        code = [
            shift("x", 4 * index, 0),
            f"lop3.b32 x, x, {twice(15)}, {twice(base)}, 0xEA",  # x & 15 | base
            f"{fma} x, x, y, z",
        ]
    elif is_bf16 and format in ("mxfp4", "nvfp4"):
        # One multiplication copies the nibble to bits 12 and 6, which spares the busier integer
        # unit two shifts. In float16 the copies would overlap.
        offset = 4 * (index % 2)
        code = [
            shift("x", 4 * index, offset),
            f"and.b32 x, x, {twice(15 << offset)}",
            f"mul.lo.u32 x, x, {(1 << 12 | 1 << 6) >> offset}",
            f"and.b32 x, x, {twice(0x8000 | 7 << 6)}",
        ]
    else:
        size, mantissa = (8, 3) if format in ("fp8", "mxfp8") else (4, 1)
        place = (7 if is_bf16 else 10) - mantissa
        code = [
            shift("x", size * index, place),
            f"and.b32 x, x, {twice((1 << size - 1) - 1 << place)}",
            shift("y", size * index + size - 1, 15),
            f"lop3.b32 x, y, {twice(0x8000)}, x, 0xEA",  # y's signs | x
        ]
        if has_second:
            code.append(f"{fma} y, x, $3, zero")
            addend = "y"
    moves = [f"mov.b32 {register}, {value}" for register, value in constants.items()]
    lines = [".reg .b32 x, y, z, zero", *moves, *code]
    return "{ " + "; ".join([*lines, f"{fma} $0, x, $2, {addend}"]) + "; }"
