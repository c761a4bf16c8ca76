// Panels: the layout in which weights, keys and values are stored.
//
// A panel is 16 columns (outputs) of a matrix, stored as [depth][16]; depth is the matmul's K axis.
// In bfloat16, two depths share a 32-bit lane, [depth / 2][16][2], so widening is one shift or mask
// and AVX-512 BF16 needs no shuffle. In INT4, eight depths share a lane, lowest nibble first and in
// two's complement, and the scales are a separate panel: [depth / 32][16]. In INT8, every 64 depths
// are 16 float32 scales and then [16][16][4] bytes. A lane holds its four depths in the order 0, 2,
// 1, 3, so that shifts yield two pairs of neighbours.
//
// These INT4 panels serve only experts in Kimi's format. `scaled.h` has all other `Scaled` matrices.
#pragma once
#include "ops.h"
#include "vector.h"

#define PANEL 16
#define INT4_GROUP 32
#define INT8_GROUP 64

INLINE size_t element_bytes(int type) { return type == FLOAT32 ? 4 : 2; }

INLINE size_t panel_bytes(int type, int depth) {
    if (type == INT4) return (size_t)depth * PANEL / 2;
    if (type == INT8) return (size_t)CEIL_DIV(depth, INT8_GROUP) * (INT8_GROUP + 4) * PANEL;
    return (size_t)(depth + depth % 2) * PANEL * element_bytes(type);
}

INLINE size_t panel_index(int type, int k, int column) {
    if (type == BFLOAT16) return (size_t)(k / 2) * 2 * PANEL + column * 2 + k % 2;
    return (size_t)k * PANEL + column;
}

// Columns [part * LANES, (part + 1) * LANES) of depth `odd` in the pair of depths at `pair`.
INLINE vec load_columns(int type, const char *pair, int odd, int part) {
    if (type == FLOAT32) return load((const float *)pair + odd * PANEL + part * LANES);
    if (type == FLOAT16) return load_half(pair + (odd * PANEL + part * LANES) * 2);
    uvec both = ((const uvec *)pair)[part];
    return odd ? (vec)(both & 0xffff0000u) : (vec)(both << 16);
}

// Like `load_columns`, for depth `k` of the eight INT4 depths at `words`, but scaled by 2^28.
INLINE vec load_nibbles(const char *words, int k, int part) {
    uvec top = ((const uvec *)words)[part] << (28 - 4 * k) & 0xf0000000u;
    return __builtin_convertvector((ivec)top, vec);
}

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

// 2^x for a whole number x <= 0.
INLINE float power_of_two(float x) { return x >= -100 ? float_of((uint32_t)(127 + (int)x) << 23) : 0; }

INLINE uint16_t to_bfloat16(float x) {
    uint32_t bits = bits_of(x);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to nearest even, and saturates instead of overflowing.
INLINE uint16_t to_float16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000;
    float magnitude = MIN(fabsf(x), 65504.0f);
    if (magnitude < 0x1p-14f) return sign | (bits_of(magnitude + 0.5f) & 0x7ff);
    uint32_t bits = bits_of(magnitude) - (112u << 23);
    return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

INLINE float panel_get(int type, const char *panel, int k, int column) {
    if (type == INT8) {
        const char *group = panel + k / INT8_GROUP * panel_bytes(INT8, INT8_GROUP);
        const int lane = (1 + k % INT8_GROUP / 4) * PANEL + column;
        return ((const int8_t *)group)[lane * 4 + k % 2 * 2 + k / 2 % 2] * ((const float *)group)[column];
    }
    size_t index = panel_index(type, k, column);
    if (type == FLOAT32) return ((const float *)panel)[index];
    uint32_t bits = ((const uint16_t *)panel)[index];
    if (type == BFLOAT16) return float_of(bits << 16);
    return float_of((bits & 0x7fff) << 13 | (bits & 0x8000) << 16) * 0x1p112f;
}

INLINE void panel_set(int type, char *panel, int k, int column, float x) {
    size_t index = panel_index(type, k, column);
    if (type == FLOAT32) ((float *)panel)[index] = x;
    else ((uint16_t *)panel)[index] = type == BFLOAT16 ? to_bfloat16(x) : to_float16(x);
}
