// Paged attention, the same code for prefill and decode, and for grouped and latent heads.
//
// Positions are taken in fixed ranges that are merged in order, so a query's result does not
// depend on which other queries share its step.
#pragma once
#include "pages.h"
#include "tile.h"

#define RANGE_BLOCKS 16
#define RANGE (RANGE_BLOCKS * BLOCK_TOKENS)
#define LATENT_TASK_HEADS 16  // all heads share one latent, so threads divide them instead

typedef struct {
    float peak, total;  // the largest score so far, and the sum of e^(score - peak)
} Softmax;

typedef struct {
    const char *keys[RANGE_BLOCKS], *values[RANGE_BLOCKS];
} Range;

INLINE int value_width(const Cache *cache) { return cache->latent ?: cache->head_dim; }

INLINE int task_heads(const Cache *cache) {
    return cache->latent ? LATENT_TASK_HEADS : cache->heads / cache->kv_heads;
}

// Scores of `rows` queries against the first `length` tokens of the range.
static void score(const Cache *cache, const Range *range, int length, const float *queries,
                  int rows, float scores[][RANGE]) {
    const int blocks = CEIL_DIV(length, BLOCK_TOKENS);
    for (int block = 0; block < blocks; block += GROUP) {
        const char *panels[1][GROUP];
        for (int p = 0; p < GROUP; p++) panels[0][p] = range->keys[MIN(block + p, blocks - 1)];
        multiply(cache->type, rows, &(Tile){
            .x = queries, .x_stride = cache->head_dim,
            .panels = panels, .panel_count = MIN(GROUP, blocks - block),
            .depth = cache->head_dim, .segment_depth = cache->head_dim,
            .prefetch_bytes = cache->latent ? 0 : cache->page_bytes,  // the values, wanted next
            .out = &scores[0][block * BLOCK_TOKENS], .out_stride = RANGE,
        });
    }
}

// Turns the first `visible` scores into weights, and the others up to `length` into zeros.
INLINE Softmax weigh(float *scores, int visible, int length) {
    const int padded = CEIL_DIV(length, LANES) * LANES;
    for (int i = visible; i < padded; i++) scores[i] = -INFINITY;
    const float peak = max_of(scores, padded);
    vec total = {0};
    for (int i = 0; i < padded; i += LANES) {
        vec weights = exp_negative(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
    }
    return (Softmax){peak, sum_lanes(total)};
}

// The weighted sums of the values of the first `length` tokens of the range.
static void mix(const Cache *cache, const Range *range, int length, float weights[][RANGE],
                int rows, float *out, int out_stride) {
    const int count = CEIL_DIV(value_width(cache), PANEL);
    const size_t bytes = panel_bytes(cache->type, BLOCK_TOKENS);
    for (int first = 0; first < count; first += GROUP) {
        const char *panels[RANGE_BLOCKS][GROUP];
        for (int block = 0; block < CEIL_DIV(length, BLOCK_TOKENS); block++)
            for (int p = 0; p < GROUP; p++)
                panels[block][p] = range->values[block] + MIN(first + p, count - 1) * bytes;
        multiply(cache->type, rows, &(Tile){
            .x = weights[0], .x_stride = RANGE,
            .panels = panels, .panel_count = MIN(GROUP, count - first),
            .depth = length, .segment_depth = BLOCK_TOKENS,
            .out = out + first * PANEL, .out_stride = out_stride,
        });
    }
}

INLINE void merge(Softmax *whole, float *sums, Softmax part, const float *part_sums, int width) {
    const float peak = part.peak > whole->peak ? part.peak : whole->peak;
    const vec scales = exp_negative((vec){whole->peak - peak, part.peak - peak});
    const float kept = scales[0], added = scales[1];
    *whole = (Softmax){peak, whole->total * kept + part.total * added};
    for (int i = 0; i < width; i++) sums[i] = sums[i] * kept + part_sums[i] * added;
}

// Finds the pages of positions `base` to `end`. Latents need `scratch`, a page for each block.
INLINE Range find_range(const Cache *cache, const Piece *piece, int head, int base, int end,
                        char *scratch) {
    Range range;
    for (int block = 0; block < CEIL_DIV(end - base, BLOCK_TOKENS); block++) {
        char *keys = key_page(cache, piece, cache->latent ? 0 : head, base / BLOCK_TOKENS + block);
        char *values = cache->latent ? scratch + block * cache->page_bytes : keys + cache->page_bytes;
        if (cache->latent) values_of_latents(cache, keys, values);
        range.keys[block] = keys, range.values[block] = values;
    }
    return range;
}

static void attend_task(const Op *op, const Batch *batch, const Piece *piece, int head) {
    // Query q is head `q % share` of this task's share, at position `start + q / share`.
    const Cache *cache = &op->cache;
    const int first = head * task_heads(cache), share = MIN(task_heads(cache), cache->heads - first);
    const int depth = cache->head_dim, width = value_width(cache), count = piece->count * share;
    const int start = batch->positions[piece->first], end = start + piece->count;
    const size_t origin = (size_t)piece->first * cache->heads + first;
    float queries[count][depth], sums[count][width];
    Softmax softmax[count];
    memset(sums, 0, sizeof sums);
    for (int q = 0; q < count; q++) {
        const float *query = op->x + (origin + q / share * cache->heads + q % share) * depth;
        for (int i = 0; i < depth; i++) queries[q][i] = query[i] * op->scale;
        softmax[q] = (Softmax){-INFINITY, 0};
    }

    const int stride = CEIL_DIV(width, GROUP_COLUMNS) * GROUP_COLUMNS;
    _Alignas(64) float scores[TILE_ROWS][RANGE];
    _Alignas(64) char scratch[cache->latent ? RANGE_BLOCKS * cache->page_bytes : 1];
    float mixed[TILE_ROWS][stride];
    for (int base = 0; base < end; base += RANGE) {
        const Range range = find_range(cache, piece, head, base, MIN(base + RANGE, end), scratch);
        // Queries that come before this range see none of it.
        for (int q = base > start ? (base - start) * share : 0, rows; q < count; q += rows) {
            rows = next_tile_rows(count - q);
            const int length = MIN(RANGE, start + (q + rows - 1) / share + 1 - base);
            Softmax parts[TILE_ROWS];
            score(cache, &range, length, queries[q], rows, scores);
            for (int r = 0; r < rows; r++)
                parts[r] = weigh(scores[r], start + (q + r) / share + 1 - base, length);
            mix(cache, &range, length, scores, rows, mixed[0], stride);
            for (int r = 0; r < rows; r++)
                merge(&softmax[q + r], sums[q + r], parts[r], mixed[r], width);
        }
    }

    for (int q = 0; q < count; q++) {
        float *out = (float *)op->out + (origin + q / share * cache->heads + q % share) * width;
        for (int i = 0; i < width; i++) out[i] = sums[q][i] / softmax[q].total;
    }
}
