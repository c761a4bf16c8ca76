// Matmuls with packed matrices, fused with the bias, the residual or the SwiGLU gate.
//
// A matrix is a sequence of groups of four panels, padded with zeros. In a gated matrix, each group
// holds 32 gate columns and then the matching 32 up columns. A bias has the same order.
#pragma once
#include "tile_bf16.h"
#include "tile_int8.h"
#include "tile_scaled.h"

#define TASK_ROWS 96
#define PREPARED_WORDS (1 << 19)
#define NEAR_BYTES 2048

INLINE int group_width(const Matrix *matrix) {
    return matrix->gated ? GROUP_COLUMNS / 2 : GROUP_COLUMNS;
}

INLINE int group_count(const Matrix *matrix) {
    return CEIL_DIV(matrix->width, group_width(matrix));
}

INLINE size_t group_bytes(const Matrix *matrix) {
    if (matrix->group) return scaled_group_bytes(matrix);
    return GROUP * panel_bytes(matrix->scales ? INT4 : matrix->type, matrix->depth);
}

INLINE const char *group_data(const Matrix *matrix, int index, int group) {
    return matrix->data + ((size_t)index * group_count(matrix) + group) * group_bytes(matrix);
}

// Activation rows, converted to the type that the matrix's inner loop takes.
typedef struct {
    const uint32_t *words;
    size_t stride;
    float row_scales[TASK_ROWS];
} Rows;

// The rows that a thread converted last. Its next task usually needs the same rows again.
typedef struct {
    const Op *op;
    const void *source;
    Rows rows;
    _Alignas(64) uint32_t words[PREPARED_WORDS];
} Prepared;

// Whether the rows that begin at `source` have yet to be converted. The caller must then do so.
INLINE int needs_preparing(Prepared *prepared, const Op *op, const void *source) {
    if (prepared->op == op && prepared->source == source) return 0;
    prepared->op = op, prepared->source = source;
    return 1;
}

// Each tile of a task prefetches its share of the group that the thread will probably take next, so
// memory is read at an even pace during the arithmetic. A task of one tile is memory-bound: it
// prefetches just ahead of its own loads, and then the beginning of that next group.
typedef struct {
    const char *group;  // NULL if it is not known
    int tile, tiles;
} Prefetch;

INLINE int matmul_uses_bf16(const Matrix *matrix) {
    return HAS_BF16 && matrix->type == BFLOAT16 && !matrix->scales && !matrix->exact;
}

// The stride of a row of 16-bit values. An extra cache line keeps rows in different cache sets.
INLINE int words_for(const Matrix *matrix) { return CEIL_DIV(matrix->depth, INT8_GROUP) * 32 + 16; }

static void prepare(const Matrix *matrix, const float *x, size_t x_stride, int count,
                    uint32_t *words, Rows *rows) {
    if (!(matrix->type == INT8 || matmul_uses_bf16(matrix))) {
        rows->words = (const uint32_t *)x, rows->stride = x_stride;
        return;
    }
    rows->words = words, rows->stride = words_for(matrix);
    for (int r = 0; r < count; r++, x += x_stride, words += rows->stride)
        if (matrix->type == INT8) rows->row_scales[r] = quantize_row(x, matrix->depth, words);
        else narrow_row(x, matrix->depth, words);
}

// Multiplies `count` rows from `row` on, at most TILE_ROWS, by one group of one of the matrices.
static void multiply_group(const Matrix *matrix, int index, int group, const Rows *rows, int row,
                           int count, Prefetch next, float sums[][GROUP_COLUMNS]) {
    const int type = matrix->scales ? INT4 : matrix->type, depth = matrix->depth;
    const size_t first = ((size_t)index * group_count(matrix) + group) * GROUP;
    const char *panels[1][GROUP], *scales[GROUP];
    for (int p = 0; p < GROUP; p++)
        panels[0][p] = matrix->data + (first + p) * panel_bytes(type, depth);
    const ptrdiff_t share = panel_bytes(type, depth) * next.tile / next.tiles;
    const int far = next.group && next.tiles > 1;
    const ptrdiff_t ahead = far ? next.group - panels[0][0] + share : NEAR_BYTES;
    const Tile tile = {
        .x = rows->words + row * rows->stride, .x_stride = rows->stride,
        .panels = panels, .panel_count = GROUP, .depth = depth, .segment_depth = depth,
        .row_scales = rows->row_scales + row, .scales = scales, .scale_type = matrix->type,
        .ahead = &ahead, .pace = far ? CEIL_DIV(64, next.tiles) : 64,
        .jump_at = next.group && !far ? panel_bytes(type, depth) : 0,
        .jump_to = next.group ? next.group - panels[0][0] : 0,
        .out = sums[0], .out_stride = GROUP_COLUMNS,
    };
    for (int p = 0; type == INT4 && p < GROUP; p++)
        scales[p] = matrix->scales + (first + p) * panel_bytes(matrix->type, depth / INT4_GROUP);
    if (type == INT4) multiply_int4(count, &tile);
    else if (type == INT8) multiply_int8(count, &tile);
    else if (matmul_uses_bf16(matrix)) multiply_bf16(count, &tile);
    else multiply(type, count, &tile);
}

INLINE vec swiglu(const Matrix *matrix, vec gate, vec up) {
    if (!matrix->swiglu_limit) return silu(gate) * up;
    const vec limit = splat(matrix->swiglu_limit);
    gate = choose(gate > limit, limit, gate);
    up = choose(up > limit, limit, choose(up < -limit, -limit, up));
    return gate * sigmoid(gate * matrix->swiglu_alpha) * (up + 1.0f);
}

// The epilogue: writes one group of matrix `index` to the output row that begins at `origin`.
INLINE void finish_row(const Op *op, size_t origin, int index, int group, float *sums) {
    const Matrix *matrix = &op->matrix;
    const int width = group_width(matrix), count = MIN(width, matrix->width - group * width);
    const size_t at = origin + group * width;
    if (matrix->bias) {
        const size_t groups_before = (size_t)index * group_count(matrix) + group;
        const float *bias = matrix->bias + groups_before * GROUP_COLUMNS;
        for (int i = 0; i < GROUP_COLUMNS; i += LANES) store(sums + i, load(sums + i) + load(bias + i));
    }
    for (int i = 0; i < count; i += LANES) {
        vec value = load(sums + i);
        if (matrix->gated) value = swiglu(matrix, value, load(sums + width + i));
        else value *= op->scale;
        if (op->residual) value += load_some(op->residual + at + i, count - i, 0);
        store_some((float *)op->out + at + i, count - i, value);
    }
}

// How many rows one task takes: an even share, in whole tiles, that fits in `Prepared`.
INLINE int task_rows(const Matrix *matrix, int rows) {
    // Rows of 16-bit values use half of it at most, so that as many rows fit in either form.
    const int words = matrix->group ? matrix->depth : 2 * words_for(matrix);
    const int max_rows = MIN(TASK_ROWS, PREPARED_WORDS / MAX(words, 1));
    if (rows <= max_rows) return MAX(rows, 1);
    return MIN(max_rows, CEIL_DIV(CEIL_DIV(rows, CEIL_DIV(rows, max_rows)), TILE_ROWS) * TILE_ROWS);
}

static int linear_tasks(const Op *op, int rows) {
    const Matrix *matrix = &op->matrix;
    return matrix->count * group_count(matrix) * CEIL_DIV(rows, task_rows(matrix, rows));
}

static const char *linear_weights(const Op *op, int task) {
    const Matrix *matrix = &op->matrix;
    return matrix->data + task % MAX(matrix->count * group_count(matrix), 1) * group_bytes(matrix);
}

// With stacked matrices, each matrix reads its own slice of an input row.
static void linear_task(const Op *op, int rows, int task, Prepared *prepared, const char *next) {
    const Matrix *matrix = &op->matrix;
    const int groups = group_count(matrix), group = task % groups, share = task_rows(matrix, rows);
    const int index = task / groups % matrix->count, first = task / groups / matrix->count * share;
    const int total = MIN(share, rows - first);
    const float *x = op->x + (size_t)first * op->inputs + index * matrix->depth;
    const size_t origin = (size_t)first * op->outputs + index * matrix->width;
    const int is_new = needs_preparing(prepared, op, x);
    _Alignas(64) float sums[TASK_ROWS][GROUP_COLUMNS];
    if (matrix->group) {
        float *own = (float *)prepared->words;
        for (size_t r = 0; is_new && r < total; r++)
            prepare_scaled_row(matrix, x + r * op->inputs, r, total, own);
        multiply_scaled(matrix, group_data(matrix, index, group), own, total, next, sums);
        for (size_t r = 0; r < total; r++)
            finish_row(op, origin + r * op->outputs, index, group, sums[r]);
        return;
    }
    if (is_new) prepare(matrix, x, op->inputs, total, prepared->words, &prepared->rows);
    Prefetch fetch = {next, 0, CEIL_DIV(total, TILE_ROWS)};
    for (int row = 0, count; row < total; row += count, fetch.tile++) {
        count = next_tile_rows(total - row);
        multiply_group(matrix, index, group, &prepared->rows, row, count, fetch, sums);
        for (size_t r = 0; r < count; r++)
            finish_row(op, origin + (row + r) * op->outputs, index, group, sums[r]);
    }
}
