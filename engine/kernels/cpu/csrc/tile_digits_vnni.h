// The micro-kernel of AVX-512 VNNI for 4-bit `Scaled` matrices and rows from `digits.h`.
#pragma once
#include "digits.h"

#if HAS_DIGITS && LANES == 16
// Adds to each lane the dot product of its four unsigned `levels` and the signed bytes at `word`.
INLINE uvec dot_bytes(uvec sum, uvec levels, const float *word) {
#ifdef EMULATE_VNNI
    for (int i = 0; i < 4; i++) sum += (levels >> 8 * i & 0xff) * ((const int8_t *)word)[i];
#else
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(levels), "m"(*word));
#endif
    return sum;
}

// The levels of the low nibble of each byte.
INLINE uvec levels_of(int element, uvec bytes) {
    const bvec e2m1 = {E2M1_LEVELS, E2M1_LEVELS, E2M1_LEVELS, E2M1_LEVELS};
    bvec nibbles = (bvec)(bytes & 0x0f0f0f0f);
    if (element == INT4) return (uvec)nibbles;
#ifdef EMULATE_VNNI
    for (int i = 0; i < LANES * 4; i++) nibbles[i] = e2m1[nibbles[i]];
    return (uvec)nibbles;
#else
    return (uvec)_mm512_shuffle_epi8((__m512i)e2m1, (__m512i)nibbles);
#endif
}

// A panel's levels stay in registers while every row is multiplied by them.
INLINE void multiply_digits(int element, int depth, int rows, const Run *run, const float *x,
                            float totals[][GROUP_COLUMNS]) {
    UNROLL for (int p = 0; p < GROUP; p++) {
        uvec levels[LONGEST_RUN / 4];  // for each line, its even depths and then its odd ones
        UNROLL for (int line = 0; line < depth / 8; line++) {
            const char *from = run->panels + p * run->panel_bytes + line * LINE;
            __builtin_prefetch(from + run->ahead, 0, 3);
            levels[2 * line] = levels_of(element, *(const uvec *)from);
            levels[2 * line + 1] = levels_of(element, *(const uvec *)from >> 4);
        }
        for (int r = 0; r < rows; r++) {
            const float *row = x + r * depth;
            uvec sums[DIGITS] = {0};
            UNROLL for (int step = 0; step < depth / 4; step++)
                UNROLL for (int digit = 0; digit < DIGITS; digit++)
                    sums[digit] = dot_bytes(sums[digit], levels[step], row + step * 4 + digit);
            const ivec whole = (ivec)(sums[0] + (sums[1] << 7) + (sums[2] << 14));
            vec offset = splat(row[MINUS_SUM]);
            if (element == INT4) offset *= load(run->zeros + p * PANEL);
            const vec sum =
                multiply_add(__builtin_convertvector(whole, vec), splat(row[RUN_SCALE]), offset);
            add_to_total(run, sum, totals[r], p * PANEL);
        }
    }
}
#endif
