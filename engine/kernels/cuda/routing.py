"""Chooses each row's experts, and gathers the choices of each expert into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine.kernels.cuda.launch import Gpu, count_of, padded, take_turn
from engine.kernels.interface import Matrix, MoEGate

TILE_FIELDS = tl.constexpr(4)  # expert, first of its choices in `order`, how many, unused
_BARRED = tl.constexpr(-3e38)  # loses to any real merit, and beats one that is taken


def route(gpu: Gpu, x: Tensor, logits: Tensor, router: MoEGate) -> Tensor:
    rule = router.rule
    out = logits.new_empty(len(logits), 2 * rule.chosen)
    gpu.launch(
        _route, (len(logits),), x, logits, router.bias, out, float(rule.scale), WIDTH=x.shape[1],
        COUNT=rule.count, CHOSEN=rule.chosen, NORMALIZE=rule.normalize,
        GROUPS=rule.groups, CHOSEN_GROUPS=rule.chosen_groups,
        ALL=padded(rule.count), ALL_GROUPS=padded(rule.groups), num_warps=1,
    )  # fmt: skip
    return out


@triton.jit
def _route(
    x, logits, bias, out, scale, WIDTH: tl.constexpr,
    COUNT: tl.constexpr, CHOSEN: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, ALL: tl.constexpr, ALL_GROUPS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, ALL)
    exists = experts < COUNT
    merits = tl.load(logits + row * COUNT + experts, exists, -float("inf"))
    # Rows of padding are zeros. They would all choose the same experts, and swamp their ranks.
    is_blank = tl.sum((exists & (merits != 0)).to(tl.int32)) == 0
    if is_blank:
        is_blank = _is_zero(x + row * WIDTH, WIDTH)
    if bias is None:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(merits)
        merits = scores + tl.load(bias + experts, exists, 0)
    merits = tl.where(merits > _BARRED, merits, _BARRED)  # so that even NaN chooses real experts

    if GROUPS > 1:
        groups = tl.arange(0, ALL_GROUPS)
        belongs = groups[:, None] == (experts // (COUNT // GROUPS))[None, :]
        own = tl.where(belongs, merits[None, :], -float("inf"))
        best, where = tl.max(own, 1, return_indices=True)
        second = tl.max(tl.where(experts[None, :] == where[:, None], -float("inf"), own), 1)
        totals = tl.maximum(best / 2 + second / 2, _BARRED)
        is_open = _best(totals, groups < GROUPS, ALL_GROUPS, CHOSEN_GROUPS)
        is_allowed = tl.max((belongs & is_open[:, None]).to(tl.int32), 0) > 0
        merits = tl.where(is_allowed, merits, _BARRED)

    is_chosen = _best(merits, exists, ALL, CHOSEN)
    if NORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0)) + 1e-20
    places = out + row * 2 * CHOSEN + tl.cumsum(is_chosen.to(tl.int32)) - 1
    tl.store(places, tl.where(is_blank, -1, experts).to(tl.float32), is_chosen)
    tl.store(places + CHOSEN, scores * scale, is_chosen)


@triton.jit
def _is_zero(values, WIDTH: tl.constexpr):
    found = tl.zeros([1024], tl.int32)
    for start in tl.static_range(0, WIDTH, 1024):
        columns = start + tl.arange(0, 1024)
        found += (tl.load(values + columns, columns < WIDTH, 0) != 0).to(tl.int32)
    return tl.sum(found) == 0


@triton.jit
def _best(merits, exists, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """A mask of the `COUNT` highest."""
    merits = tl.where(exists, merits, -float("inf"))
    for _ in range(COUNT):
        merits = tl.where(tl.arange(0, SIZE) == tl.argmax(merits, 0), -float("inf"), merits)
    return exists & (merits == -float("inf"))


class Grouped(NamedTuple):
    order: Tensor  # [expert, rows]: the choices that fell on it, each as row x chosen + slot
    tiles: Tensor  # as many as there could be; one with no choices does nothing


def group(gpu: Gpu, routes: Tensor, held: Matrix, tile_rows: int) -> Grouped:
    rows, chosen, experts = len(routes), routes.shape[1] // 2, held.stacked
    choices = rows * min(chosen, experts)
    most = min(choices, choices // tile_rows + experts, experts * count_of(rows, tile_rows))
    order, counts, tiles = (
        routes.new_empty(shape, dtype=torch.int32)
        for shape in ((experts, rows), (experts,), (most, TILE_FIELDS.value))
    )
    arguments = routes, order, counts, rows, held.first, chosen, padded(chosen)
    gpu.launch(_list_choices, (experts,), *arguments)
    sizes = most, rows, experts, padded(experts), tile_rows
    gpu.launch(_list_tiles, (count_of(most, 16),), counts, tiles, *sizes)
    return Grouped(order, tiles)


@triton.jit(do_not_specialize=["rows", "first"])
def _list_choices(
    routes, order, counts, rows, first,
    CHOSEN: tl.constexpr, ALL_CHOSEN: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    expert, slots = tl.program_id(0), tl.arange(0, ALL_CHOSEN)[None, :]
    order += expert.to(tl.int64) * rows
    count = 0
    for start in range(0, rows, 256):
        row = start + tl.arange(0, 256)
        inside = (row < rows)[:, None] & (slots < CHOSEN)
        experts = tl.load(routes + row[:, None] * 2 * CHOSEN + slots, inside, -1)
        slot = tl.max(tl.where(experts == first + expert, slots, -1), 1)
        hits = (slot >= 0).to(tl.int32)
        tl.store(order + count + tl.cumsum(hits) - 1, row * CHOSEN + slot, slot >= 0)
        count += tl.sum(hits)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["most", "rows"])
def _list_tiles(
    counts, tiles, most, rows,
    EXPERTS: tl.constexpr, ALL: tl.constexpr, TILE_ROWS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    take_turn(EARLY)
    tile, experts = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, ALL)
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    sizes = tl.cdiv(count, TILE_ROWS)
    skipped = (tile[:, None] - (tl.cumsum(sizes) - sizes)[None, :]) * TILE_ROWS
    owns = (skipped >= 0) & (skipped < count[None, :])
    entry, exists = tiles + tile * TILE_FIELDS, tile < most
    tl.store(entry, tl.sum(tl.where(owns, experts[None, :], 0), 1), exists)
    tl.store(entry + 1, tl.sum(tl.where(owns, experts[None, :] * rows + skipped, 0), 1), exists)
    tl.store(entry + 2, tl.sum(tl.where(owns, count[None, :] - skipped, 0), 1), exists)
