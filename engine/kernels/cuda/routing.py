"""Selects each token's top-k experts, and groups the tokens into tiles by expert.

A choice is one (token, expert) pair, numbered `token * top_k + slot`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, cdiv, padded, pdl_wait
from engine.kernels.interface.matmul import MoEGate
from engine.kernels.interface.weights import Matrix

TILE_FIELDS = tl.constexpr(4)  # expert, first index into `order`, number of choices, unused
_MASKED = tl.constexpr(-3e38)  # below any real score, but above the -inf of a taken expert


def select_experts(gpu: Gpu, x: Tensor, logits: Tensor, gate: MoEGate) -> Tensor:
    config = gate.config
    out = logits.new_empty(len(logits), 2 * config.chosen)
    gpu.launch(
        _select_experts, (len(logits),), x, logits, gate.bias, out, float(config.scale),
        WIDTH=x.shape[1], BIASED_LOGITS=gate.matrix.bias is not None,
        COUNT=config.count, TOP_K=config.chosen, NORMALIZE=config.normalize,
        GROUPS=config.groups, TOP_GROUPS=config.chosen_groups,
        ALL=padded(config.count), ALL_GROUPS=padded(config.groups), num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _select_experts(
    x, logits, bias, out, scale, WIDTH: tl.constexpr, BIASED_LOGITS: tl.constexpr,
    COUNT: tl.constexpr, TOP_K: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, ALL: tl.constexpr, ALL_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, ALL)
    exists = experts < COUNT
    ranking = tl.load(logits + row * COUNT + experts, exists, -float("inf"))
    # Padding tokens are zeros. They would all pick the same experts and overload those ranks.
    is_padding = tl.sum((exists & (ranking != 0)).to(tl.int32)) == 0
    if BIASED_LOGITS or is_padding:
        is_padding = _is_zero(x + row * WIDTH, WIDTH)
    if bias is None:
        scores = tl.exp(ranking - tl.max(ranking))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(ranking)
        ranking = scores + tl.load(bias + experts, exists, 0)
    ranking = tl.where(ranking > _MASKED, ranking, _MASKED)  # NaN too picks valid experts

    if GROUPS > 1:
        groups = tl.arange(0, ALL_GROUPS)
        belongs = groups[:, None] == (experts // (COUNT // GROUPS))[None, :]
        own = tl.where(belongs, ranking[None, :], -float("inf"))
        best, where = tl.max(own, 1, return_indices=True)
        second = tl.max(tl.where(experts[None, :] == where[:, None], -float("inf"), own), 1)
        totals = tl.maximum(best / 2 + second / 2, _MASKED)
        is_open = _top_k(totals, groups < GROUPS, ALL_GROUPS, TOP_GROUPS)
        is_allowed = tl.max((belongs & is_open[:, None]).to(tl.int32), 0) > 0
        ranking = tl.where(is_allowed, ranking, _MASKED)

    is_chosen = _top_k(ranking, exists, ALL, TOP_K)
    if NORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    pointers = out + row * 2 * TOP_K + tl.cumsum(is_chosen.to(tl.int32)) - 1
    tl.store(pointers, tl.where(is_padding, -1, experts).to(tl.float32), is_chosen)
    tl.store(pointers + TOP_K, scores * scale, is_chosen)


@triton.jit
def _is_zero(values, WIDTH: tl.constexpr):
    found = tl.zeros([1024], tl.int32)
    for start in tl.static_range(0, WIDTH, 1024):
        columns = start + tl.arange(0, 1024)
        found += (tl.load(values + columns, columns < WIDTH, 0) != 0).to(tl.int32)
    return tl.sum(found) == 0


@triton.jit
def _top_k(ranking, exists, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """Returns a mask of the `COUNT` highest entries."""
    ranking = tl.where(exists, ranking, -float("inf"))
    for _ in range(COUNT):
        ranking = tl.where(tl.arange(0, SIZE) == tl.argmax(ranking, 0), -float("inf"), ranking)
    return exists & (ranking == -float("inf"))


class Grouped(NamedTuple):
    order: Tensor  # [expert, tokens]: the choices routed to each expert
    tiles: Tensor  # sized for the worst case; a tile with no choices does nothing


def group_by_expert(gpu: Gpu, routes: Tensor, local: Matrix, tile_rows: int) -> Grouped:
    rows, top_k, experts = len(routes), routes.shape[1] // 2, local.stacked
    choices = rows * min(top_k, experts)
    max_tiles = min(choices, choices // tile_rows + experts, experts * cdiv(rows, tile_rows))
    order, counts, tiles = (
        routes.new_empty(shape, dtype=torch.int32)
        for shape in ((experts, rows), (experts,), (max_tiles, TILE_FIELDS.value))
    )
    arguments = routes, order, counts, rows, local.first, top_k, padded(top_k)
    gpu.launch(_list_choices, (experts,), *arguments)
    sizes = max_tiles, rows, experts, padded(experts), tile_rows
    gpu.launch(_list_tiles, (cdiv(max_tiles, 16),), counts, tiles, *sizes)
    return Grouped(order, tiles)


@triton.jit(do_not_specialize=["rows", "first"])
def _list_choices(
    routes, order, counts, rows, first,
    TOP_K: tl.constexpr, ALL_TOP_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    expert, slots = tl.program_id(0), tl.arange(0, ALL_TOP_K)[None, :]
    order += expert.to(tl.int64) * rows
    count = 0
    for start in range(0, rows, 256):
        row = start + tl.arange(0, 256)
        inside = (row < rows)[:, None] & (slots < TOP_K)
        experts = tl.load(routes + row[:, None] * 2 * TOP_K + slots, inside, -1)
        slot = tl.max(tl.where(experts == first + expert, slots, -1), 1)
        hits = (slot >= 0).to(tl.int32)
        tl.store(order + count + tl.cumsum(hits) - 1, row * TOP_K + slot, slot >= 0)
        count += tl.sum(hits)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["max_tiles", "rows"])
def _list_tiles(
    counts, tiles, max_tiles, rows,
    EXPERTS: tl.constexpr, ALL: tl.constexpr, TILE_ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    tile, experts = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, ALL)
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    sizes = tl.cdiv(count, TILE_ROWS)
    skipped = (tile[:, None] - (tl.cumsum(sizes) - sizes)[None, :]) * TILE_ROWS
    owns = (skipped >= 0) & (skipped < count[None, :])
    entry, exists = tiles + tile * TILE_FIELDS, tile < max_tiles
    tl.store(entry, tl.sum(tl.where(owns, experts[None, :], 0), 1), exists)
    tl.store(entry + 1, tl.sum(tl.where(owns, experts[None, :] * rows + skipped, 0), 1), exists)
    tl.store(entry + 2, tl.sum(tl.where(owns, count[None, :] - skipped, 0), 1), exists)
