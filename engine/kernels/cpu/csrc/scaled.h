// The layout of `Scaled` matrices (4-bit and FP8), and how their bytes become float32.
//
// A group of 64 columns is its headers and then four panels of elements, which are read side by
// side because memory serves several streams faster than one. A header has the 64 columns' scales
// for `Matrix.group` depths, and then their zero points if there are any. In NVFP4, a float32 scale
// for each column comes before the headers.
//
// In a 4-bit panel, eight depths share a 32-bit lane, lowest nibble first. In an E4M3 panel, two
// depths share a 16-bit lane. Scales are a panel too, whose depth k is columns 16k to 16k + 15.
// E8M0 scales and zero points have all four depths in one 32-bit lane.
#pragma once
#include "tile.h"

#define LINE 64
#define LONGEST_RUN 64
// Elements and scales are widened to multiples of their values, which the totals make up for.
#define E4M3_UNIT 0x1p-8f
#define E2M1_UNIT 2

// Some consecutive depths of a group, which have the same scales.
typedef struct {
    const char *panels;  // where the run begins in the first panel
    size_t panel_bytes;
    ptrdiff_t ahead;  // from each line to the one to prefetch
    const float *scales, *zeros;  // for each column; only INT4 has zeros
    int depth;
} Run;

INLINE size_t elements_bytes(int element, int depth) {
    return (size_t)depth * PANEL / (element == E4M3 ? 1 : 2);
}

INLINE size_t scales_bytes(int type) {
    return type == E4M3 || type == E8M0 ? GROUP_COLUMNS : panel_bytes(type, GROUP);
}

INLINE size_t header_bytes(const Matrix *matrix) {
    return scales_bytes(matrix->scale_type) + matrix->has_zeros * GROUP_COLUMNS;
}

INLINE size_t column_scales_bytes(const Matrix *matrix) {
    return matrix->has_column_scales * scales_bytes(FLOAT32);
}

INLINE size_t scaled_group_bytes(const Matrix *matrix) {
    return column_scales_bytes(matrix) +
           CEIL_DIV(matrix->depth, matrix->group) * header_bytes(matrix) +
           GROUP * elements_bytes(matrix->type, matrix->depth);
}

// Turns two depths of an E4M3 panel into two of a float16 panel. Going straight to float32 would
// be as cheap, but E4M3's subnormals would stay subnormal, which is very slow on Intel's CPUs.
INLINE void widen_e4m3(const char *pair, char halves[LINE]) {
    typedef int16_t lanes __attribute__((vector_size(MIN(LANES, 8) * 4), aligned(2), may_alias));
    UNROLL for (int at = 0; at < LINE / 2; at += sizeof(lanes)) {
        // Shifting right makes room for float16's fifth exponent bit, and the mask clears it.
        const lanes both = *(const lanes *)(pair + at);
#if LANES >= 8 && defined(__AVX2__)
        const lanes even = (lanes)_mm256_maddubs_epi16(_mm256_set1_epi16(128), (__m256i)both);
#else
        const lanes even = both << 8 >> 1;
#endif
        *(lanes *)(halves + at) = even & (int16_t)0xbf80;
        *(lanes *)(halves + LINE / 2 + at) = both >> 1 & (int16_t)0xbf80;
    }
    // Converting from memory is twice as fast as from registers.
    __asm__("" : "+m"(*(char (*)[LINE])halves));
}

// The lowest nibbles of `words`.
INLINE vec widen_nibbles(uvec words) {
#if LANES == 16 && defined(__AVX512F__)
    const vec values = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return _mm512_permutexvar_ps((__m512i)words, values);  // replaces a mask and a conversion
#else
    return __builtin_convertvector((ivec)(words & 15), vec);
#endif
}

// The E2M1 values, times E2M1_UNIT, of the lowest nibbles of `words`.
INLINE vec widen_e2m1(uvec words) {
#if LANES == 16 && defined(__AVX512F__)
    const vec values = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return _mm512_permutexvar_ps((__m512i)words, values);
#else
    const ivec index = (ivec)(words & 7);
    const ivec magnitude = index + ((index - 4) & (index > 4)) + (2 & (index == 7));
    return (vec)((uvec)__builtin_convertvector(magnitude, vec) | (words & 8) << 28);
#endif
}

// The type INT4 stands for zero points.
INLINE void widen_header_of(int type, const char *from, float *to) {
    _Alignas(LINE) char halves[2][LINE];
    UNROLL for (int pair = 0; pair < 2; pair++)
        if (type == E4M3) widen_e4m3(from + pair * 2 * PANEL, halves[pair]);
    UNROLL for (int k = 0; k < GROUP; k++)
        UNROLL for (int part = 0; part < PARTS; part++) {
            const uvec bytes = ((const uvec *)from)[part];
            const uvec exponents = k < 3 ? bytes << (23 - 8 * k) : bytes >> 1;
            vec values;
            if (type == INT4) values = __builtin_convertvector((ivec)(bytes >> 8 * k & 0xff), vec);
            else if (type == E8M0) values = (vec)(exponents & 0xffu << 23);
            else if (type == E4M3) values = load_columns(FLOAT16, halves[k / 2], k % 2, part);
            else values = load_columns(type, from + k / 2 * panel_bytes(type, 2), k % 2, part);
            store(to + k * PANEL + part * LANES, values);
        }
}

INLINE void widen_scales(int type, const char *from, float *to) {
    if (type == E4M3) widen_header_of(E4M3, from, to);
    else if (type == E8M0) widen_header_of(E8M0, from, to);
    else if (type == BFLOAT16) widen_header_of(BFLOAT16, from, to);
    else if (type == FLOAT16) widen_header_of(FLOAT16, from, to);
    else widen_header_of(FLOAT32, from, to);
}

INLINE void add_to_total(const Run *run, vec sum, float *totals, int column) {
    store(totals + column, multiply_add(sum, load(run->scales + column), load(totals + column)));
}
