// Products with packed matrices, fused with the bias, the residual or the SiLU gate.
//
// A matrix is a run of groups of four panels, padded with zeros. In a gated matrix each group
// holds 32 gate columns and then the 32 columns that they gate. A bias is laid out to match.
#pragma once
#include "tile_bf16.h"
#include "tile_int8.h"

#define TASK_ROWS 96
#define PREPARED_WORDS (1 << 18)
#define NEAR_BYTES 2048

INLINE int group_width(const Matrix *matrix) {
    return matrix->gated ? GROUP_COLUMNS / 2 : GROUP_COLUMNS;
}

INLINE int group_count(const Matrix *matrix) {
    return CEIL_DIV(matrix->width, group_width(matrix));
}

INLINE size_t group_bytes(const Matrix *matrix) {
    return GROUP * panel_bytes(matrix->scales ? INT4 : matrix->type, matrix->depth);
}

// Some rows, in the form that a matrix's inner loop takes.
typedef struct {
    const uint32_t *words;
    size_t stride;
    float units[TASK_ROWS];
} Rows;

// The rows that a thread prepared last. Its next task is most likely the next group of the same.
typedef struct {
    const Op *op;
    const float *source;
    Rows rows;
    _Alignas(64) uint32_t words[PREPARED_WORDS];
} Prepared;

// Each of a task's tiles fetches its share of the group that the thread will probably take next.
// So memory is read at an even pace, and meanwhile the arithmetic goes on. A lone tile has no time
// to spare: it fetches just ahead of its loads, and then the beginning of that group.
typedef struct {
    const char *group;  // NULL if it is not known
    int tile, tiles;
} Prefetch;

INLINE int takes_bf16(const Matrix *matrix) {
    return HAS_BF16 && matrix->type == BFLOAT16 && !matrix->scales && !matrix->exact;
}

// For one row of 16-bit values. The spare line keeps rows from meeting in one set of the cache.
INLINE int words_for(const Matrix *matrix) { return CEIL_DIV(matrix->depth, INT8_GROUP) * 32 + 16; }

static void prepare(const Matrix *matrix, const float *x, size_t x_stride, int count,
                    uint32_t *words, Rows *rows) {
    if (!(matrix->type == INT8 || takes_bf16(matrix))) {
        rows->words = (const uint32_t *)x, rows->stride = x_stride;
        return;
    }
    rows->words = words, rows->stride = words_for(matrix);
    for (int r = 0; r < count; r++, x += x_stride, words += rows->stride)
        if (matrix->type == INT8) rows->units[r] = round_row(x, matrix->depth, words);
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
        .x = rows->words + row * rows->stride, .x_stride = rows->stride, .units = rows->units + row,
        .panels = panels, .panel_count = GROUP, .depth = depth, .segment_depth = depth,
        .scales = scales, .scale_type = matrix->type,
        .ahead = &ahead, .pace = far ? CEIL_DIV(64, next.tiles) : 64,
        .turn = next.group && !far ? panel_bytes(type, depth) : 0,
        .onward = next.group ? next.group - panels[0][0] : 0,
        .out = sums[0], .out_stride = GROUP_COLUMNS,
    };
    for (int p = 0; type == INT4 && p < GROUP; p++)
        scales[p] = matrix->scales + (first + p) * panel_bytes(matrix->type, depth / INT4_GROUP);
    if (type == INT4) multiply_int4(count, &tile);
    else if (type == INT8) multiply_int8(count, &tile);
    else if (takes_bf16(matrix)) multiply_bf16(count, &tile);
    else multiply(type, count, &tile);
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

// The rows of one task: an even share, in whole tiles, that fits in `Prepared`.
INLINE int task_rows(const Matrix *matrix, int rows) {
    const int most = MIN(TASK_ROWS, PREPARED_WORDS / words_for(matrix));
    if (rows <= most) return MAX(rows, 1);
    return MIN(most, CEIL_DIV(CEIL_DIV(rows, CEIL_DIV(rows, most)), TILE_ROWS) * TILE_ROWS);
}

static int linear_tasks(const Op *op, int rows) {
    const Matrix *matrix = &op->matrix;
    return matrix->count * group_count(matrix) * CEIL_DIV(rows, task_rows(matrix, rows));
}

static const char *linear_weights(const Op *op, int task) {
    const Matrix *matrix = &op->matrix;
    return matrix->data + task % MAX(matrix->count * group_count(matrix), 1) * group_bytes(matrix);
}

// With several matrices, each takes its own stretch of a row.
static void linear_task(const Op *op, int rows, int task, Prepared *prepared, const char *next) {
    const Matrix *matrix = &op->matrix;
    const int groups = group_count(matrix), group = task % groups, share = task_rows(matrix, rows);
    const int index = task / groups % matrix->count, first = task / groups / matrix->count * share;
    const int total = MIN(share, rows - first);
    const float *x = op->x + (size_t)first * op->inputs + index * matrix->depth;
    if (prepared->op != op || prepared->source != x) {
        prepare(matrix, x, op->inputs, total, prepared->words, &prepared->rows);
        prepared->op = op, prepared->source = x;
    }
    _Alignas(64) float sums[TILE_ROWS][GROUP_COLUMNS];
    Prefetch fetch = {next, 0, CEIL_DIV(total, TILE_ROWS)};
    for (int row = 0, count; row < total; row += count, fetch.tile++) {
        count = next_tile_rows(total - row);
        multiply_group(matrix, index, group, &prepared->rows, row, count, fetch, sums);
        for (size_t r = 0, at = first + row; r < count; r++)
            finish_row(op, (at + r) * op->outputs + index * matrix->width, group, sums[r]);
    }
}
