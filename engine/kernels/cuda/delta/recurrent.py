"""The gated delta rule token by token, for decodes and draft tokens. S is read and written once."""

import triton
import triton.language as tl

from engine.kernels.cuda.delta.inputs import (
    LONG_SPAN,
    activate_gates,
    read_key,
    read_query,
    read_value,
    stored_position,
)
from engine.kernels.cuda.launch import pdl_wait


@triton.jit(do_not_specialize=["sequence_count"])
def delta_recurrent(
    qkvz, gates, conv, decay_rates, decay_bias, matrices, rings, stored, out,
    starts, positions, slots, settled, sequence_count, slot_floats, head_floats,
    CONFIG: tl.constexpr, KEY_LANES: tl.constexpr, COLUMNS: tl.constexpr, CHUNKED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program has some columns of one head's S. With `CHUNKED`, it only replays a long span."""
    pdl_wait(PDL)
    KEYS: tl.constexpr = CONFIG.key_dim
    WIDTH: tl.constexpr = CONFIG.value_dim
    HEADS: tl.constexpr = CONFIG.value_heads
    PER_FLOAT: tl.constexpr = 32 // rings.dtype.element_ty.primitive_bitwidth
    head, keys = tl.program_id(1), tl.arange(0, KEY_LANES)
    key_head, member = head // CONFIG.group, head % CONFIG.group
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    cells = (member * KEYS + keys[:, None]) * WIDTH + columns[None, :]
    inside = (keys[:, None] < KEYS) & (columns[None, :] < WIDTH)

    # Hoisting out of this loop, which usually runs once, would spill registers.
    for sequence in tl.range(
        tl.program_id(2), sequence_count, tl.num_programs(2), disable_licm=True
    ):
        first = tl.load(starts + sequence)
        count = tl.load(starts + sequence + 1) - first
        if count > 0:
            start, row = tl.load(positions + first), first.to(tl.int64)
            at = tl.load(slots + sequence).to(tl.int64) * slot_floats + key_head * head_floats
            matrix = tl.load(matrices + at + cells, inside & (start > 0), 0)
            begin = stored_position(stored + at, start, True)
            end, kept = start + count, tl.load(settled + sequence)
            if CHUNKED:
                end = tl.where(count < LONG_SPAN, end, start)
                kept = tl.minimum(kept, end)
            if (start == 0) & (kept == 0):
                tl.store(matrices + at + cells, matrix, inside)

            ring = rings + at * PER_FLOAT
            span = qkvz + row * (2 * (CONFIG.key_heads * KEYS + HEADS * WIDTH)), ring, conv, start
            for position in range(begin, end):
                key = read_key(span, position, True, head, keys, CONFIG)[:, None]
                value = read_value(span, position, True, head, columns, CONFIG)
                is_replay, own_row = position < start, row + (position - start)
                earlier = ring + position % CONFIG.ring_tokens * CONFIG.ring_width
                earlier += 2 * KEYS + CONFIG.group * WIDTH + member
                current = gates + own_row * 2 * HEADS + head
                b = tl.load(tl.where(is_replay, earlier, current))
                a = tl.load(tl.where(is_replay, earlier + CONFIG.group, current + HEADS))
                beta, log_decay = activate_gates(b, a, decay_rates, decay_bias, head)

                matrix *= tl.exp(log_decay)
                matrix += key * (beta * (value - tl.sum(matrix * key, 0)))[None, :]
                if position + 1 == kept:
                    tl.store(matrices + at + cells, matrix, inside)
                if position >= start:
                    query = read_query(span, position, True, head, keys, CONFIG)[:, None]
                    output = tl.sum(matrix * query, 0)
                    tl.store(
                        out + (own_row * HEADS + head) * WIDTH + columns, output, columns < WIDTH
                    )
