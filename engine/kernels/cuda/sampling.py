"""Sampling by exponential race (equivalent to Gumbel-max), with the CPU's noise and no sort.

A race's winner also wins among any subset that contains it, so `top_p` works by rejection: if the
winner is outside the nucleus, the race is repeated among the tokens that are likelier than the
winner. With usual settings, the first winner is accepted.
"""

import struct
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, padded, pdl_wait
from engine.kernels.device import upload
from engine.kernels.interface import SampleParams

_PARAMS = struct.Struct("<3fiQi4x")  # temperature, top_p, min_p, top_k, key, the mask's offset
_FIELDS = tl.constexpr(_PARAMS.size // 4)
_ONE = tl.constexpr(0x3F800000)  # the bits of 1.0; positive floats sort like their bits


def sample(gpu: Gpu, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
    rows, count = logits.shape
    headers, masks, offset = [], [], rows * _FIELDS.value
    for own in params:
        filters = own.temperature, own.top_p, own.min_p, own.top_k
        headers.append(_PARAMS.pack(*filters, own.key, 0 if own.mask is None else offset))
        masks.append(own.mask or b"")
        offset += len(masks[-1]) // 4
    words = torch.frombuffer(bytearray().join(headers + masks), dtype=torch.int32)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    arguments = logits, upload(words, gpu.device), tokens, count, min(padded(count), 16_384)
    gpu.launch(_sample, (rows,), *arguments, num_warps=32)
    return tokens


@triton.jit
def _sample(logits, packed, tokens, COUNT: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr):
    """`packed` is each row's `_PARAMS`, then the masks. Triton reserves the name `params`."""
    pdl_wait(PDL)
    row = tl.program_id(0)
    x, own = logits + row.to(tl.int64) * COUNT, packed + row * _FIELDS
    temperature, top_p = _float(tl.load(own)), _float(tl.load(own + 1))
    cutoff, top_k, mask = _float(tl.load(own + 2)), tl.load(own + 3), tl.load(own + 6)
    key = tl.load(own + 4).to(tl.uint32), tl.load(own + 5).to(tl.uint32)
    if mask > 0:
        _apply_mask(x, packed + mask, COUNT, CHUNK)
    top, token = _argmax(x, COUNT, CHUNK)
    if (temperature > 0) & (tl.abs(top) < float("inf")):
        total = _to_weights(x, top, temperature, COUNT, CHUNK)
        if (top_k > 0) & (top_k < COUNT):
            lowest = _top_k_cutoff(x, top_k, COUNT, CHUNK)
            total, cutoff = _mass(x, lowest, False, COUNT, CHUNK), tl.maximum(cutoff, lowest)
        retry = True
        while retry:
            token = _exponential_race(x, cutoff, key, COUNT, CHUNK)
            weight = tl.load(x + token)
            retry = (top_p < 1) & (weight >= cutoff) & (weight < 1)
            if retry:
                cutoff = _float(weight.to(tl.int32, bitcast=True) + 1)
                retry = _mass(x, cutoff, False, COUNT, CHUNK) >= top_p * total
    tl.store(tokens + row, token)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _apply_mask(x, mask, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    for start in range(0, COUNT, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        is_masked = tl.load(mask + ids // 32, ids < COUNT, -1) >> ids % 32 & 1 == 0
        values = tl.where(is_masked, -float("inf"), tl.load(x + ids, ids < COUNT))
        tl.store(x + ids, values, ids < COUNT)
    tl.debug_barrier()


@triton.jit
def _argmax(x, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    best, where = tl.full([CHUNK], -float("inf"), tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, COUNT, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        values = tl.load(x + ids, ids < COUNT, -float("inf"))
        best, where = tl.where(values > best, values, best), tl.where(values > best, ids, where)
    return _first_best(best, where, COUNT)


@triton.jit
def _first_best(best, where, COUNT: tl.constexpr):
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, where, COUNT - 1))


@triton.jit
def _to_weights(x, top, temperature, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    """Overwrites logits with unnormalized probabilities (the highest is 1). Returns their sum."""
    sums = tl.zeros([CHUNK], tl.float32)
    for start in range(0, COUNT, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        weights = tl.exp((tl.load(x + ids, ids < COUNT, -float("inf")) - top) / temperature)
        tl.store(x + ids, weights, ids < COUNT)
        sums += weights
    tl.debug_barrier()
    return tl.sum(sums)


@triton.jit
def _mass(x, cutoff, COUNTING: tl.constexpr, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    """The sum of the weights that are at least `cutoff`, or with COUNTING, their number."""
    sums = tl.zeros([CHUNK], tl.float32)
    for start in range(0, COUNT, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        weights = tl.load(x + ids, ids < COUNT, -1)
        sums += tl.where(weights >= cutoff, 1 if COUNTING else weights, 0)
    return tl.sum(sums)


@triton.jit
def _top_k_cutoff(x, wanted, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    """Bisects for a cutoff that keeps the `wanted` likeliest tokens, and any that tie with them."""
    low, high = tl.zeros([], tl.int32), tl.full([], _ONE, tl.int32)
    while low < high:
        middle = (low + high + 1) // 2
        kept = _mass(x, _float(middle), True, COUNT, CHUNK)
        low = tl.where(kept >= wanted, middle, low)
        high = tl.where(kept > wanted, high, tl.where(kept == wanted, middle, middle - 1))
    return _float(low)


@triton.jit
def _exponential_race(x, cutoff, key, COUNT: tl.constexpr, CHUNK: tl.constexpr):
    best, where = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.int32)
    for start in range(0, COUNT, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        weights = tl.load(x + ids, ids < COUNT, 0)
        noise = _hash32(_hash32(ids.to(tl.uint32) ^ key[0]) + key[1]) >> 9
        times = -tl.log(1 - (noise.to(tl.float32) + 0.5) * (1 / 2**23))  # 1 - u is exact
        ratios = tl.where(weights >= cutoff, weights / times, 0)
        best, where = tl.where(ratios > best, ratios, best), tl.where(ratios > best, ids, where)
    return _first_best(best, where, COUNT)[1]


@triton.jit
def _hash32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
