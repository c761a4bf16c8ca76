// The micro-kernels for `Scaled` matrices. Activations stay in float32.
//
// The depth is cut into runs of 32 (16 in NVFP4). A run's products with the unscaled elements are
// summed in depth order, and the sum is scaled once and added to the total. Nibbles' codes have an
// offset, so their sum starts at minus the zero point's code times the sum of the run's activations.
// Short runs keep the rounding error of that cancellation near that of a plain float32 sum.
//
// A few rows widen elements in registers. More rows share a widened copy of the run. Both do the
// same arithmetic, so a token's result does not depend on the other tokens in the batch.
#pragma once
#include "scaled.h"

#define RUN 32
#define DIRECT_ROWS (LANES == 16 ? 4 : 2)  // the rows of a tile that widens in registers
#ifndef FEW_ROWS
#define FEW_ROWS 8
#endif
#ifndef SCALED_AHEAD
#define SCALED_AHEAD 2048
#endif
// Codes are tiny floats, so activations are multiplied by this. They must be below 10^8.
#define CODE_GAIN 0x1p96f

INLINE int run_depth(const Matrix *matrix) { return MIN(matrix->group, RUN); }

// Prepared activations are [run][row][run's depth + 1]. The last value is minus the others' sum.
INLINE int scaled_row_words(const Matrix *matrix) {
    return matrix->depth + matrix->depth / run_depth(matrix);
}

static void prepare_scaled_row(const Matrix *matrix, const float *x, int row, int rows, float *to) {
    const int depth = run_depth(matrix);
    const float gain = matrix->type == E4M3 ? 1 : CODE_GAIN;
    to += row * (depth + 1);
    for (const float *end = x + matrix->depth; x < end; x += depth, to += rows * (depth + 1)) {
        vec sum = {0};
        for (int k = 0; k < depth; k += LANES) {
            const vec value = load(x + k) * gain;
            store(to + k, value), sum -= value;
        }
        to[depth] = sum_lanes(sum);
    }
}

// Prefetching keeps a fixed distance ahead of the loads, and goes on into the thread's next group.
typedef struct {
    const char *at, *end, *next;
} Ahead;

INLINE void prefetch_line(Ahead *ahead) {
    __builtin_prefetch(ahead->at, 0, 3);
    if (__builtin_expect((ahead->at += LINE) == ahead->end, 0)) ahead->at = ahead->next;
}

typedef struct {
    bvec table;
    const char *lines;
    const float *scales, *zeros;  // for each column; `zeros` may be NULL
    int element, depth;
} Run;

INLINE vec first_sum(int is_e4m3, const Run *run, const float *x, int column) {
    if (is_e4m3) return (vec){0};
    const vec zeros = run->zeros ? load(run->zeros + column) : splat(float_of(ZERO_CODE << 16));
    return splat(x[run->depth]) * zeros;
}

INLINE void add_to_total(const Run *run, vec sum, float *totals, int column) {
    store(totals + column, multiply_add(sum, load(run->scales + column), load(totals + column)));
}

// The bytes of one part of a line, ready for `element_float`. A line of nibbles has two depths.
INLINE uvec load_depth(int is_e4m3, const Run *run, const char *line, int part, int odd) {
    const uvec bytes = ((const uvec *)line)[part];
    if (is_e4m3) return bytes;
    return look_up(run->element, run->table, (odd ? bytes >> 4 : bytes) & 0x0f0f0f0f);
}

INLINE vec element_float(int is_e4m3, uvec bytes, int k) {
    return is_e4m3 ? e4m3_float(bytes, k) : code_float(bytes, k);
}

INLINE void multiply_direct(int rows, int is_e4m3, const Run *run, const float *x,
                            float totals[][GROUP_COLUMNS], Ahead *ahead) {
    const int parts = rows == 1 ? MIN(PARTS, 2) : 1, depths = is_e4m3 ? 1 : 2;
    const size_t stride = run->depth + 1;
    UNROLL for (int first = 0; first < PARTS; first += parts) {
        vec sums[DIRECT_ROWS][8];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 4 * parts; v++) {
                const int column = first_column(is_e4m3, first + v / 4, v % 4);
                sums[r][v] = first_sum(is_e4m3, run, x + r * stride, column);
            }
        const char *line = run->lines;
        _Pragma("GCC unroll 1")
        for (const float *at = x; at < x + run->depth; at += depths, line += LINE) {
            if (!first) prefetch_line(ahead);
            UNROLL for (int odd = 0; odd < depths; odd++)
                UNROLL for (int p = 0; p < parts; p++) {
                    const uvec bytes = load_depth(is_e4m3, run, line, first + p, odd);
                    UNROLL for (int k = 0; k < 4; k++) {
                        const vec columns = element_float(is_e4m3, bytes, k);
                        UNROLL for (int r = 0; r < rows; r++)
                            sums[r][4 * p + k] =
                                add_product(sums[r][4 * p + k], splat(at[r * stride + odd]), columns);
                    }
                }
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < 4 * parts; v++)
                add_to_total(run, sums[r][v], totals[r], first_column(is_e4m3, first + v / 4, v % 4));
    }
}

INLINE void widen_run(int is_e4m3, const Run *run, float widened[][GROUP_COLUMNS], Ahead *ahead) {
    const int depths = is_e4m3 ? 1 : 2;
    const char *line = run->lines;
    for (int depth = 0; depth < run->depth; depth += depths, line += LINE) {
        prefetch_line(ahead);
        UNROLL for (int odd = 0; odd < depths; odd++)
            UNROLL for (int part = 0; part < PARTS; part++) {
                const uvec bytes = load_depth(is_e4m3, run, line, part, odd);
                UNROLL for (int k = 0; k < 4; k++)
                    store(widened[depth + odd] + first_column(is_e4m3, part, k),
                          element_float(is_e4m3, bytes, k));
            }
    }
}

INLINE void multiply_widened(int rows, int is_e4m3, const Run *run, const float *x,
                             const float *widened, float totals[][GROUP_COLUMNS]) {
    const int width = panels_at_once(rows) * PARTS;
    const size_t stride = run->depth + 1;
    _Pragma("GCC unroll 1")
    for (int first = 0; first < GROUP_COLUMNS; first += width * LANES) {
        vec sums[TILE_ROWS][GROUP * PARTS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++)
                sums[r][v] = first_sum(is_e4m3, run, x + r * stride, first + v * LANES);
        const char *panels[GROUP];
        UNROLL for (int p = 0; p < GROUP; p++) panels[p] = (const char *)(widened + first + p * PANEL);
        _Pragma("GCC unroll 2")
        for (size_t k = 0; k < run->depth; k++)
            accumulate(FLOAT32, rows, width, sums, x + k, stride, panels, k * GROUP_COLUMNS * 4, 0, NULL);
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++)
                add_to_total(run, sums[r][v], totals[r], first + v * LANES);
    }
}

INLINE void multiply_run(int is_e4m3, int rows, const Run *run, const float *x,
                         float totals[][GROUP_COLUMNS], Ahead *ahead) {
    const size_t stride = run->depth + 1;
    if (rows <= FEW_ROWS) {
        const Ahead start = *ahead;
        for (int row = 0; row < rows; row += DIRECT_ROWS, x += DIRECT_ROWS * stride) {
            *ahead = start;
            UNROLL for (int count = 1; count <= DIRECT_ROWS; count++)
                if (count == MIN(DIRECT_ROWS, rows - row))
                    multiply_direct(count, is_e4m3, run, x, totals + row, ahead);
        }
        return;
    }
    _Alignas(64) float widened[RUN][GROUP_COLUMNS];
    widen_run(is_e4m3, run, widened, ahead);
    for (int row = 0, count; row < rows; row += count, x += count * stride) {
        count = next_tile_rows(rows - row);
        FOR_CONSTANT_ROWS(count, multiply_widened, is_e4m3, run, x, widened[0], totals + row);
    }
}

INLINE void multiply_runs(int is_e4m3, int rows, const Matrix *matrix, const char *from,
                          const float *x, const char *next, float totals[][GROUP_COLUMNS]) {
    const size_t bytes = scaled_group_bytes(matrix);
    const float *column_scales = (const float *)from;
    Ahead ahead = {from + SCALED_AHEAD, from + bytes, next ? next : from + bytes};
    if (bytes <= SCALED_AHEAD) ahead.at = ahead.next;
    _Alignas(64) float scales[GROUP_COLUMNS], zeros[GROUP_COLUMNS];
    Run run = {code_table(matrix->type), from, scales, matrix->has_zeros ? zeros : NULL,
               matrix->type, run_depth(matrix)};
    const int depth = matrix->depth, group = matrix->group, scale_type = matrix->scale_type;
    memset(totals, 0, rows * sizeof *totals);
    if (matrix->has_column_scales) run.lines += panel_bytes(FLOAT32, GROUP);
    for (int done = 0, left = 0; done < depth; done += run.depth, left -= run.depth) {
        if (!left) {
            widen_scales(scale_type, run.lines, scales);
            run.lines += scales_bytes(scale_type);
            if (run.zeros) widen_zeros(run.lines, zeros), run.lines += LINE;
            for (; from < run.lines; from += LINE) prefetch_line(&ahead);
            left = group;
        }
        multiply_run(is_e4m3, rows, &run, x, totals, &ahead);
        from = run.lines += elements_bytes(is_e4m3 ? E4M3 : INT4, run.depth);
        x += rows * (run.depth + 1);
    }
    const float unit = is_e4m3 ? E4M3_UNIT : CODE_UNIT * CODE_GAIN;
    const float factor = 1 / unit / (scale_type == E4M3 ? E4M3_UNIT : 1);
    for (int column = 0; column < GROUP_COLUMNS; column += LANES) {
        const vec own = factor * (matrix->has_column_scales ? load(column_scales + column) : splat(1));
        for (int r = 0; r < rows; r++) store(totals[r] + column, load(totals[r] + column) * own);
    }
}

// One row has its own copy of the loops, in which nothing else competes for registers.
static __attribute__((noinline)) void multiply_scaled_row(const Matrix *matrix, const char *group,
                                                          const float *x, const char *next,
                                                          float totals[][GROUP_COLUMNS]) {
    if (matrix->type == E4M3) multiply_runs(1, 1, matrix, group, x, next, totals);
    else multiply_runs(0, 1, matrix, group, x, next, totals);
}

// Multiplies rows from `prepare_scaled_row` by one group. `next` is the group to prefetch, or NULL.
static __attribute__((noinline)) void multiply_scaled(const Matrix *matrix, const char *group,
                                                      const float *x, int rows, const char *next,
                                                      float totals[][GROUP_COLUMNS]) {
    if (rows == 1) multiply_scaled_row(matrix, group, x, next, totals);
    else if (matrix->type == E4M3) multiply_runs(1, rows, matrix, group, x, next, totals);
    else multiply_runs(0, rows, matrix, group, x, next, totals);
}
