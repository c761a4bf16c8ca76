"""A layer's last kernel: the gated norm, and the writes to the ring and to the stored position.

Many programs of the earlier kernels read each ring and position, so none of those may write them.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.delta.inputs import stored_position
from engine.kernels.cuda.launch import pdl_wait


@triton.jit(do_not_specialize=["row_count"])
def delta_finish(
    qkvz, gates, norm, rings, stored, out,
    sequences, starts, positions, slots, settled, row_count, slot_floats, head_floats, epsilon,
    CONFIG: tl.constexpr, KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr, ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program has one head of `ROWS` rows. It normalizes `out` in place, and zeroes padding."""
    pdl_wait(PDL)
    KEYS: tl.constexpr = CONFIG.key_dim
    WIDTH: tl.constexpr = CONFIG.value_dim
    HEADS: tl.constexpr = CONFIG.value_heads
    KEY_CHANNELS: tl.constexpr = CONFIG.key_heads * KEYS
    PER_FLOAT: tl.constexpr = 32 // rings.dtype.element_ty.primitive_bitwidth
    head, lanes = tl.program_id(1), tl.arange(0, VALUE_LANES)[None, :]
    key_head, member = head // CONFIG.group, head % CONFIG.group
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    owners = tl.load(sequences + rows, rows < row_count, -1)
    live, inside = owners >= 0, lanes < WIDTH

    inputs = qkvz + rows * (2 * (KEY_CHANNELS + HEADS * WIDTH))
    values = inputs + 2 * KEY_CHANNELS + head * WIDTH + lanes
    z = tl.load(values + HEADS * WIDTH, live & inside, 0).to(tl.float32)
    own = out + (rows * HEADS + head) * WIDTH + lanes
    x = tl.load(own, live & inside, 0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    x *= tl.load(norm + lanes, inside, 0)
    tl.store(own, tl.where(live, x * z * tl.sigmoid(z), 0), (rows < row_count) & inside)

    first, end = tl.load(starts + owners, live, 0), tl.load(starts + owners + 1, live, 0)
    position = tl.load(positions + rows, live, 0)
    at = tl.load(slots + owners, live, 0).to(tl.int64) * slot_floats + key_head * head_floats
    ring = rings + at * PER_FLOAT + position % CONFIG.ring_tokens * CONFIG.ring_width
    is_recent = live & (rows >= end - CONFIG.ring_tokens)
    _copy(values, ring + 2 * KEYS + member * WIDTH + lanes, is_recent & inside)
    for gate in tl.static_range(2):
        column = 2 * KEYS + CONFIG.group * (WIDTH + gate) + member
        _copy(gates + (2 * rows + gate) * HEADS + head, ring + column, is_recent)

    if member == 0:
        keys = tl.arange(0, KEY_LANES)[None, :]
        for part in tl.static_range(2):
            channels = part * KEY_CHANNELS + key_head * KEYS + keys
            _copy(inputs + channels, ring + part * KEYS + keys, is_recent & (keys < KEYS))
        is_first = live & (rows == first)
        before = stored_position(stored + at, position, is_first)
        tl.store(stored + at, tl.maximum(before, tl.load(settled + owners, live, 0)), is_first)


@triton.jit
def _copy(source, target, mask):
    tl.store(target, tl.load(source, mask), mask)
