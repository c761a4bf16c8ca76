"""The same race as on the CPU, with the same noise, and no sort.

The winner of a race is also the winner among any subset that it is in. So `top_p` needs no
threshold: run the race, and if its winner lies outside the nucleus, run it again among the tokens
that are likelier than that one. With the usual settings the first winner stands.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, padded, take_turn
from engine.kernels.device import upload
from engine.kernels.interface import Draw

_DRAW = struct.Struct("<3fiQi4x")  # temperature, top_p, min_p, top_k, key, where its mask begins
_FIELDS = tl.constexpr(_DRAW.size // 4)
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0; positive floats are ordered as their bits are


def sample(gpu: Gpu, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows, count = logits.shape
    heads, masks, place = [], [], rows * _FIELDS.value
    for draw in draws:
        filters = draw.temperature, draw.top_p, draw.min_p, draw.top_k
        heads.append(_DRAW.pack(*filters, draw.key, 0 if draw.mask is None else place))
        masks.append(draw.mask or b"")
        place += len(masks[-1]) // 4
    words = torch.frombuffer(bytearray().join(heads + masks), dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    arguments = logits, upload(words, gpu.device), tokens, count, min(padded(count), 16_384)
    gpu.launch(_sample, (rows,), *arguments, num_warps=32)
    return tokens


@triton.jit
def _sample(logits, draws, tokens, COUNT: tl.constexpr, STRETCH: tl.constexpr, EARLY: tl.constexpr):
    take_turn(EARLY)
    row = tl.program_id(0)
    x, draw = logits + row.to(tl.int64) * COUNT, draws + row * _FIELDS
    temperature, top_p = _float(tl.load(draw)), _float(tl.load(draw + 1))
    floor, top_k, mask = _float(tl.load(draw + 2)), tl.load(draw + 3), tl.load(draw + 6)
    key = tl.load(draw + 4).to(tl.uint32), tl.load(draw + 5).to(tl.uint32)
    if mask > 0:
        _apply_mask(x, draws + mask, COUNT, STRETCH)
    peak, token = _highest(x, COUNT, STRETCH)
    if (temperature > 0) & (tl.abs(peak) < float("inf")):
        total = _to_weights(x, peak, temperature, COUNT, STRETCH)
        if (top_k > 0) & (top_k < COUNT):
            lowest = _floor_for(x, top_k, COUNT, STRETCH)
            total, floor = _mass(x, lowest, False, COUNT, STRETCH), tl.maximum(floor, lowest)
        is_open = True
        while is_open:
            token = _race(x, floor, key, COUNT, STRETCH)
            weight = tl.load(x + token)
            is_open = (top_p < 1) & (weight >= floor) & (weight < 1)
            if is_open:
                floor = _float(weight.to(tl.int32, bitcast=True) + 1)
                is_open = _mass(x, floor, False, COUNT, STRETCH) >= top_p * total
    tl.store(tokens + row, token)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _apply_mask(x, mask, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    for start in range(0, COUNT, STRETCH):
        ids = start + tl.arange(0, STRETCH)
        is_barred = tl.load(mask + ids // 32, ids < COUNT, -1) >> ids % 32 & 1 == 0
        values = tl.where(is_barred, -float("inf"), tl.load(x + ids, ids < COUNT))
        tl.store(x + ids, values, ids < COUNT)
    tl.debug_barrier()


@triton.jit
def _highest(x, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    best, where = tl.full([STRETCH], -float("inf"), tl.float32), tl.zeros([STRETCH], tl.int32)
    for start in range(0, COUNT, STRETCH):
        ids = start + tl.arange(0, STRETCH)
        values = tl.load(x + ids, ids < COUNT, -float("inf"))
        best, where = tl.where(values > best, values, best), tl.where(values > best, ids, where)
    return _first_best(best, where, COUNT)


@triton.jit
def _first_best(best, where, COUNT: tl.constexpr):
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, where, COUNT - 1))


@triton.jit
def _to_weights(x, peak, temperature, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    """The likeliest token gets 1. Returns the sum."""
    sums = tl.zeros([STRETCH], tl.float32)
    for start in range(0, COUNT, STRETCH):
        ids = start + tl.arange(0, STRETCH)
        weights = tl.exp((tl.load(x + ids, ids < COUNT, -float("inf")) - peak) / temperature)
        tl.store(x + ids, weights, ids < COUNT)
        sums += weights
    tl.debug_barrier()
    return tl.sum(sums)


@triton.jit
def _mass(x, floor, COUNTING: tl.constexpr, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    """The sum of the weights that reach `floor`, or how many they are."""
    sums = tl.zeros([STRETCH], tl.float32)
    for start in range(0, COUNT, STRETCH):
        ids = start + tl.arange(0, STRETCH)
        weights = tl.load(x + ids, ids < COUNT, -1)
        sums += tl.where(weights >= floor, 1 if COUNTING else weights, 0)
    return tl.sum(sums)


@triton.jit
def _floor_for(x, wanted, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    """A floor that leaves `wanted` tokens, and those tied with the last."""
    low, high = tl.zeros([], tl.int32), tl.full([], _ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        kept = _mass(x, _float(middle), True, COUNT, STRETCH)
        low = tl.where(kept >= wanted, middle, low)
        high = tl.where(kept > wanted, high, tl.where(kept == wanted, middle, middle - 1))
    return _float(low)


@triton.jit
def _race(x, floor, key, COUNT: tl.constexpr, STRETCH: tl.constexpr):
    best, where = tl.zeros([STRETCH], tl.float32), tl.zeros([STRETCH], tl.int32)
    for start in range(0, COUNT, STRETCH):
        ids = start + tl.arange(0, STRETCH)
        weights = tl.load(x + ids, ids < COUNT, 0)
        noise = _scramble(_scramble(ids.to(tl.uint32) ^ key[0]) + key[1]) >> 9
        times = -tl.log(1 - (noise.to(tl.float32) + 0.5) * (1 / 2**23))  # the difference is exact
        speeds = tl.where(weights >= floor, weights / times, 0)
        best, where = tl.where(speeds > best, speeds, best), tl.where(speeds > best, ids, where)
    return _first_best(best, where, COUNT)[1]


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
