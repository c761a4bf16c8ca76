// Products with packed matrices, fused with the bias, the residual or the SiLU gate.
//
// A matrix is a run of groups of four panels, padded with zeros. In a gated matrix each group
// holds 32 gate columns and then the 32 columns that they gate. A bias is laid out to match.
#pragma once
#include "tile.h"
#if defined(__AVX512BF16__) || defined(EMULATE_BF16)
#define HAS_BF16 1
#include "tile_bf16.h"
#endif

#define TASK_ROWS 96
#define WEIGHT_PREFETCH_BYTES 1024

INLINE int group_outputs(const Op *op) {
    return op->kind == GATED_LINEAR ? GROUP_COLUMNS / 2 : GROUP_COLUMNS;
}

static int linear_tasks(const Op *op, int rows) {
    return CEIL_DIV(op->outputs, group_outputs(op)) * CEIL_DIV(rows, TASK_ROWS);
}

INLINE void finish_row(const Op *op, int row, int group, float *sums) {
    const int width = group_outputs(op), count = MIN(width, op->outputs - group * width);
    const size_t at = (size_t)row * op->outputs + group * width;
    if (op->bias)
        for (int i = 0; i < GROUP_COLUMNS; i += LANES)
            store(sums + i, load(sums + i) + load(op->bias + group * GROUP_COLUMNS + i));
    for (int i = 0; i < count; i += LANES) {
        vec value = load(sums + i);
        if (op->kind == GATED_LINEAR) value = silu(value) * load(sums + width + i);
        if (op->residual) value += load_some(op->residual + at + i, count - i, 0);
        store_some((float *)op->out + at + i, count - i, value);
    }
}

static void linear_task(const Op *op, int rows, int task) {
    const int groups = CEIL_DIV(op->outputs, group_outputs(op)), group = task % groups;
    const int first = task / groups * TASK_ROWS, end = MIN(rows, first + TASK_ROWS);
    const size_t bytes = panel_bytes(op->type, op->inputs);
    const char *panels[1][GROUP];
    for (int p = 0; p < GROUP; p++)
        panels[0][p] = (const char *)op->weight + ((size_t)group * GROUP + p) * bytes;

    _Alignas(64) float sums[TILE_ROWS][GROUP_COLUMNS];
    Tile tile = {
        .x_stride = op->inputs, .panels = panels, .panel_count = GROUP,
        .depth = op->inputs, .segment_depth = op->inputs,
        .prefetch_bytes = WEIGHT_PREFETCH_BYTES, .out = sums[0], .out_stride = GROUP_COLUMNS,
    };
    for (int row = first, count; row < end; row += count) {
        count = next_tile_rows(end - row);
        tile.x = op->x + (size_t)row * op->inputs;
#ifdef HAS_BF16
        if (op->type == BFLOAT16) multiply_bf16(count, &tile);
        else
#endif
            multiply(op->type, count, &tile);
        for (int r = 0; r < count; r++) finish_row(op, row + r, group, sums[r]);
    }
}
