"""The gated delta rule for long spans, a chunk at a time, on tensor cores (the WY form).

Let G be the running sum of the log decays in a chunk, D[i, j] = exp(G[i] - G[j]) for i >= j, and S
the state before the chunk. The rows U that the chunk's tokens add to the state, as kᵀu, solve a
triangular system:

    solver = (I + beta * (K Kᵀ * D, below the diagonal))⁻¹ diag(beta)
    U      = solver (V - exp(G) * K S)
    O      = exp(G) * Q S + scores U,   with scores = Q Kᵀ * D

`delta_prepare` makes what does not depend on S, for all chunks at once, and `delta_scan` then
carries S through a span. Chunks end at multiples of `CHUNK` positions, and at the span's end.
"""

import triton
import triton.language as tl

from engine.kernels.cuda.delta.inputs import (
    LONG_SPAN,
    activate_gates,
    read_key,
    read_query,
    read_value,
)
from engine.kernels.cuda.launch import pdl_wait

_LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(1 << _LEVELS.value)
_SEARCHED = tl.constexpr(256)  # sequences at a time


@triton.jit(do_not_specialize=["row_count"])
def delta_prepare(
    qkvz, gates, conv, decay_rates, decay_bias, rings,
    queries, keys, values, solvers, scores, log_decays,
    sequences, starts, positions, slots, row_count, slot_floats, head_floats,
    CONFIG: tl.constexpr, KEY_LANES: tl.constexpr, VALUE_LANES: tl.constexpr,
    PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of the chunks that begin in `CHUNK` rows, which is usually one."""
    pdl_wait(PDL)
    KEYS: tl.constexpr = CONFIG.key_dim
    WIDTH: tl.constexpr = CONFIG.value_dim
    HEADS: tl.constexpr = CONFIG.value_heads
    DTYPE: tl.constexpr = keys.dtype.element_ty
    PER_FLOAT: tl.constexpr = 32 // rings.dtype.element_ty.primitive_bitwidth
    head, tokens = tl.program_id(0), tl.arange(0, CHUNK)
    key_head = head // CONFIG.group
    key_lanes, value_lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    later, earlier = tokens[:, None], tokens[None, :]

    window = tl.program_id(1) * CHUNK + tokens
    owners = tl.load(sequences + window, window < row_count, -1)
    firsts = tl.load(starts + owners, owners >= 0, 0)
    is_long = tl.load(starts + owners + 1, owners >= 0, 0) - firsts >= LONG_SPAN
    is_edge = tl.load(positions + window, is_long, 0) % CHUNK == 0
    begins = (is_long & (is_edge | (window == firsts))).to(tl.int32)
    ranks = tl.cumsum(begins, 0)

    for rank in tl.range(tl.sum(begins), disable_licm=True):  # hoisting would spill registers
        row = tl.min(tl.where(ranks > rank, window, row_count))
        sequence, position = tl.load(sequences + row), tl.load(positions + row)
        first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
        live = (position % CHUNK + tokens < CHUNK) & (row + tokens < end)
        rows, mask = (row + tokens).to(tl.int64), live[:, None]
        at = tl.load(slots + sequence).to(tl.int64) * slot_floats + key_head * head_floats
        inputs = qkvz + first.to(tl.int64) * (2 * (CONFIG.key_heads * KEYS + HEADS * WIDTH))
        span = inputs, rings + at * PER_FLOAT, conv, position - (row - first)

        own = rows[:, None] * HEADS + head
        value = read_value(span, position + later, mask, head, value_lanes, CONFIG)
        tl.store(values + own * WIDTH + value_lanes, value, mask & (value_lanes < WIDTH))
        shared = (rows[:, None] * CONFIG.key_heads + key_head) * KEYS + key_lanes
        writes_shared = mask & (key_lanes < KEYS) & (head % CONFIG.group == 0)
        key = read_key(span, position + later, mask, head, key_lanes, CONFIG).to(DTYPE)
        tl.store(keys + shared, key, writes_shared)
        query = read_query(span, position + later, mask, head, key_lanes, CONFIG).to(DTYPE)
        tl.store(queries + shared, query, writes_shared)

        b = tl.load(gates + rows * 2 * HEADS + head, live, 0)
        a = tl.load(gates + (rows * 2 + 1) * HEADS + head, live, 0)
        beta, log_decay = activate_gates(b, a, decay_rates, decay_bias, head)
        sums = tl.cumsum(log_decay, 0)
        tl.store(log_decays + rows * HEADS + head, sums, live)
        decays = tl.where(later >= earlier, tl.exp(tl.minimum(sums[:, None] - sums[None, :], 0)), 0)

        products = tl.dot(query, tl.trans(key), input_precision=PRECISION)
        tl.store(scores + own * CHUNK + earlier, products * decays, mask)
        overlaps = tl.dot(key, tl.trans(key), input_precision=PRECISION)
        inverse = _invert(overlaps * decays * beta[:, None], later, earlier, PRECISION)
        tl.store(solvers + own * CHUNK + earlier, inverse * beta[None, :], mask)


@triton.jit
def _invert(lower, rows, columns, PRECISION: tl.constexpr):
    """Inverts the identity plus what `lower` has below its diagonal.

    Each level joins pairs of inverted diagonal blocks: [[A, 0], [C, B]]⁻¹ has -B⁻¹ C A⁻¹ in place
    of C. A power series would need no more matmuls, but its terms cancel badly if keys are alike.
    """
    apart = tl.where(rows > columns, rows ^ columns, 0)  # its top bit is the level that joins them
    inverse = tl.where(rows == columns, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where(apart >> level == 1, lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["sequence_count"])
def delta_scan(
    queries, keys, values, solvers, scores, log_decays, matrices, out,
    starts, positions, slots, settled, sequence_count, slot_floats, head_floats,
    CONFIG: tl.constexpr, KEY_LANES: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program has some columns of one head's S, which must be at the start of its long span."""
    pdl_wait(PDL)
    KEYS: tl.constexpr = CONFIG.key_dim
    WIDTH: tl.constexpr = CONFIG.value_dim
    HEADS: tl.constexpr = CONFIG.value_heads
    DTYPE: tl.constexpr = keys.dtype.element_ty
    sequence = _find_long_span(starts, sequence_count, tl.program_id(2))
    if sequence == sequence_count:
        return

    head, tokens, lanes = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_LANES)
    key_head = head // CONFIG.group
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    first, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    start = tl.load(positions + first)
    kept = first + tl.load(settled + sequence) - start  # as a row
    at = tl.load(slots + sequence).to(tl.int64) * slot_floats + key_head * head_floats
    cells = matrices + at + (head % CONFIG.group * KEYS + lanes[:, None]) * WIDTH + columns
    inside = (lanes[:, None] < KEYS) & (columns < WIDTH)
    matrix = tl.load(cells, inside, 0)

    for edge in range(first - start % CHUNK, end, CHUNK):
        row, stop = tl.maximum(edge, first), tl.minimum(edge + CHUNK, end)
        rows, live = (row + tokens).to(tl.int64), row + tokens < stop
        own, mask = rows[:, None] * HEADS + head, live[:, None]
        shared = (rows[:, None] * CONFIG.key_heads + key_head) * KEYS + lanes[None, :]
        key_mask, value_mask = mask & (lanes[None, :] < KEYS), mask & (columns < WIDTH)
        key, query = tl.load(keys + shared, key_mask, 0), tl.load(queries + shared, key_mask, 0)
        solver = tl.load(solvers + own * CHUNK + tokens[None, :], mask, 0)
        score = tl.load(scores + own * CHUNK + tokens[None, :], mask, 0)
        value = tl.load(values + own * WIDTH + columns, value_mask, 0)
        sums = tl.load(log_decays + rows * HEADS + head, live, 0)

        rounded, decays = matrix.to(DTYPE), tl.exp(sums)[:, None]
        errors = value - decays * tl.dot(key, rounded, input_precision=PRECISION)
        updates = tl.dot(solver, errors.to(DTYPE), input_precision=PRECISION)
        output = decays * tl.dot(query, rounded, input_precision=PRECISION)
        output = tl.dot(score, updates.to(DTYPE), output, input_precision=PRECISION)
        tl.store(out + own * WIDTH + columns, output, value_mask)

        if (row < kept) & (kept <= stop):
            at_kept = _advance(matrix, key, updates, sums, tokens < kept - row, PRECISION)
            tl.store(cells, at_kept, inside)
        matrix = _advance(matrix, key, updates, sums, live, PRECISION)


@triton.jit
def _advance(matrix, key, updates, sums, taken, PRECISION: tl.constexpr):
    """Returns S after the chunk's first tokens, which `taken` marks."""
    total = tl.min(tl.where(taken, sums, 0))  # the last of them, since the sums only fall
    weights = tl.where(taken, tl.exp(tl.minimum(total - sums, 0)), 0)
    updates = (updates * weights[:, None]).to(key.dtype)
    return tl.dot(tl.trans(key), updates, matrix * tl.exp(total), input_precision=PRECISION)


@triton.jit
def _find_long_span(starts, sequence_count, index):
    """Returns the sequence that has long span number `index`, or else `sequence_count`."""
    before, seen = 0, 0
    for first in range(0, sequence_count, _SEARCHED):
        own = first + tl.arange(0, _SEARCHED)
        inside = own < sequence_count
        counts = tl.load(starts + own + 1, inside, 0) - tl.load(starts + own, inside, 0)
        is_long = (counts >= LONG_SPAN).to(tl.int32)
        before += tl.sum((inside & (seen + tl.cumsum(is_long, 0) <= index)).to(tl.int32))
        seen += tl.sum(is_long)
    return before
