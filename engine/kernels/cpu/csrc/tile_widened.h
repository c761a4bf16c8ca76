// The micro-kernel that multiplies float32 rows by a run of a `Scaled` matrix, widened to float32.
//
// One or two rows widen elements as they go, and more rows share a widened copy of the run. Either
// way products are summed in depth order, so a token's result does not depend on the batch.
#pragma once
#include "scaled.h"

// AVX2 converts float16 on units that a tile leaves idle, and its only elements here are E4M3.
#if LANES == 8 && defined(__AVX2__)
#define WIDENED FLOAT16
#else
#define WIDENED FLOAT32
#endif

// Depth `k` of a line of nibbles, or of the four float16 depths that a line of E4M3 has become.
INLINE vec element_columns(int element, const Run *run, const char *line, int k, int column) {
    const int part = column % PANEL / LANES;
    if (element == E4M3) return load_columns(FLOAT16, line + k / 2 * LINE, k % 2, part);
    const uvec words = ((const uvec *)line)[part] >> 4 * k;
    if (element == E2M1) return widen_e2m1(words);
    return widen_nibbles(words) - load(run->zeros + column);
}

INLINE void widen_e4m3_line(const char *line, char *halves) {
    widen_e4m3(line, halves);
    widen_e4m3(line + LINE / 2, halves + LINE);
}

// Goes through `count` panels of the run. It adds their products with `rows` rows to `sums`, or if
// there are no rows, stores them in `widened`. E4M3 becomes float16 a line early, to hide latency.
INLINE void widen_panels(int element, int rows, int first, int count, const Run *run, const float *x,
                         vec sums[][GROUP * PARTS], float *widened) {
    const size_t per_line = element == E4M3 ? 4 : 8, depth = run->depth, apart = run->panel_bytes;
    const char *lines = run->panels + first * apart;
    _Alignas(LINE) char buffer[LONGEST_RUN / 4 + 1][GROUP][2 * LINE];
    char (*halves)[GROUP][2 * LINE] = buffer;
    UNROLL for (int p = 0; p < count; p++)
        if (element == E4M3) widen_e4m3_line(lines + p * apart, halves[0][p]);
    _Pragma("GCC unroll 1")
    for (size_t done = 0; done < depth; done += per_line, lines += LINE, halves++, x += per_line) {
        // After the last line comes one that is never used, and may not exist.
        const char *following = done + per_line < depth ? lines + LINE : lines;
        UNROLL for (int k = 0; k < per_line; k++) {
            if (k < count) __builtin_prefetch(lines + k * apart + run->ahead, 0, 2);
            if (k < count && element == E4M3) widen_e4m3_line(following + k * apart, halves[1][k]);
            UNROLL for (int v = 0; v < count * PARTS; v++) {
                const int p = v / PARTS, column = first * PANEL + v * LANES;
                const char *line = element == E4M3 ? halves[0][p] : lines + p * apart;
                const vec columns = element_columns(element, run, line, k, column);
                const size_t at = (p * LONGEST_RUN + done + k) * PANEL + column % PANEL;
                if (!rows) store(widened + at, columns);
                UNROLL for (int r = 0; r < rows; r++)
                    sums[r][v] = add_product(sums[r][v], splat(x[r * depth + k]), columns);
            }
            __asm__ volatile("" ::: "memory");  // as in `accumulate`
        }
    }
}

// `element` is WIDENED if the run has been widened already.
INLINE void multiply_widening(int rows, int element, const Run *run, const float *x,
                              const char *widened, float totals[][GROUP_COLUMNS]) {
    // On AVX2, three rows of two panels would spill.
    const int count = LANES == 8 && rows == 3 ? 1 : panels_at_once(rows), width = count * PARTS;
    _Pragma("GCC unroll 1")
    for (int first = 0; first < GROUP; first += count) {
        vec sums[TILE_ROWS][GROUP * PARTS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++) sums[r][v] = (vec){0};
        if (element != WIDENED) {
            widen_panels(element, rows, first, count, run, x, sums, NULL);
        } else {
            const size_t depth = run->depth;
            const char *panels[GROUP];
            UNROLL for (int p = 0; p < count; p++)
                panels[p] = widened + (first + p) * panel_bytes(WIDENED, LONGEST_RUN);
            _Pragma("GCC unroll 2")
            for (size_t k = 0; k < depth; k++)
                accumulate(WIDENED, rows, width, sums, x + k, depth, panels,
                           k * PANEL * element_bytes(WIDENED), 0, NULL);
        }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++)
                add_to_total(run, sums[r][v], totals[r], first * PANEL + v * LANES);
    }
}

// Takes at least three rows, and so does each of its tiles.
static __attribute__((noinline)) void multiply_widened(int rows, const Run *shared, const float *x,
                                                       const char *widened,
                                                       float totals[][GROUP_COLUMNS]) {
    const Run run = *shared;
    for (int row = 0, count; row < rows; row += count, x += count * run.depth) {
        count = next_tile_rows(rows - row);
        if (TILE_ROWS == 6 && count < 3) __builtin_unreachable();
        FOR_CONSTANT_ROWS(count, multiply_widening, WIDENED, &run, x, widened, totals + row);
    }
}

INLINE void multiply_floats(int element, int rows, const Run *run, const float *x,
                            float totals[][GROUP_COLUMNS]) {
    if (rows == 1) return multiply_widening(1, element, run, x, NULL, totals);
    if (rows == 2) return multiply_widening(2, element, run, x, NULL, totals);
    _Alignas(LINE) char widened[GROUP][LONGEST_RUN * PANEL * (WIDENED == FLOAT16 ? 2 : 4)];
    if (WIDENED == FLOAT32) widen_panels(element, 0, 0, GROUP, run, NULL, NULL, (float *)widened);
    for (size_t at = 0; WIDENED == FLOAT16 && at < elements_bytes(E4M3, run->depth); at += LINE)
        UNROLL for (int p = 0; p < GROUP; p++) {
            const char *line = run->panels + p * run->panel_bytes + at;
            __builtin_prefetch(line + run->ahead, 0, 2);
            widen_e4m3_line(line, widened[p] + 2 * at);
        }
    const Run copy = *run;  // so that the caller's can stay in registers
    multiply_widened(rows, &copy, x, widened[0], totals);
}
