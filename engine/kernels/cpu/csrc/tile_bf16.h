// The micro-kernel for AVX-512 BF16, which multiplies two depths per instruction. Activations are
// rounded to bfloat16 first, and sums are in float32.
#pragma once
#include "tile.h"

#if defined(__AVX512BF16__) || defined(EMULATE_BF16)
#define HAS_BF16 1
#else
#define HAS_BF16 0
#endif

#ifdef __AVX512BF16__
INLINE vec dot_pairs(vec sum, uvec a, uvec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE uvec narrow(vec first, vec second) { return (uvec)_mm512_cvtne2ps_pbh(second, first); }
#else
// Emulates the two instructions, so that any machine can test the code around them.
INLINE vec dot_pairs(vec sum, uvec a, uvec b) {
    sum += (vec)(a & 0xffff0000u) * (vec)(b & 0xffff0000u);
    return sum + (vec)(a << 16) * (vec)(b << 16);
}

INLINE uvec narrow(vec first, vec second) {
    uint16_t halves[2 * LANES];
    for (int i = 0; i < LANES; i++) {
        halves[i] = to_bfloat16(first[i]);
        halves[LANES + i] = to_bfloat16(second[i]);
    }
    uvec pairs;
    memcpy(&pairs, halves, sizeof pairs);
    return pairs;
}
#endif

// Rounds a row to bfloat16, writing whole vectors. `pairs` may alias `x`.
INLINE void narrow_row(const float *x, int depth, uint32_t *pairs) {
    for (int k = 0; k < depth; k += 2 * LANES)
        *(uvec *)(pairs + k / 2) =
            narrow(load_some(x + k, depth - k, 0), load_some(x + k + LANES, depth - k - LANES, 0));
}

INLINE void add_pairs(int rows, vec sums[][GROUP], const uint32_t *x, size_t x_stride,
                      const char *const *panels, int pair, uint32_t mask) {
    UNROLL for (int r = 0; r < rows; r++) {
        const uvec value = x[r * x_stride] + (uvec){0};
        UNROLL for (int p = 0; p < GROUP; p++)
            sums[r][p] = dot_pairs(sums[r][p], value, ((const uvec *)panels[p])[pair] & mask);
    }
}

INLINE void multiply_pairs(int rows, const Tile *tile) {
    const size_t pace = tile->pace, x_stride = tile->x_stride;
    const uint32_t *x = tile->x;
    vec sums[TILE_ROWS][GROUP];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < GROUP; p++) sums[r][p] = (vec){0};
    for (int segment = 0, left = tile->depth; left > 0; segment++, left -= tile->segment_depth) {
        const int depth = MIN(left, tile->segment_depth);
        const char *panels[GROUP];
        size_t ahead = tile->ahead[segment];
        UNROLL for (int p = 0; p < GROUP; p++) panels[p] = tile->panels[segment][p];
        for (int pair = 0; pair < depth / 2; pair++, x++) {
            prefetch(rows, tile, panels, GROUP, &ahead, pace);
            add_pairs(rows, sums, x, x_stride, panels, pair, ~0u);
        }
        // The depth after the last may never have been written, and zero times NaN is not zero.
        if (depth % 2) add_pairs(rows, sums, x, x_stride, panels, depth / 2, 0xffff);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < GROUP; p++)
            store(tile->out + r * tile->out_stride + p * PANEL, sums[r][p]);
}

static __attribute__((noinline, unused)) void multiply_bf16(int rows, const Tile *tile) {
    FOR_CONSTANT_ROWS(rows, multiply_pairs, tile);
}
