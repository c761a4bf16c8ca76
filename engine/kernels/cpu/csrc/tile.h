// The matmul micro-kernel: a tile of a few float32 rows times up to four panels.
//
// Each output is accumulated by multiply-adds in depth order, whatever the tile's shape. A token's
// result therefore does not depend on the other tokens in the batch.
#pragma once
#include "panel.h"

#define GROUP 4  // panels per tile
#define GROUP_COLUMNS (GROUP * PANEL)
#define PARTS (PANEL / LANES)  // vectors across a panel
#define ACCUMULATORS (LANES == 16 ? 24 : 12)
#define TILE_ROWS (LANES == 4 ? 3 : 6)
#define UNROLL _Pragma("GCC unroll 16")

typedef struct {
    const void *x;  // float32, or for the BF16 and INT8 loops pairs of 16 bits
    size_t x_stride;  // in 32-bit words
    const float *row_scales;  // for INT8, each row's quantization scale
    // The depth may span several segments, as attention's values span blocks: panels[segment].
    const char *(*panels)[GROUP];
    int panel_count, depth, segment_depth;
    const char *const *scales;  // for INT4, a panel of scales for each of `panels[0]`
    int scale_type;
    // In each segment, prefetching begins `ahead[segment]` bytes from the start of each panel, and
    // advances `pace` bytes for every 64 that are read. At offset `jump_at` it goes to `jump_to`.
    const ptrdiff_t *ahead;
    int pace;
    ptrdiff_t jump_at, jump_to;
    float *out;  // GROUP_COLUMNS of each row may be written
    size_t out_stride;
} Tile;

// The rows of the next tile. Tiles of equal size are faster than full tiles and a small remainder.
INLINE int next_tile_rows(int remaining) {
    return CEIL_DIV(remaining, CEIL_DIV(remaining, TILE_ROWS));
}

// A tile of few rows is memory-bound and uses prefetched data soon, so it prefetches into L1. A
// full tile is compute-bound and prefetches far ahead, which only L2 can hold.
INLINE void prefetch(int rows, const Tile *tile, const char *const *panels, int count,
                     size_t *ahead, size_t pace) {
    UNROLL for (int p = 0; p < count; p++)
        if (rows < TILE_ROWS) __builtin_prefetch(panels[p] + *ahead, 0, 3);
        else __builtin_prefetch(panels[p] + *ahead, 0, 2);
    *ahead += pace;
    if (rows < TILE_ROWS && *ahead == tile->jump_at) *ahead = tile->jump_to;
}

INLINE vec add_product(vec sum, vec a, vec b) {
#if LANES == 8 && defined(__AVX2__)
    // A tile uses all 16 registers. With the intrinsic, the compiler shuffles sums and spills one.
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return multiply_add(a, b, sum);
#endif
}

INLINE vec columns_at(int type, const char *const *panels, size_t offset, int k, int v,
                      const vec *scales) {
    const char *from = panels[v / PARTS] + offset;
    if (type == INT4) return load_nibbles(from, k, v % PARTS) * scales[v];
    return load_columns(type, from, k, v % PARTS);
}

// Adds depth `k`, of the depths that are packed together at `offset`, to the sums.
INLINE void accumulate(int type, int rows, int width, vec sums[][GROUP * PARTS], const float *x,
                       size_t x_stride, const char *const *panels, size_t offset, int k,
                       const vec *scales) {
    vec held[TILE_ROWS > GROUP * PARTS ? TILE_ROWS : GROUP * PARTS];
    // Registers are scarce, so the smaller operand stays in them and the other is reloaded.
    if (rows < width) {
        UNROLL for (int r = 0; r < rows; r++) held[r] = splat(x[r * x_stride + k]);
        UNROLL for (int v = 0; v < width; v++) {
            vec columns = columns_at(type, panels, offset, k, v, scales);
            UNROLL for (int r = 0; r < rows; r++)
                sums[r][v] = add_product(sums[r][v], held[r], columns);
        }
    } else {
        UNROLL for (int v = 0; v < width; v++)
            held[v] = columns_at(type, panels, offset, k, v, scales);
        UNROLL for (int r = 0; r < rows; r++) {
            vec value = splat(x[r * x_stride + k]);
            UNROLL for (int v = 0; v < width; v++)
                sums[r][v] = add_product(sums[r][v], value, held[v]);
        }
    }
    // Without this the compiler keeps a pair's loads for its second depth, and spills sums.
    __asm__ volatile("" ::: "memory");
}

INLINE void sum_floats(int type, int rows, int count, int first, const Tile *tile,
                       vec sums[][GROUP * PARTS]) {
    const int width = count * PARTS;
    const size_t pair_bytes = panel_bytes(type, 2), x_stride = tile->x_stride;
    const size_t pace = tile->pace * pair_bytes / 64;
    const float *x = tile->x;
    for (int segment = 0, left = tile->depth; left > 0; segment++, left -= tile->segment_depth) {
        const int depth = MIN(left, tile->segment_depth);
        const char *panels[GROUP];
        UNROLL for (int p = 0; p < count; p++) panels[p] = tile->panels[segment][first + p];
        size_t offset = 0, ahead = tile->ahead[segment];
        for (const size_t end = depth / 2 * pair_bytes; offset < end; offset += pair_bytes, x += 2) {
            prefetch(rows, tile, panels, count, &ahead, pace);
            accumulate(type, rows, width, sums, x, x_stride, panels, offset, 0, NULL);
            accumulate(type, rows, width, sums, x, x_stride, panels, offset, 1, NULL);
        }
        if (depth % 2) accumulate(type, rows, width, sums, x, x_stride, panels, offset, 0, NULL);
    }
}

// INT4 weights are dequantized exactly, in registers, and never exist unpacked in memory.
INLINE void sum_nibbles(int rows, int count, int first, const Tile *tile,
                        vec sums[][GROUP * PARTS]) {
    const int width = count * PARTS, type = tile->scale_type;
    const size_t x_stride = tile->x_stride, pace = tile->pace;
    const float *x = tile->x;
    const char *panels[GROUP];
    UNROLL for (int p = 0; p < count; p++) panels[p] = tile->panels[0][first + p];
    size_t offset = 0, ahead = tile->ahead[0];
    for (int group = 0; group < tile->depth / INT4_GROUP; group++) {
        vec scales[GROUP * PARTS];
        UNROLL for (int v = 0; v < width; v++) {
            const char *pair = tile->scales[first + v / PARTS] + group / 2 * panel_bytes(type, 2);
            scales[v] = load_columns(type, pair, group % 2, v % PARTS) * 0x1p-28f;
        }
        _Pragma("GCC unroll 1")
        for (int word = 0; word < INT4_GROUP / 8; word++, offset += panel_bytes(INT4, 8), x += 8) {
            prefetch(rows, tile, panels, count, &ahead, pace);
            UNROLL for (int k = 0; k < 8; k++)
                accumulate(INT4, rows, width, sums, x, x_stride, panels, offset, k, scales);
        }
    }
}

INLINE void multiply_panels(int type, int rows, int count, int first, const Tile *tile) {
    const int width = count * PARTS;
    vec sums[TILE_ROWS][GROUP * PARTS];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < width; v++) sums[r][v] = (vec){0};
    if (type == INT4) sum_nibbles(rows, count, first, tile, sums);
    else sum_floats(type, rows, count, first, tile, sums);
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < width; v++)
            store(tile->out + r * tile->out_stride + first * PANEL + v * LANES, sums[r][v]);
}

INLINE int panels_at_once(int rows) {
    const int fit = ACCUMULATORS / (rows * PARTS);
    return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

INLINE void multiply_rows(int rows, int type, const Tile *tile) {
    for (int first = 0; first < tile->panel_count; first += panels_at_once(rows))
        multiply_panels(type, rows, panels_at_once(rows), first, tile);
}

// Makes a copy of `function` for each number of rows, so that its sums can stay in registers.
#define FOR_CONSTANT_ROWS(rows, function, ...)                                \
    switch (rows) {                                                           \
    case 1: function(1, __VA_ARGS__); break;                                  \
    case 2: function(2, __VA_ARGS__); break;                                  \
    case 3: function(3, __VA_ARGS__); break;                                  \
    case 4: if (TILE_ROWS >= 4) function(4, __VA_ARGS__); break;              \
    case 5: if (TILE_ROWS >= 5) function(5, __VA_ARGS__); break;              \
    case 6: if (TILE_ROWS >= 6) function(6, __VA_ARGS__); break;              \
    }

INLINE void multiply_typed(int type, int rows, const Tile *tile) {
    FOR_CONSTANT_ROWS(rows, multiply_rows, type, tile);
}

// All GROUP panel pointers must be readable, even those past `panel_count`.
static __attribute__((noinline)) void multiply(int type, int rows, const Tile *tile) {
    if (type == BFLOAT16) multiply_typed(BFLOAT16, rows, tile);
    else if (type == FLOAT16) multiply_typed(FLOAT16, rows, tile);
    else multiply_typed(FLOAT32, rows, tile);
}

static __attribute__((noinline)) void multiply_int4(int rows, const Tile *tile) {
    multiply_typed(INT4, rows, tile);
}
