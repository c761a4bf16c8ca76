// Sampling by exponential race (equivalent to Gumbel-max): a hash of the key and the token id gives
// each token an Exp(1) time, and the highest probability / time wins. It needs no RNG state.
#pragma once
#include "panel.h"

INLINE uint32_t hash32(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The sum of the weights that are at least `cutoff`, or with `counting`, their number.
INLINE float mass_above(const float *weights, int count, float cutoff, int counting) {
    vec sums[4] = {0};
    for (int i = 0; i < count; i += 4 * LANES)
        for (int j = 0; j < 4; j++) {
            vec weight = load_some(weights + i + j * LANES, count - i - j * LANES, -1);
            sums[j] += choose(weight >= cutoff, counting ? splat(1) : weight, (vec){0});
        }
    return sum_lanes(sums[0] + sums[1] + sums[2] + sums[3]);
}

// Bisects for the highest cutoff that keeps `wanted` mass. Positive floats sort like their bits.
INLINE float cutoff_for(const float *weights, int count, float wanted, int counting) {
    uint32_t low = 0, high = bits_of(1.0f);
    while (low < high) {
        uint32_t middle = (low + high + 1) / 2;
        if (mass_above(weights, count, float_of(middle), counting) >= wanted) low = middle;
        else high = middle - 1;
    }
    return float_of(low);
}

// The `k`th largest weight. Only the `k` chunks with the highest maxima can contain it.
static float top_k_cutoff(const float *weights, int count, int k) {
    enum { CHUNK = 64 };
    const int chunks = CEIL_DIV(count, CHUNK);
    float maxima[chunks], kept[count];
    for (int s = 0; s < chunks; s++)
        maxima[s] = max_of(weights + s * CHUNK, MIN(CHUNK, count - s * CHUNK));
    const float least = cutoff_for(maxima, chunks, k, 1);
    int length = 0;
    for (int s = 0; s < chunks; s++) {
        const int taken = maxima[s] >= least ? MIN(CHUNK, count - s * CHUNK) : 0;
        if (taken) memcpy(kept + length, weights + s * CHUNK, taken * sizeof *kept);
        length += taken;
    }
    return cutoff_for(kept, length, k, 1);
}

static int exponential_race(const float *weights, int count, float cutoff, const uint32_t key[2]) {
    enum { CHUNK = 64 };
    int winner = 0;
    float best = 0;  // the highest weight / time so far
    for (int base = 0; base < count; base += CHUNK) {
        const int length = MIN(CHUNK, count - base);
        float uniform[CHUNK];
        int may_win = 0;
        for (int i = 0; i < length; i++) {
            uint32_t hash = hash32(hash32((base + i) ^ key[0]) + key[1]);
            uniform[i] = ((int32_t)(hash >> 9) + 0.5f) * 0x1p-23f;
            // -log(1 - u) >= u, which rules out most tokens without a logarithm.
            may_win |= (weights[base + i] >= cutoff) & (weights[base + i] > best * uniform[i]);
        }
        for (int i = 0; may_win && i < length; i++) {
            if (weights[base + i] < cutoff || weights[base + i] <= best * uniform[i]) continue;
            float ratio = weights[base + i] / -log1pf(-uniform[i]);
            if (ratio > best) best = ratio, winner = base + i;
        }
    }
    return winner;
}

// The index of the first element that equals `value`, which must be the maximum.
static int argmax(const float *x, int count, float value) {
    enum { CHUNK = 256 };
    int index = 0;
    while (index + CHUNK < count && max_of(x + index, CHUNK) != value) index += CHUNK;
    while (index < count - 1 && x[index] != value) index++;
    return index;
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
    const SampleParams *params = (const SampleParams *)op->weight + row;
    const int count = op->inputs;
    float *x = op->x + (size_t)row * count;
    int32_t *token = (int32_t *)op->out + row;
    if (params->mask) apply_mask(x, count, params->mask);
    const float max = max_of(x, count);
    if (params->temperature == 0) {
        *token = argmax(x, count, max);
        return;
    }
    for (int i = 0; i < count; i += LANES) {
        vec logits = load_some(x + i, count - i, 0);
        store_some(x + i, count - i, exp_negative((logits - max) / params->temperature));
    }
    float cutoff = params->top_k > 0 ? top_k_cutoff(x, count, params->top_k) : 0;
    if (params->top_p < 1)
        cutoff = fmaxf(cutoff,
                       cutoff_for(x, count, params->top_p * mass_above(x, count, cutoff, 0), 0));
    *token = exponential_race(x, count, fmaxf(cutoff, params->min_p), params->key);
}
