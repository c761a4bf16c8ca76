"""Attention for long prompts, over keys and values that are first copied out of the pool.

For MLA this is the expanded form: each cached latent goes through W_UK and W_UV once, and a
query-key pair then costs less than a third of the absorbed form's FLOPs. For GQA the copy lets
TMA and cuDNN read the keys. A long context takes several rounds in a workspace of bounded size,
whose results are merged by log-sum-exp. cuDNN, which is faster, takes the large parts that need
no mask. The host's work depends on the batch, so CUDA graphs cannot capture any of this.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine.kernels.cuda.attention import softmax
from engine.kernels.cuda.attention.gather import gather_keys
from engine.kernels.cuda.attention.softmax import (
    LOG2_E,
    Output,
    Partials,
    add_keys,
    add_state,
    empty_state,
    load_state,
    store_output,
    store_state,
)
from engine.kernels.cuda.launch import Gpu, padded, pdl_wait
from engine.kernels.cuda.planning import tiles
from engine.kernels.cuda.planning.rounds import LibraryCall, Workspace
from engine.kernels.cuda.planning.tiles import Tiling
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import ContextGroup, Heads, LayerKV, UpProjections

_ITEM, _WHOLE = map(tl.constexpr, (tiles.ITEM_FIELDS, tiles.WHOLE))
LIBRARY_KEYS = (32_768, 16_384, 8192)


def widths_of(heads: Heads, up: UpProjections | None) -> tuple[int, int, int]:
    """The widths of a key without its tail, of the tail, and of a value."""
    if up is None:
        return heads.width, 0, heads.width
    return up.w_uk.inputs, heads.width - heads.latent, up.w_uv.outputs


def supports(heads: Heads, up: UpProjections | None) -> bool:
    return all(n == padded(n, 16) <= 128 for n in widths_of(heads, up) if n)


def attend(
    gpu: Gpu,
    group: ContextGroup,
    queries: Tensor,
    up: UpProjections | None,
    heads: Heads,
    kv: LayerKV,
    batch: DeviceBatch,
    out: Tensor,
) -> None:
    """Writes the rows of `batch.prompts` in `out`. Both tensors are [tokens, heads, width]."""
    main, tail, width = widths = widths_of(heads, up)
    key_heads = heads.queries if up else heads.keys
    space = workspace_for(gpu, heads.queries, key_heads, widths, queries.itemsize, heads.dcp)
    rounds, tiling, output = batch.rounds(space), space.tiling, Output(out, sinks=heads.sinks)
    partials = Partials.empty(queries, max(own.slots for own in rounds), heads.queries, width)
    for own in rounds:
        keys, values = gather_keys(gpu, group, up, heads, kv, own, queries.dtype)
        for call in own.calls:
            _attend_with_cudnn(gpu, queries, keys, values, heads.scale, call, partials)
        mains, tails, all_values = (
            TensorDescriptor.from_tensor(tensor.flatten(1), [tiling.keys, columns])
            for tensor, columns in ((keys, main), (keys, tail or main), (values, width))
        )
        gpu.launch(
            _attend_unpaged, (heads.queries, len(own.items)),
            queries, mains, tails if tail else None, all_values, batch.positions,
            own.items, own.members, own.row_slots, *partials, output.arguments,
            heads.scale * LOG2_E.value, QUERIES=heads.queries, GROUP=heads.queries // key_heads,
            MAIN=main, TAIL=tail, WIDTH=width, ROWS=tiling.rows, KEYS=tiling.keys,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        softmax.merge(gpu, partials, own.merges, output, None, is_mla=False, in_order=True)
        del keys, values, mains, tails, all_values  # so that the next round reuses their memory


@cache
def workspace_for(
    gpu: Gpu, heads: int, key_heads: int, widths: tuple[int, int, int], itemsize: int, dcp: int
) -> Workspace:
    """Tuned on Hopper."""
    target = max(4 * gpu.multiprocessors // heads, 1)
    if itemsize == 4:  # float32 uses no tensor cores, so large tiles only compile slowly
        tiling = Tiling(32, 1, 32, target, 4, 2)
    elif gpu.shared_bytes > 200 << 10:
        tiling = Tiling(128, 1, 64, target, 8, 3)
    else:
        tiling = Tiling(128, 1, 64 if gpu.shared_bytes > 128 << 10 else 32, target, 8, 2)
    keys = padded(gpu.workspace_bytes // (key_heads * sum(widths) * itemsize) + 1) // 2
    sizes = LIBRARY_KEYS if gpu.has_cudnn and itemsize == 2 else ()
    return Workspace(keys, tiling, dcp, library_rows(gpu, heads), sizes)


def library_rows(gpu: Gpu, heads: int) -> int:
    """cuDNN takes 128 rows of one head in each program, and gets about two programs for each SM."""
    tiles = max(2 * gpu.multiprocessors // heads, 1)
    return 128 * (tiles if tiles <= 16 else tiles // 8 * 8)  # such as 4,096 rather than 4,224


def _attend_with_cudnn(
    gpu: Gpu,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    call: LibraryCall,
    partials: Partials,
) -> None:
    operands = (
        x.transpose(0, 1)[None] for x in (queries[call.rows], keys[call.keys], values[call.keys])
    )
    # torch's public function does not return the log-sum-exp.
    cudnn: Any = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, lse, *_ = cudnn(*operands, None, True, scale=scale)
    _, heads, rows, width = out.shape
    gpu.launch(
        _add_result, (rows // 32, heads), out, lse, *partials, call.rows.start,
        *out.stride()[1:3], *lse.stride()[1:3], QUERIES=heads, WIDTH=width, ROWS=32,
        RESUMES=call.resumes,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_row"])
def _add_result(
    out, lse, sums, stats, first_row, head_stride, row_stride, lse_head_stride, lse_row_stride,
    QUERIES: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, RESUMES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Adds an output and its natural log-sum-exp to the state that its rows carry."""
    pdl_wait(PDL)
    row, head = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    columns, is_live = tl.arange(0, WIDTH), tl.full([ROWS], True, tl.int1)
    top = tl.load(lse + head * lse_head_stride + row * lse_row_stride) * LOG2_E
    values = tl.load(out + head * head_stride + row[:, None] * row_stride + columns[None, :])
    state = top, tl.full([ROWS], 1, tl.float32), values.to(tl.float32)
    index = (first_row + row).to(tl.int64) * QUERIES + head
    if RESUMES:
        state = add_state(state, load_state(sums, stats, index, is_live, columns, WIDTH))
        tl.debug_barrier()  # other threads may still have to load what this overwrites
    store_state(state, sums, stats, index, is_live, columns, WIDTH)


@triton.jit
def _attend_unpaged(
    queries, keys, tails, values, positions, items, members, row_slots, sums, stats, out, scale,
    QUERIES: tl.constexpr, GROUP: tl.constexpr,
    MAIN: tl.constexpr, TAIL: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes consecutive rows of one head."""
    item, head = items + tl.program_id(1) * _ITEM, tl.program_id(0)
    first_row, rows = tl.load(members + tl.load(item)), tl.load(item + 1)
    begin, end = tl.load(item + 2), tl.load(item + 3)
    split, origin = tl.load(item + 4), tl.load(item + 5)
    position = tl.load(positions + first_row)
    pdl_wait(PDL)
    lanes, key_head = tl.arange(0, ROWS), head // GROUP
    row, is_live = first_row + lanes, lanes < rows
    queries += ((row.to(tl.int64) * QUERIES + head) * (MAIN + TAIL))[:, None]
    query = tl.load(queries + tl.arange(0, MAIN)[None, :], is_live[:, None], 0.0)
    if TAIL:
        query_tail = tl.load(queries + MAIN + tl.arange(0, TAIL)[None, :], is_live[:, None], 0.0)

    state, column = empty_state(ROWS, WIDTH), key_head * (MAIN + TAIL)
    # Before `edge`, every query sees every key, so no mask is needed.
    edge = tl.maximum(begin, tl.minimum(end, position + 1) // KEYS * KEYS)
    for masked in tl.static_range(2):
        for start in range(edge if masked else begin, end if masked else edge, KEYS):
            scores = tl.dot(query, keys.load([origin + start, column]).T, input_precision="ieee")
            if TAIL:
                own = tails.load([origin + start, column + MAIN])
                scores = tl.dot(query_tail, own.T, scores, input_precision="ieee")
            if masked:
                is_seen = start + tl.arange(0, KEYS)[None, :] <= (position + lanes)[:, None]
                scores = tl.where(is_seen, scores, -float("inf"))
            own_values = values.load([origin + start, key_head * WIDTH])
            state = add_keys(state, scores, own_values, scale, False)
    columns = tl.arange(0, WIDTH)
    if split == _WHOLE:
        store_output(state, out, row, head, is_live, columns, 1.0, WIDTH)
    else:
        slot = (tl.load(row_slots + row, is_live, 0) + split).to(tl.int64) * QUERIES + head
        store_state(state, sums, stats, slot, is_live, columns, WIDTH)
