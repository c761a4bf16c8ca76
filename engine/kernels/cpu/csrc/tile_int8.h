// The micro-kernel for INT8 weights. Activations are quantized to 16-bit integers, whose error is
// far below that of the weights, and each group of INT8_GROUP depths is summed exactly.
#pragma once
#include "tile.h"

typedef int16_t svec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

// Adds to each 32-bit lane the dot product of the two 16-bit halves of `a` and `b`.
INLINE ivec dot_halves(ivec sum, ivec a, ivec b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // the intrinsic makes GCC copy sums
    return sum;
#elif LANES == 16 && defined(__AVX512BW__)
    return sum + (ivec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif LANES == 8 && defined(__AVX2__)
    // With intrinsics, GCC reorders the integer additions, and spills most of the sums.
    ivec products;
    __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                     : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
    return sum;
#else
    return sum + ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16) + (a >> 16) * (b >> 16);
#endif
}

// Quantizes a row to 16-bit integers, padded to whole groups, and returns its scale.
INLINE float quantize_row(const float *x, int depth, uint32_t *pairs) {
    typedef int16_t halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
    vec largest = splat(1e-30f);
    for (int k = 0; k < depth; k += LANES)
        largest = larger(largest, (vec)((uvec)load_some(x + k, depth - k, 0) & 0x7fffffff));
    const float scale = max_lanes(largest) / INT16_MAX, inverse = 1 / scale;
    for (int k = 0; k < CEIL_DIV(depth, INT8_GROUP) * INT8_GROUP; k += LANES) {
        const vec rounded = load_some(x + k, depth - k, 0) * inverse + ROUNDER;
        *(halves *)(pairs + k / 2) = __builtin_convertvector((ivec)rounded, halves);
    }
    return scale;
}

INLINE void multiply_bytes(int rows, int count, int first, const Tile *tile) {
    const int width = count * PARTS;
    const size_t x_stride = tile->x_stride, pace = tile->pace;
    size_t ahead = tile->ahead[0];
    const uint32_t *x = tile->x;
    const char *panels[GROUP];
    vec totals[TILE_ROWS][GROUP * PARTS];
    UNROLL for (int p = 0; p < count; p++) panels[p] = tile->panels[0][first + p];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < width; v++) totals[r][v] = (vec){0};
    for (size_t group = 0, end = panel_bytes(INT8, tile->depth); group < end;
         group += panel_bytes(INT8, INT8_GROUP)) {
        ivec sums[TILE_ROWS][GROUP * PARTS];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < width; v++) sums[r][v] = (ivec){0};
        prefetch(rows, tile, panels, count, &ahead, pace);
        _Pragma("GCC unroll 1")
        for (int line = 1; line <= INT8_GROUP / 4; line++, x += 2) {
            const size_t offset = group + line * 4 * PANEL;
            prefetch(rows, tile, panels, count, &ahead, pace);
            UNROLL for (int high = 0; high < 2; high++) {
                ivec held[GROUP * PARTS];
                UNROLL for (int v = 0; v < width; v++) {
                    const uvec words = ((const uvec *)(panels[v / PARTS] + offset))[v % PARTS];
                    held[v] = (ivec)((svec)(high ? words : words << 8) >> 8);
                }
                UNROLL for (int r = 0; r < rows; r++) {
                    const ivec value = (ivec)(x[r * x_stride + high] + (uvec){0});
                    UNROLL for (int v = 0; v < width; v++)
                        sums[r][v] = dot_halves(sums[r][v], value, held[v]);
                }
                __asm__ volatile("" ::: "memory");  // as in `accumulate`
            }
        }
        UNROLL for (int v = 0; v < width; v++) {
            const vec scales = ((const vec *)(panels[v / PARTS] + group))[v % PARTS];
            UNROLL for (int r = 0; r < rows; r++)
                totals[r][v] =
                    multiply_add(__builtin_convertvector(sums[r][v], vec), scales, totals[r][v]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int v = 0; v < width; v++)
            store(tile->out + r * tile->out_stride + first * PANEL + v * LANES,
                  totals[r][v] * tile->row_scales[r]);
}

INLINE void multiply_rounded(int rows, const Tile *tile) {
    for (int first = 0; first < GROUP; first += panels_at_once(rows))
        multiply_bytes(rows, panels_at_once(rows), first, tile);
}

// Takes a tile of one segment, whose rows come from `quantize_row`.
static __attribute__((noinline)) void multiply_int8(int rows, const Tile *tile) {
    FOR_CONSTANT_ROWS(rows, multiply_rounded, tile);
}
