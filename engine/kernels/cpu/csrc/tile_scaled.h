// Multiplies rows by one group of a `Scaled` matrix, a run of depths at a time. A run's products
// with the unscaled elements are summed, and the sum is scaled once and added to the total.
#pragma once
#include "tile_digits_avx2.h"
#include "tile_digits_vnni.h"
#include "tile_widened.h"

#define PANEL_AHEAD 2048  // in bytes, and a multiple of every run's
#define HEADERS_AHEAD 512

// The last run may be shorter.
INLINE int run_depth(const Matrix *matrix) { return MIN(matrix->group, LONGEST_RUN); }

// Writes one of `rows` rows as [run][row][run's depth], so that a task reads them in order. Floats
// and digits take the same room.
static void prepare_scaled_row(const Matrix *matrix, const float *x, int row, int rows, float *to) {
    for (int done = 0, depth; done < matrix->depth; done += depth, to += rows * depth) {
        depth = MIN(run_depth(matrix), matrix->depth - done);
#if HAS_DIGITS
        if (matrix->type != E4M3) cut_into_digits(matrix->type, x + done, depth, to + row * depth);
        else
#endif
        for (int k = 0; k < depth; k += LANES) {
            store(to + row * depth + k, load(x + done + k));
            __asm__("");  // or GCC calls memcpy, which is slower for so few bytes
        }
    }
}

// Prefetching stays `distance` ahead in a stream of `bytes`, and goes on into the next group's.
INLINE ptrdiff_t ahead_of(size_t offset, size_t distance, size_t bytes, ptrdiff_t to_next) {
    return offset + distance < bytes ? distance : to_next + MIN(distance, bytes) - bytes;
}

INLINE void multiply_runs(int element, int rows, const Matrix *matrix, const char *group,
                          const float *x, const char *next, float totals[][GROUP_COLUMNS]) {
    const int depth = matrix->depth, longest = run_depth(matrix), scale_type = matrix->scale_type;
    const size_t each_header = header_bytes(matrix);
    const size_t panels_at = scaled_group_bytes(matrix) - GROUP * elements_bytes(element, depth);
    const ptrdiff_t to_next = next ? next - group : 0;
    // GCC cannot see that the first run always sets `scales`, and would warn.
    _Alignas(LINE) float scales[GROUP_COLUMNS] = {0}, zeros[GROUP_COLUMNS];
    Run run = {group + panels_at, elements_bytes(element, depth), .scales = scales, .zeros = zeros};
    for (int column = 0; element == INT4 && column < GROUP_COLUMNS; column += LANES)
        store(zeros + column, splat(8));
    size_t header = column_scales_bytes(matrix);
    for (int done = 0, scaled = 0; done < depth; done += run.depth, x += rows * run.depth) {
        if (done == scaled) {
            widen_scales(scale_type, group + header, scales);
            if (element == INT4 && matrix->has_zeros)
                widen_header_of(INT4, group + header + scales_bytes(scale_type), zeros);
            for (const size_t end = header + each_header; header < end; header += LINE) {
                const ptrdiff_t ahead = ahead_of(header, HEADERS_AHEAD, panels_at, to_next);
                __builtin_prefetch(group + header + ahead, 0, 3);
            }
            scaled += matrix->group;
        }
        run.depth = MIN(longest, depth - done);
        run.ahead = ahead_of(elements_bytes(element, done), PANEL_AHEAD, run.panel_bytes, to_next);
#if HAS_DIGITS
        if (element == E2M1 && run.depth == 16) multiply_digits(element, 16, rows, &run, x, totals);
        else if (element == INT4 && run.depth == 64)
            multiply_digits(element, 64, rows, &run, x, totals);
        else if (element != E4M3) multiply_digits(element, 32, rows, &run, x, totals);
        else
#endif
        multiply_floats(element, rows, &run, x, totals);
        run.panels += elements_bytes(element, run.depth);
    }
}

// Takes rows from `prepare_scaled_row`. `next` is the group to prefetch, or NULL.
static __attribute__((noinline)) void multiply_scaled(const Matrix *matrix, const char *group,
                                                      const float *x, int rows, const char *next,
                                                      float totals[][GROUP_COLUMNS]) {
    memset(totals, 0, rows * sizeof *totals);
    if (matrix->type == E4M3) multiply_runs(E4M3, rows, matrix, group, x, next, totals);
    else if (matrix->type == E2M1) multiply_runs(E2M1, rows, matrix, group, x, next, totals);
    else multiply_runs(INT4, rows, matrix, group, x, next, totals);
    float unit = matrix->type == E4M3 ? E4M3_UNIT : matrix->type == E2M1 ? E2M1_UNIT : 1;
    if (matrix->scale_type == E4M3) unit *= E4M3_UNIT;
    for (int column = 0; column < GROUP_COLUMNS; column += LANES) {
        vec factor = splat(1 / unit);
        if (matrix->has_column_scales) factor *= load((const float *)group + column);
        for (int r = 0; r < rows; r++) store(totals[r] + column, load(totals[r] + column) * factor);
    }
}
