// SIMD vectors of the widest kind that the compiler flags allow, and arithmetic on them.
//
// Every fused multiply-add is explicit and the build forbids contraction, so a value's rounding
// never depends on which copy of a loop produced it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the low bits
#define LOG2_E 1.44269504f
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

typedef float vec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const vec *)from; }
INLINE void store(float *to, vec x) { *(vec *)to = x; }
INLINE vec choose(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

// Loads up to `count` values; lanes past them hold `fill`.
INLINE vec load_some(const float *from, int count, float fill) {
    if (count >= LANES) return load(from);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = i < count ? from[i] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, int count, vec x) {
    if (count >= LANES) store(to, x);
    else for (int i = 0; i < count; i++) to[i] = x[i];
}

#if LANES == 16 && defined(__AVX512F__)
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec load_half(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
#elif LANES == 8 && defined(__AVX2__)
INLINE vec multiply_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec load_half(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
#else
typedef uint16_t hvec __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
INLINE vec multiply_add(vec a, vec b, vec c) { return a * b + c; }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec load_half(const void *from) {
    uvec bits = __builtin_convertvector(*(const hvec *)from, uvec);
    vec magnitude = (vec)((bits & 0x7fff) << 13) * 0x1p112f;  // corrects the exponent's bias
    return (vec)((uvec)magnitude | (bits & 0x8000) << 16);
}
#endif

// Lane i of the result is lane i ^ distance.
INLINE vec swap_lanes(vec x, int distance) {
    vec swapped;
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
}

INLINE float sum_lanes(vec x) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_add_ps(x);
#else
    _Pragma("GCC unroll 4") for (int far = LANES / 2; far; far /= 2) x += swap_lanes(x, far);
    return x[0];
#endif
}

INLINE float max_lanes(vec x) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_reduce_max_ps(x);
#else
    _Pragma("GCC unroll 4") for (int far = LANES / 2; far; far /= 2) x = larger(x, swap_lanes(x, far));
    return x[0];
#endif
}

INLINE float max_of(const float *x, int count) {
    vec best = splat(-INFINITY), other = best;
    int i = 0;
    for (; i + 2 * LANES <= count; i += 2 * LANES)
        best = larger(load(x + i), best), other = larger(load(x + i + LANES), other);
    for (; i < count; i += LANES) best = larger(load_some(x + i, count - i, -INFINITY), best);
    return max_lanes(larger(best, other));
}

// 2^x for x <= 0. Exactly 1 at 0, and exactly 0 below -100, which masking relies on.
INLINE vec exp2_negative(vec x) {
    const vec shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
    vec series = multiply_add(rest, splat(1.32647273e-3f), splat(9.67151299e-3f));
    series = multiply_add(series, rest, splat(5.55073358e-2f));
    series = multiply_add(series, rest, splat(2.40222424e-1f));
    series = multiply_add(series, rest, splat(6.93147004e-1f));
    series = multiply_add(series, rest, splat(1.0f));
    return (vec)((ivec)((uvec)series + ((uvec)shifted << 23)) & (x >= -100.0f));
}

// e^x for x <= 0. Exactly 1 at 0, and exactly 0 below -80.
INLINE vec exp_negative(vec x) {
    vec shifted = multiply_add(x, splat(LOG2_E), splat(ROUNDER));
    vec whole = shifted - ROUNDER;
    vec rest = multiply_add(whole, splat(-0.693359375f), x);
    rest = multiply_add(whole, splat(2.12194440e-4f), rest);
    vec series = multiply_add(rest, splat(1.0f / 720), splat(1.0f / 120));
    series = multiply_add(series, rest, splat(1.0f / 24));
    series = multiply_add(series, rest, splat(1.0f / 6));
    series = multiply_add(series, rest, splat(0.5f));
    series = multiply_add(series, rest, splat(1.0f));
    series = multiply_add(series, rest, splat(1.0f));
    return (vec)((ivec)((uvec)series + ((uvec)shifted << 23)) & (x >= -80.0f));
}

INLINE vec silu(vec x) {
    vec small = exp_negative((vec)((uvec)x | 0x80000000u));
    return choose(x < 0.0f, x * small, x) / (small + 1.0f);
}

INLINE vec sigmoid(vec x) {
    vec small = exp_negative((vec)((uvec)x | 0x80000000u));
    return choose(x < 0.0f, small, splat(1)) / (small + 1.0f);
}
