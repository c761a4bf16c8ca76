// Sampling as a race: each token draws an exponential time from a hash of the key and its id,
// and the lowest time divided by probability wins. It needs no sort and no random state.
#pragma once
#include "panel.h"

INLINE uint32_t scramble(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The sum of the weights that reach `floor`, or with `counting`, how many they are.
INLINE float mass_above(const float *weights, int count, float floor, int counting) {
    vec sums[4] = {0};
    for (int i = 0; i < count; i += 4 * LANES)
        for (int j = 0; j < 4; j++) {
            vec weight = load_some(weights + i + j * LANES, count - i - j * LANES, -1);
            sums[j] += choose(weight >= floor, counting ? splat(1) : weight, (vec){0});
        }
    return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

// The highest floor that leaves `wanted` mass. Positive floats are ordered as their bits are.
INLINE float floor_for(const float *weights, int count, float wanted, int counting) {
    uint32_t low = 0, high = bits_of(1.0f);
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (mass_above(weights, count, float_of(middle), counting) >= wanted) low = middle;
        else high = middle - 1;
    }
    return float_of(low);
}

// The `k`th largest weight. Only the stretches with the `k` highest peaks can hold it.
static float floor_of_top(const float *weights, int count, int k) {
    enum { STRETCH = 64 };
    const int stretches = CEIL_DIV(count, STRETCH);
    float peaks[stretches], kept[count];
    for (int s = 0; s < stretches; s++)
        peaks[s] = max_of(weights + s * STRETCH, MIN(STRETCH, count - s * STRETCH));
    const float least = floor_for(peaks, stretches, k, 1);
    int length = 0;
    for (int s = 0; s < stretches; s++) {
        const int taken = peaks[s] >= least ? MIN(STRETCH, count - s * STRETCH) : 0;
        if (taken) memcpy(kept + length, weights + s * STRETCH, taken * sizeof *kept);
        length += taken;
    }
    return floor_for(kept, length, k, 1);
}

static int race(const float *weights, int count, float floor, const uint32_t key[2]) {
    enum { STRETCH = 64 };
    int winner = 0;
    float best = 0;  // the highest weight / time so far
    for (int base = 0; base < count; base += STRETCH) {
        const int length = MIN(STRETCH, count - base);
        float uniform[STRETCH];
        int hopeful = 0;
        for (int i = 0; i < length; i++) {
            uint32_t hash = scramble(scramble((base + i) ^ key[0]) + key[1]);
            uniform[i] = ((int32_t)(hash >> 9) + 0.5f) * 0x1p-23f;
            // A time is never below its uniform draw, which rules most out with no logarithm.
            hopeful |= (weights[base + i] >= floor) & (weights[base + i] > best * uniform[i]);
        }
        for (int i = 0; hopeful && i < length; i++) {
            if (weights[base + i] < floor || weights[base + i] <= best * uniform[i]) continue;
            float speed = weights[base + i] / -log1pf(-uniform[i]);
            if (speed > best) best = speed, winner = base + i;
        }
    }
    return winner;
}

// The first place of the largest value.
static int find(const float *x, int count, float value) {
    enum { STRETCH = 256 };
    int place = 0;
    while (place + STRETCH < count && max_of(x + place, STRETCH) != value) place += STRETCH;
    while (place < count - 1 && x[place] != value) place++;
    return place;
}

static void apply_mask(float *x, int count, const uint32_t *mask) {
    uvec bits;
    for (int i = 0; i < LANES; i++) bits[i] = 1u << i;
    for (int i = 0; i < count; i += LANES) {
        const ivec allowed = (bits & mask[i / 32] >> i % 32) != 0;
        store_some(x + i, count - i, choose(allowed, load_some(x + i, count - i, 0), splat(-INFINITY)));
    }
}

// Overwrites the row's logits.
static void sample_row(const Op *op, int row) {
    const Draw *draw = (const Draw *)op->weight + row;
    const int count = op->inputs;
    float *x = op->x + (size_t)row * count;
    int32_t *token = (int32_t *)op->out + row;
    if (draw->mask) apply_mask(x, count, draw->mask);
    const float peak = max_of(x, count);
    if (draw->temperature == 0) {
        *token = find(x, count, peak);
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        vec logits = load_some(x + i, count - i, 0);
        store_some(x + i, count - i, exp_negative((logits - peak) / draw->temperature));
    }
    float floor = draw->top_k > 0 ? floor_of_top(x, count, draw->top_k) : 0;
    if (draw->top_p < 1)
        floor = fmaxf(floor, floor_for(x, count, draw->top_p * mass_above(x, count, floor, 0), 0));
    *token = race(x, count, fmaxf(floor, draw->min_p), draw->key);
}
