// Activations as bytes, for the micro-kernels that multiply 4-bit `Scaled` matrices in integers.
// Widening nibbles to float32 takes longer than reading them from memory, and multiplying bytes
// does not.
//
// A run of a row becomes 21-bit integers times a power of two, which adds about as much error as
// summing in float32 would. Each integer is cut into three signed 7-bit digits, and their products
// with the nibbles are summed exactly. So a token's result does not depend on the batch.
#pragma once
#include "scaled.h"

#if (LANES == 8 && defined(__AVX2__)) || defined(__AVX512VNNI__) || defined(EMULATE_VNNI)
#define HAS_DIGITS 1
#define DIGITS 3

typedef int8_t bvec __attribute__((vector_size(LANES * 4)));

// Eight depths take eight words: one for each digit of the even depths, a spare one, and the same
// for the odd depths. A run's first spare words hold these floats.
enum { RUN_SCALE = 3, MINUS_SUM = 7 };

// A nibble's level is unsigned, as the instructions require.
#define E2M1_ZERO 12
#define E2M1_LEVELS 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

// Turns a word for each depth into a word for each digit of four depths.
INLINE vec group_by_digit(bvec digits) {
#ifdef EMULATE_VNNI
    bvec grouped;
    for (int word = 0; word < LANES; word++)
        for (int i = 0; i < 4; i++)
            grouped[word * 4 + i] = digits[(word / 8 * 8 + word / 4 % 2 + 2 * i) * 4 + word % 4];
    return (vec)grouped;
#else
    const __m128i transposed = _mm_setr_epi32(0x0c080400, 0x0d090501, 0x0e0a0602, -1);
#if LANES == 16
    const ivec evens_first = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    const __m512i sorted = _mm512_permutexvar_epi32((__m512i)evens_first, (__m512i)digits);
    return (vec)_mm512_shuffle_epi8(sorted, _mm512_broadcast_i32x4(transposed));
#else
    const ivec evens_first = {0, 2, 4, 6, 1, 3, 5, 7};
    const __m256i sorted = _mm256_permutevar8x32_epi32((__m256i)digits, (__m256i)evens_first);
    return (vec)_mm256_shuffle_epi8(sorted, _mm256_broadcastsi128_si256(transposed));
#endif
#endif
}

INLINE void cut_into_digits(int element, const float *x, int depth, float *to) {
    vec largest = splat(0x1p-100f);
    for (int k = 0; k < depth; k += LANES)  // only exponents, so NaN becomes infinity
        largest = larger(largest, (vec)((uvec)load(x + k) & 0x7f800000));
    const float scale = max_lanes(largest) * 0x1p-19f, inverse = 1 / scale;
    vec sum = {0};
    for (int k = 0; k < depth; k += LANES) {
        const vec rounded = load(x + k) * inverse + ROUNDER;
        sum += rounded - ROUNDER;
        // With 64 added to each digit none is negative, so they are plain bit fields.
        const uvec raised = (uvec)rounded - bits_of(ROUNDER) + (64 << 14 | 64 << 7 | 64);
        const uvec bytes = (raised & 0x7f) | (raised << 1 & 0x7f00) | (raised << 2 & 0xff0000);
        store(to + k, group_by_digit((bvec)bytes - 64));
    }
    to[RUN_SCALE] = scale;
    to[MINUS_SUM] = -sum_lanes(sum) * scale * (element == E2M1 ? E2M1_ZERO : 1);  // INT4's zeros vary
}
#else
#define HAS_DIGITS 0
#endif
