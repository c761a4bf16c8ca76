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
// Measured: a lone row streams best with a short reach, and several rows with a long one.
#define WEIGHT_PREFETCH_BYTES(rows) ((rows) == 1 ? 256 : 1024)

INLINE int group_width(const Matrix *matrix) {
    return matrix->gated ? GROUP_COLUMNS / 2 : GROUP_COLUMNS;
}

INLINE int group_count(const Matrix *matrix) {
    return CEIL_DIV(matrix->width, group_width(matrix));
}

// Multiplies up to TILE_ROWS rows by one group of one of the matrices.
static void multiply_group(const Matrix *matrix, int index, int group, const float *x,
                           size_t x_stride, int rows, float sums[][GROUP_COLUMNS]) {
    const int type = matrix->scales ? INT4 : matrix->type, depth = matrix->depth;
    const size_t first = ((size_t)index * group_count(matrix) + group) * GROUP;
    const char *panels[1][GROUP], *scales[GROUP];
    for (int p = 0; p < GROUP; p++)
        panels[0][p] = matrix->data + (first + p) * panel_bytes(type, depth);
    const Tile tile = {
        .x = x, .x_stride = x_stride, .panels = panels, .panel_count = GROUP,
        .depth = depth, .segment_depth = depth, .scales = scales, .scale_type = matrix->type,
        .prefetch_bytes = WEIGHT_PREFETCH_BYTES(rows), .out = sums[0], .out_stride = GROUP_COLUMNS,
    };
    if (type == INT4) {
        for (int p = 0; p < GROUP; p++)
            scales[p] = matrix->scales + (first + p) * panel_bytes(matrix->type, depth / INT4_GROUP);
        return multiply_int4(rows, &tile);
    }
#ifdef HAS_BF16
    if (type == BFLOAT16 && depth && !matrix->exact) return multiply_bf16(rows, &tile);
#endif
    multiply(type, rows, &tile);
}

// Writes one group of the outputs that begin at `origin`.
INLINE void finish_row(const Op *op, size_t origin, int group, float *sums) {
    const Matrix *matrix = &op->matrix;
    const int width = group_width(matrix), count = MIN(width, matrix->width - group * width);
    const size_t at = origin + group * width;
    if (matrix->bias)
        for (int i = 0; i < GROUP_COLUMNS; i += LANES)
            store(sums + i, load(sums + i) + load(matrix->bias + group * GROUP_COLUMNS + i));
    for (int i = 0; i < count; i += LANES) {
        vec value = load(sums + i);
        value = matrix->gated ? silu(value) * load(sums + width + i) : value * op->scale;
        if (op->residual) value += load_some(op->residual + at + i, count - i, 0);
        store_some((float *)op->out + at + i, count - i, value);
    }
}

static int linear_tasks(const Op *op, int rows) {
    return op->matrix.count * group_count(&op->matrix) * CEIL_DIV(rows, TASK_ROWS);
}

// With several matrices, each takes its own stretch of a row.
static void linear_task(const Op *op, int rows, int task) {
    const Matrix *matrix = &op->matrix;
    const int groups = group_count(matrix), group = task % groups;
    const int index = task / groups % matrix->count;
    const int first = task / groups / matrix->count * TASK_ROWS, end = MIN(rows, first + TASK_ROWS);
    _Alignas(64) float sums[TILE_ROWS][GROUP_COLUMNS];
    for (int row = first, count; row < end; row += count) {
        count = next_tile_rows(end - row);
        const float *x = op->x + (size_t)row * op->inputs + index * matrix->depth;
        multiply_group(matrix, index, group, x, op->inputs, count, sums);
        for (int r = 0; r < count; r++)
            finish_row(op, (size_t)(row + r) * op->outputs + index * matrix->width, group, sums[r]);
    }
}
