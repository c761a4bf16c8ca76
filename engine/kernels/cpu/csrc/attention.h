// Paged attention, the same code for prefill and decode, and for grouped and latent heads.
//
// Positions are taken in fixed ranges that are merged in order, so a query's result does not
// depend on which other queries share its step. That is also what lets the streams of a bundle
// take a range that they have in common together, and read it once.
#pragma once
#include "bundles.h"
#include "tile_bf16.h"

#define LATENT_TASK_HEADS 16  // all heads share one latent, so threads divide them instead

// Scores are powers of two, and a peak is a whole number. So to change the peak rounds nothing.
typedef struct {
    float peak, total;  // no score so far is above `peak`; the sum of 2^(score - peak)
} Softmax;

typedef struct {
    const char *keys[RANGE_BLOCKS], *values[RANGE_BLOCKS];
    ptrdiff_t onward[RANGE_BLOCKS];  // from each block's values to keys that are wanted next
    int base;  // its first position
} Range;

// A task's queries, and what each has gathered.
typedef struct {
    float *queries, *sums;  // in the tile's own form, and rows of `value_width`
    Softmax *softmax;
    const int *positions;
    int stride;  // of `queries`
} Gathered;

INLINE int value_width(const Cache *cache) { return cache->latent ?: cache->head_dim; }

INLINE int task_heads(const Cache *cache) {
    return cache->latent ? LATENT_TASK_HEADS : cache->heads / cache->kv_heads;
}

INLINE int head_tasks(const Cache *cache) { return CEIL_DIV(cache->heads, task_heads(cache)); }

// Whether queries and weights are rounded to bfloat16, as the cache is.
INLINE int takes_pairs(const Cache *cache) { return HAS_BF16 && cache->type == BFLOAT16; }

INLINE void multiply_pages(const Cache *cache, int rows, const Tile *tile) {
    if (takes_pairs(cache)) multiply_bf16(rows, tile);
    else multiply(cache->type, rows, tile);
}

// Scores of `rows` queries against the first `length` tokens of the range.
static void score(const Cache *cache, const Range *range, int length, const float *queries,
                  int stride, int rows, float scores[][RANGE]) {
    const int blocks = CEIL_DIV(length, BLOCK_TOKENS);
    for (int block = 0; block < blocks; block += GROUP) {
        const char *panels[1][GROUP];
        for (int p = 0; p < GROUP; p++) panels[0][p] = range->keys[MIN(block + p, blocks - 1)];
        multiply_pages(cache, rows, &(Tile){
            .x = queries, .x_stride = stride,
            .panels = panels, .panel_count = MIN(GROUP, blocks - block),
            .depth = cache->head_dim, .segment_depth = cache->head_dim,
            .ahead = &(ptrdiff_t){cache->latent ? 0 : cache->page_bytes}, .pace = 64,  // the values
            .out = &scores[0][block * BLOCK_TOKENS], .out_stride = RANGE,
        });
    }
}

// Turns the first `visible` scores into weights, and the others up to `length` into zeros.
INLINE Softmax weigh(const Cache *cache, float *scores, int visible, int length) {
    const int padded = CEIL_DIV(length, 2 * LANES) * 2 * LANES;
    for (int i = visible; i < padded; i++) scores[i] = -INFINITY;
    const float peak = ceilf(max_of(scores, padded));
    vec total = {0};
    for (int i = 0; i < padded; i += 2 * LANES) {
        const vec first = exp2_negative(load(scores + i) - peak);
        const vec second = exp2_negative(load(scores + i + LANES) - peak);
        if (takes_pairs(cache)) {
            const uvec pairs = *(uvec *)(scores + i / 2) = narrow(first, second);
            total = dot_pairs(total, pairs, narrow(splat(1), splat(1)));
        } else {
            store(scores + i, first), store(scores + i + LANES, second);
            total += first + second;
        }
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
        multiply_pages(cache, rows, &(Tile){
            .x = weights[0], .x_stride = RANGE,
            .panels = panels, .panel_count = MIN(GROUP, count - first),
            .depth = length, .segment_depth = BLOCK_TOKENS, .ahead = range->onward, .pace = 64,
            .out = out + first * PANEL, .out_stride = out_stride,
        });
    }
}

INLINE void merge(Softmax *whole, float *sums, Softmax part, const float *part_sums, int width) {
    const float peak = MAX(part.peak, whole->peak);
    const float kept = power_of_two(whole->peak - peak), added = power_of_two(part.peak - peak);
    *whole = (Softmax){peak, whole->total * kept + part.total * added};
    for (int i = 0; i < width; i += LANES)
        store_some(sums + i, width - i,
                   load_some(sums + i, width - i, 0) * kept + load(part_sums + i) * added);
}

// Finds the pages of the range at `base`. Latents need `scratch`, a page for each block.
INLINE void find_range(const Cache *cache, const Piece *piece, int head, int base, char *scratch,
                       Range *range) {
    const int first = base / BLOCK_TOKENS, own = cache->latent ? 0 : head;
    const int left = CEIL_DIV(piece->start + piece->count, BLOCK_TOKENS) - first;
    range->base = base;
    for (int block = 0; block < MIN(left, RANGE_BLOCKS); block++) {
        char *keys = key_page(cache, piece, own, first + block);
        char *values = cache->latent ? scratch + block * cache->page_bytes : keys + cache->page_bytes;
        if (cache->latent) values_of_latents(cache, keys, values);
        range->keys[block] = keys, range->values[block] = values;
        const int next = block + RANGE_BLOCKS;
        range->onward[block] = next < left ? key_page(cache, piece, own, first + next) - values : 0;
    }
}

// Adds the range to queries `q` to `end`, which are in order of position or all beyond it.
static void gather(const Cache *cache, const Range *range, const Gathered *all, int q, int end) {
    const int width = value_width(cache), stride = CEIL_DIV(width, GROUP_COLUMNS) * GROUP_COLUMNS;
    _Alignas(64) float scores[TILE_ROWS][RANGE], mixed[TILE_ROWS][stride];
    while (q < end && all->positions[q] < range->base) q++;
    for (int rows; q < end; q += rows) {
        rows = next_tile_rows(end - q);
        const int length = MIN(RANGE, all->positions[q + rows - 1] + 1 - range->base);
        Softmax parts[TILE_ROWS];
        score(cache, range, length, all->queries + q * all->stride, all->stride, rows, scores);
        for (int r = 0; r < rows; r++)
            parts[r] = weigh(cache, scores[r], all->positions[q + r] + 1 - range->base, length);
        mix(cache, range, length, scores, rows, mixed[0], stride);
        for (int r = 0; r < rows; r++)
            merge(&all->softmax[q + r], all->sums + (q + r) * width, parts[r], mixed[r], width);
    }
}

static void gather_ranges(const Cache *cache, const Bundle *bundle, int head, int share,
                          const Gathered *all) {
    _Alignas(64) char scratch[cache->latent ? RANGE_BLOCKS * cache->page_bytes : 1];
    for (int base = 0; base < bundle->end; base += RANGE)
        for (int index = 0, q = 0; index < bundle->count;) {
            const Piece *piece = &bundle->pieces[index];
            const int first = q;
            do q += bundle->pieces[index++].count * share;
            while (index < bundle->count && share_range(piece, &bundle->pieces[index], base));
            if (base >= piece->start + piece->count) continue;
            Range range;
            find_range(cache, piece, head, base, scratch, &range);
            gather(cache, &range, all, first, q);
        }
}

static void attend_task(const Op *op, const Bundle *bundle, int head) {
    const Cache *cache = &op->cache;
    const int first = head * task_heads(cache), share = MIN(task_heads(cache), cache->heads - first);
    const int depth = cache->head_dim, width = value_width(cache), count = bundle->rows * share;
    const int stride = CEIL_DIV(depth, 2 * LANES) * 2 * LANES;
    _Alignas(64) float queries[count][stride], sums[count][width];
    Softmax softmax[count];
    int positions[count], q = 0;
    size_t places[count];  // among the step's rows and heads
    for (const Piece *piece = bundle->pieces; q < count; piece++)
        for (int row = 0; row < piece->count; row++)
            for (int h = 0; h < share; h++, q++) {
                positions[q] = piece->start + row;
                places[q] = (size_t)(piece->first + row) * cache->heads + first + h;
            }
    const float scale = op->scale * LOG2_E;
    for (q = 0; q < count; q++) {
        for (int i = 0; i < depth; i++) queries[q][i] = op->x[places[q] * depth + i] * scale;
        if (takes_pairs(cache)) narrow_row(queries[q], depth, (uint32_t *)queries[q]);
        softmax[q] = (Softmax){-INFINITY, 0};
    }
    memset(sums, 0, sizeof sums);
    gather_ranges(cache, bundle, head, share,
                  &(Gathered){queries[0], sums[0], softmax, positions, stride});
    for (q = 0; q < count; q++) {
        float *out = (float *)op->out + places[q] * width;
        for (int i = 0; i < width; i++) out[i] = sums[q][i] / softmax[q].total;
    }
}
