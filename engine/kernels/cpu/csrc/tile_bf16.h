// The inner loop for AVX-512 BF16, which takes two depths per instruction. It rounds the rows
// to bfloat16 first, and sums in float32.
#pragma once
#include "tile.h"

#ifdef __AVX512BF16__
INLINE vec dot_pairs(vec sum, uvec a, uvec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

INLINE uvec narrow(vec first, vec second) { return (uvec)_mm512_cvtne2ps_pbh(second, first); }
#else
// The same two instructions spelled out, so that any machine can test the code around them.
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

INLINE void multiply_pairs(int rows, const uint32_t *x, size_t x_stride, const Tile *tile) {
    const size_t ahead = tile->prefetch_bytes;
    const uvec *panels[GROUP];
    vec sums[TILE_ROWS][GROUP];
    UNROLL for (int p = 0; p < GROUP; p++) {
        panels[p] = (const uvec *)tile->panels[0][p];
        UNROLL for (int r = 0; r < rows; r++) sums[r][p] = (vec){0};
    }
    for (int pair = 0, pairs = CEIL_DIV(tile->depth, 2); pair < pairs; pair++) {
        UNROLL for (int p = 0; p < GROUP; p++)
            __builtin_prefetch((const char *)&panels[p][pair] + ahead);
        UNROLL for (int r = 0; r < rows; r++) {
            uvec value = x[r * x_stride + pair] + (uvec){0};
            UNROLL for (int p = 0; p < GROUP; p++)
                sums[r][p] = dot_pairs(sums[r][p], value, panels[p][pair]);
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int p = 0; p < GROUP; p++)
            store(tile->out + r * tile->out_stride + p * PANEL, sums[r][p]);
}

// Takes a tile of one segment.
static __attribute__((noinline)) void multiply_bf16(int rows, const Tile *tile) {
    const int depth = tile->depth, stride = CEIL_DIV(depth, 2 * LANES) * LANES;
    uint32_t x[rows * stride];
    for (int r = 0; r < rows; r++) {
        const float *row = tile->x + r * tile->x_stride;
        for (int k = 0; k < depth; k += 2 * LANES)
            *(uvec *)&x[r * stride + k / 2] = narrow(
                load_some(row + k, depth - k, 0), load_some(row + k + LANES, depth - k - LANES, 0));
    }
    switch (rows) {
    case 1: multiply_pairs(1, x, stride, tile); break;
    case 2: multiply_pairs(2, x, stride, tile); break;
    case 3: multiply_pairs(3, x, stride, tile); break;
    case 4: multiply_pairs(4, x, stride, tile); break;
    case 5: multiply_pairs(5, x, stride, tile); break;
    case 6: multiply_pairs(6, x, stride, tile); break;
    }
}
