// The layout of `Scaled` matrices (4-bit and FP8), and how their bytes become float32.
//
// A group of 64 columns is one stream of 64-byte lines, in the order in which they are used. In
// NVFP4 it begins with a float32 scale for each column. Then, for every `Matrix.group` depths, come
// the columns' scales, their zero points if there are any, and the elements.
//
// | What | Order |
// | 4-bit elements | A line is two depths, the first in the low nibbles, in quarters |
// | E8M0 scales, zero points | One line, in quarters |
// | E4M3 elements and scales | A line is one depth, in halves |
// | Float scales | A panel of depth 4, whose depth k is columns 16k to 16k + 15 |
//
// In quarters, byte 4c + k of a line is column 16k + c. In halves, byte 2c + k is column 32k + c.
#pragma once
#include "tile.h"

#define LINE 64

// A nibble of value v is looked up as the byte 192 + 8v. As the third byte of an otherwise empty
// word, that is the float32 (192 + 8v) * 2^-133, so one instruction makes a vector of weights.
// The byte's top bit is the exponent's lowest, which keeps the float from being a slow subnormal.
#define ZERO_CODE 192
#define CODE_UNIT 0x1p-130  // the difference between the floats of v and v + 1
// E4M3 is widened as a float16, which has no slow subnormals but a bias that is higher by 8.
#define E4M3_UNIT 0x1p-8f

typedef uint8_t bvec __attribute__((vector_size(LANES * 4), aligned(1), may_alias));

INLINE size_t scales_bytes(int type) {
    return type == E4M3 || type == E8M0 ? LINE : panel_bytes(type, GROUP);
}

INLINE size_t elements_bytes(int element, int depth) {
    return (size_t)depth * LINE / (element == E4M3 ? 1 : 2);
}

INLINE size_t scaled_group_bytes(const Matrix *matrix) {
    const size_t header = scales_bytes(matrix->scale_type) + matrix->has_zeros * LINE;
    return matrix->has_column_scales * panel_bytes(FLOAT32, GROUP) +
           CEIL_DIV(matrix->depth, matrix->group) * header +
           elements_bytes(matrix->type, matrix->depth);
}

// The codes of the nibbles in `n`. INT4's are offset by 8, and E2M1's are a sign and a magnitude.
INLINE bvec codes_of(int element, bvec n) {
    if (element == INT4) return ZERO_CODE - 64 + n * 8;
    const bvec m = n & 7, negative = (bvec)(n > 7);
    const bvec doubled = m + ((m - 4) & (bvec)(m > 4)) + (2 & (bvec)(m == 7));  // 0 to 4, 6, 8, 12
    return ZERO_CODE + ((doubled * 4 ^ negative) - negative);
}

#if LANES == 16 && defined(__AVX512BW__)
#define SHUFFLE_BYTES(from, index) _mm512_shuffle_epi8((__m512i)(from), (__m512i)(index))
#elif LANES == 8 && defined(__AVX2__)
#define SHUFFLE_BYTES(from, index) _mm256_shuffle_epi8((__m256i)(from), (__m256i)(index))
#endif

// The codes of all 16 nibbles, repeated to fill a vector.
INLINE bvec code_table(int element) {
    bvec nibbles;
    _Pragma("GCC unroll 64") for (int i = 0; i < 4 * LANES; i++) nibbles[i] = i % 16;
    return element == INT4 ? codes_of(INT4, nibbles) : codes_of(E2M1, nibbles);
}

INLINE uvec look_up(int element, bvec table, uvec nibbles) {
#ifdef SHUFFLE_BYTES
    return (uvec)SHUFFLE_BYTES(table, nibbles);
#else
    return (uvec)codes_of(element, (bvec)nibbles);
#endif
}

// Moves byte `k` of each word to the third place, and clears the others.
INLINE vec code_float(uvec codes, int k) {
    if (k == 2) return (vec)(codes & 0xff0000);
#if LANES == 8 && defined(__AVX2__)
    // A multiplication, because the shuffle units are the busiest.
    if (k == 3) return (vec)_mm256_maddubs_epi16((__m256i)codes, _mm256_set1_epi32(1 << 24));
#endif
#ifdef SHUFFLE_BYTES
    uvec index;
    UNROLL for (int i = 0; i < LANES; i++) index[i] = 0x80008080 | (i % 4 * 4 + k) << 16;
    return (vec)SHUFFLE_BYTES(codes, index);
#else
    return (vec)((k == 3 ? codes >> 8 : codes << (16 - 8 * k)) & 0xff0000);
#endif
}

// Vector `k` of the four that a vector of E4M3 bytes holds.
INLINE vec e4m3_float(uvec bytes, int k) {
    // The shift makes room for float16's fifth exponent bit, and the mask clears it.
    const uvec halves = (uvec)((svec)(k < 2 ? bytes << 8 : bytes) >> 1) & 0xbf80bf80;
    return load_half((const char *)&halves + k % 2 * 2 * LANES);
}

// A line is PARTS vectors of bytes, and each becomes four vectors of floats, which begin here.
INLINE int first_column(int is_e4m3, int part, int k) {
    return is_e4m3 ? k / 2 * 32 + (2 * part + k % 2) * LANES : k * PANEL + part * LANES;
}

// Widens a scale for each column. E4M3 scales come out multiplied by E4M3_UNIT.
INLINE void widen_scales_of(int type, const char *from, float *to) {
    UNROLL for (int part = 0; part < PARTS; part++)
        UNROLL for (int k = 0; k < 4; k++) {
            const uvec bytes = ((const uvec *)from)[part];
            store(to + first_column(type == E4M3, part, k),
                  type == E4M3   ? e4m3_float(bytes, k)
                  : type == E8M0 ? (vec)((k == 3 ? bytes >> 1 : bytes << (23 - 8 * k)) & 0xffu << 23)
                                 : load_columns(type, from + k / 2 * panel_bytes(type, 2), k % 2, part));
        }
}

INLINE void widen_scales(int type, const char *from, float *to) {
    if (type == E4M3) widen_scales_of(E4M3, from, to);
    else if (type == E8M0) widen_scales_of(E8M0, from, to);
    else if (type == BFLOAT16) widen_scales_of(BFLOAT16, from, to);
    else if (type == FLOAT16) widen_scales_of(FLOAT16, from, to);
    else widen_scales_of(FLOAT32, from, to);
}

INLINE void widen_zeros(const char *from, float *to) {
    UNROLL for (int part = 0; part < PARTS; part++) {
        const uvec codes = (uvec)codes_of(INT4, ((const bvec *)from)[part]);
        UNROLL for (int k = 0; k < 4; k++) store(to + first_column(0, part, k), code_float(codes, k));
    }
}
