"""How the kernels read a token's inputs: from the step's rows, or before the span from the ring.

`CONFIG` is the rank's `DeltaConfig`. `head` is always a value head. Tiles' sides are powers of two,
and the lanes past a head's width read as zeros.
"""

import triton
import triton.language as tl

from baton.blocks import UNSETTLED_TOKENS
from engine.kernels.interface.delta import L2_EPSILON

# A span of at least this many tokens is computed in chunks. It is more than `UNSETTLED_TOKENS`, so
# such a span's start is settled.
LONG_SPAN = tl.constexpr(32)
_UNSETTLED, _L2_EPSILON = tl.constexpr(UNSETTLED_TOKENS), tl.constexpr(L2_EPSILON)


@triton.jit
def stored_position(pointer, start, mask):
    """Returns the position that S is at. Slot 0 may hold anything."""
    earliest = tl.maximum(start - _UNSETTLED, 0)
    return tl.minimum(tl.maximum(tl.load(pointer, mask, 0), earliest), start)


@triton.jit
def read_query(span, positions, live, head, lanes, CONFIG: tl.constexpr):
    channel = head // CONFIG.group * CONFIG.key_dim
    query = _convolve(span, positions, live, channel, 0, lanes, CONFIG.key_dim, CONFIG)
    return _unit(query) * CONFIG.key_dim**-0.5


@triton.jit
def read_key(span, positions, live, head, lanes, CONFIG: tl.constexpr):
    channel = (CONFIG.key_heads + head // CONFIG.group) * CONFIG.key_dim
    key = _convolve(span, positions, live, channel, CONFIG.key_dim, lanes, CONFIG.key_dim, CONFIG)
    return _unit(key)


@triton.jit
def read_value(span, positions, live, head, lanes, CONFIG: tl.constexpr):
    channel = 2 * CONFIG.key_heads * CONFIG.key_dim + head * CONFIG.value_dim
    column = 2 * CONFIG.key_dim + head % CONFIG.group * CONFIG.value_dim
    return _convolve(span, positions, live, channel, column, lanes, CONFIG.value_dim, CONFIG)


@triton.jit
def activate_gates(b, a, decay_rates, decay_bias, head):
    """Returns beta, and the logarithm of the decay."""
    x = a.to(tl.float32) + tl.load(decay_bias + head)
    small = tl.exp(-tl.abs(x))
    # Adding a small number to 1 would lose it, and the slowest decays are made of such numbers.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.sigmoid(b.to(tl.float32)), -tl.load(decay_rates + head) * (tl.maximum(x, 0) + log1p)


@triton.jit
def _convolve(span, positions, live, channel, column, lanes, width, CONFIG: tl.constexpr):
    """Takes one position and a vector of `lanes`, or a column of positions and a row of `lanes`.

    The lanes count from `channel` in the step's rows, and from `column` in the ring's.
    """
    qkvz, ring, conv, start = span
    VALUES: tl.constexpr = CONFIG.value_heads * CONFIG.value_dim
    CHANNELS: tl.constexpr = 2 * CONFIG.key_heads * CONFIG.key_dim + VALUES
    TAPS: tl.constexpr = CONFIG.conv_width
    total, inside = 0.0, lanes < width
    for tap in tl.static_range(TAPS):
        own = positions + (tap + 1 - TAPS)
        earlier = ring + tl.maximum(own, 0) % CONFIG.ring_tokens * CONFIG.ring_width + column
        current = qkvz + (own - start).to(tl.int64) * (CHANNELS + VALUES) + channel
        x = tl.load(tl.where(own < start, earlier, current) + lanes, inside & live & (own >= 0), 0)
        total += x.to(tl.float32) * tl.load(conv + tap * CHANNELS + channel + lanes, inside, 0)
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + _L2_EPSILON)
