// Paged attention. The same code serves prefill and decode, GQA and MLA.
//
// Keys are processed in fixed splits (split-KV) that an online softmax merges in order, so a
// query's result does not depend on the rest of the batch. Fixed splits also let sequences with a
// shared prefix attend to it together and read it once (cascade attention).
//
// Positions here are local (see `local_tokens`). Without decode context parallelism, they are the
// sequence's own.
#pragma once
#include "shared_prefix.h"
#include "tile_bf16.h"

#define MLA_TASK_HEADS 16  // MLA has one KV head, so tasks divide the query heads instead

// Online softmax state, in base 2. `max` is a whole number, so rescaling to a new `max` is exact.
typedef struct {
    float max, sum;  // an upper bound on the scores so far, and the sum of 2^(score - max)
} Softmax;
#define SOFTMAX_FLOATS (sizeof(Softmax) / sizeof(float))

typedef struct {
    const char *keys[SPLIT_BLOCKS], *values[SPLIT_BLOCKS];
    ptrdiff_t next_keys[SPLIT_BLOCKS];  // byte offsets from V pages to the next split's K pages
    int base;  // the split's first position
    int skipped;  // how many positions before `base` a window has cut from the split
} Split;

// A task's queries, and each query's running softmax state and weighted sum of values.
typedef struct {
    float *queries, *sums;  // queries as the matmul tile takes them; sums are `value_width` wide
    Softmax *softmax;
    const int *positions;  // of the last key that each query sees; -1 if it sees none
    int stride;  // of `queries`
} Accumulators;

INLINE int value_width(const Cache *cache) { return cache->latent ?: cache->head_dim; }

INLINE int task_heads(const Cache *cache) {
    return cache->latent ? MLA_TASK_HEADS : cache->heads / cache->kv_heads;
}

INLINE int head_tasks(const Cache *cache) { return CEIL_DIV(cache->heads, task_heads(cache)); }

// Whether queries and softmax weights are rounded to bfloat16, to use the BF16 instructions.
INLINE int uses_bf16(const Cache *cache) { return HAS_BF16 && cache->type == BFLOAT16; }

INLINE void multiply_pages(const Cache *cache, int rows, const Tile *tile) {
    if (uses_bf16(cache)) multiply_bf16(rows, tile);
    else multiply(cache->type, rows, tile);
}

// Computes Q K^T for `rows` queries and the first `length` tokens of the split.
static void score_keys(const Cache *cache, const Split *split, int length, const float *queries,
                       int stride, int rows, float scores[][SPLIT]) {
    const int blocks = CEIL_DIV(length, BLOCK_TOKENS);
    for (int block = 0; block < blocks; block += GROUP) {
        const char *panels[1][GROUP];
        for (int p = 0; p < GROUP; p++) panels[0][p] = split->keys[MIN(block + p, blocks - 1)];
        multiply_pages(cache, rows, &(Tile){
            .x = queries, .x_stride = stride,
            .panels = panels, .panel_count = MIN(GROUP, blocks - block),
            .depth = cache->head_dim, .segment_depth = cache->head_dim,
            .ahead = &(ptrdiff_t){cache->latent ? 0 : cache->page_bytes}, .pace = 64,  // V page
            .out = &scores[0][block * BLOCK_TOKENS], .out_stride = SPLIT,
        });
    }
}

// Turns the first `visible` scores into softmax weights, and zeroes the rest up to `length`.
INLINE Softmax to_weights(const Cache *cache, float *scores, int visible, int length) {
    const int padded = CEIL_DIV(length, 2 * LANES) * 2 * LANES;
    for (int i = visible; i < padded; i++) scores[i] = -INFINITY;
    const float max = ceilf(max_of(scores, padded));
    vec sum = {0};
    for (int i = 0; i < padded; i += 2 * LANES) {
        const vec first = exp2_negative(load(scores + i) - max);
        const vec second = exp2_negative(load(scores + i + LANES) - max);
        if (uses_bf16(cache)) {
            const uvec pairs = *(uvec *)(scores + i / 2) = narrow(first, second);
            sum = dot_pairs(sum, pairs, narrow(splat(1), splat(1)));
        } else {
            store(scores + i, first), store(scores + i + LANES, second);
            sum += first + second;
        }
    }
    return (Softmax){max, sum_lanes(sum)};
}

// Multiplies the softmax weights by the values of the first `length` tokens of the split.
static void sum_values(const Cache *cache, const Split *split, int length, float weights[][SPLIT],
                       int rows, float *out, int out_stride) {
    const int count = CEIL_DIV(value_width(cache), PANEL);
    const size_t bytes = panel_bytes(cache->type, BLOCK_TOKENS);
    for (int first = 0; first < count; first += GROUP) {
        const char *panels[SPLIT_BLOCKS][GROUP];
        for (int block = 0; block < CEIL_DIV(length, BLOCK_TOKENS); block++)
            for (int p = 0; p < GROUP; p++)
                panels[block][p] = split->values[block] + MIN(first + p, count - 1) * bytes;
        multiply_pages(cache, rows, &(Tile){
            .x = weights[0], .x_stride = SPLIT,
            .panels = panels, .panel_count = MIN(GROUP, count - first),
            .depth = length, .segment_depth = BLOCK_TOKENS, .ahead = split->next_keys, .pace = 64,
            .out = out + first * PANEL, .out_stride = out_stride,
        });
    }
}

INLINE void merge(Softmax *whole, float *sums, Softmax part, const float *part_sums, int width) {
    const float max = MAX(part.max, whole->max);
    const float kept = power_of_two(whole->max - max), added = power_of_two(part.max - max);
    *whole = (Softmax){max, whole->sum * kept + part.sum * added};
    for (int i = 0; i < width; i += LANES)
        store_some(sums + i, width - i,
                   load_some(sums + i, width - i, 0) * kept + load(part_sums + i) * added);
}

// The softmax's denominator, with the head's sink if it has one.
INLINE float denominator(const Cache *cache, int head, Softmax softmax) {
    if (!cache->sinks) return softmax.sum;
    return softmax.sum + exp2f(MIN(cache->sinks[head] * LOG2_E - softmax.max, 120));
}

INLINE int local_end(const Cache *cache, const QueryChunk *chunk) {
    return local_tokens(cache, chunk->start + chunk->count);
}

// Finds the pages of the split at `base`. MLA builds its V pages in `scratch`, one for each block.
INLINE void find_split(const Cache *cache, const QueryChunk *chunk, int head, int base,
                       char *scratch, Split *split) {
    const int first = base / BLOCK_TOKENS, kv_head = cache->latent ? 0 : head;
    const int left = CEIL_DIV(local_end(cache, chunk), BLOCK_TOKENS) - first;
    split->base = base, split->skipped = 0;
    for (int block = 0; block < MIN(left, SPLIT_BLOCKS); block++) {
        char *keys = key_page(cache, chunk, kv_head, first + block);
        char *values = cache->latent ? scratch + block * cache->page_bytes : keys + cache->page_bytes;
        if (cache->latent) values_of_latents(cache, keys, values);
        split->keys[block] = keys, split->values[block] = values;
        const int next = block + SPLIT_BLOCKS;
        split->next_keys[block] =
            next < left ? key_page(cache, chunk, kv_head, first + next) - values : 0;
    }
}

// Attends queries [q, end) to the split. They are in position order, or all lie after the split.
static void add_split(const Cache *cache, const Split *split, const Accumulators *all, int q, int end) {
    const int width = value_width(cache), stride = CEIL_DIV(width, GROUP_COLUMNS) * GROUP_COLUMNS;
    _Alignas(64) float scores[TILE_ROWS][SPLIT], partial[TILE_ROWS][stride];
    const int hides_first = cache->hides_first && cache->dcp_rank == 0 && split->base == 0;
    while (q < end && all->positions[q] < split->base) q++;
    for (int rows; q < end; q += rows) {
        rows = next_tile_rows(end - q);
        const int length = MIN(SPLIT - split->skipped, all->positions[q + rows - 1] + 1 - split->base);
        Softmax parts[TILE_ROWS];
        score_keys(cache, split, length, all->queries + q * all->stride, all->stride, rows, scores);
        for (int r = 0; r < rows; r++) {
            const int visible = all->positions[q + r] + 1 - split->base;
            if (hides_first && visible > 1) scores[r][0] = -INFINITY;
            const int hidden = cache->window ? MIN(visible - cache->window, length) : 0;
            for (int i = 0; i < hidden; i++) scores[r][i] = -INFINITY;
            parts[r] = to_weights(cache, scores[r], visible, length);
        }
        sum_values(cache, split, length, scores, rows, partial[0], stride);
        for (int r = 0; r < rows; r++) {
            if (cache->window && parts[r].max == -INFINITY) continue;  // its window begins later
            merge(&all->softmax[q + r], all->sums + (q + r) * width, parts[r], partial[r], width);
        }
    }
}

// Calls `add_split` for all the keys of a group, which has `heads` queries for each of its rows.
typedef void AttendSplits(const Op *op, const PrefixGroup *group, int head, int heads,
                          const Accumulators *all);

static void attend_splits(const Op *op, const PrefixGroup *group, int head, int heads,
                          const Accumulators *all) {
    const Cache *cache = &op->cache;
    _Alignas(64) char scratch[cache->latent ? SPLIT_BLOCKS * cache->page_bytes : 1];
    for (int base = 0, end = local_tokens(cache, group->end); base < end; base += SPLIT)
        for (int index = 0, q = 0; index < group->count;) {
            const QueryChunk *chunk = &group->chunks[index];
            const int first = q;
            do q += group->chunks[index++].count * heads;
            while (index < group->count && share_split(chunk, &group->chunks[index], base, cache->dcp));
            if (base >= local_end(cache, chunk)) continue;
            Split split;
            find_split(cache, chunk, head, base, scratch, &split);
            add_split(cache, &split, all, first, q);
        }
}

// PARTIAL_ATTENTION writes [head, token]: the weighted sum of values, then its `Softmax`.
static void attend_group(const Op *op, const Batch *batch, const PrefixGroup *group, int head,
                         AttendSplits *attend) {
    const Cache *cache = &op->cache;
    const int first = head * task_heads(cache), heads = MIN(task_heads(cache), cache->heads - first);
    const int depth = cache->head_dim, width = value_width(cache), count = group->rows * heads;
    const int stride = CEIL_DIV(depth, 2 * LANES) * 2 * LANES;
    _Alignas(64) float queries[count][stride], sums[count][width];
    Softmax softmax[count];
    int positions[count], q = 0;
    size_t indices[count];  // each query's index in the step's [token, head] array
    for (const QueryChunk *chunk = group->chunks; q < count; chunk++)
        for (int row = 0; row < chunk->count; row++)
            for (int h = 0; h < heads; h++, q++) {
                positions[q] = local_tokens(cache, chunk->start + row + 1) - 1;
                indices[q] = (size_t)(chunk->first + row) * cache->heads + first + h;
            }
    const float scale = op->scale * LOG2_E;
    for (q = 0; q < count; q++) {
        for (int i = 0; i < depth; i++) queries[q][i] = op->x[indices[q] * depth + i] * scale;
        if (uses_bf16(cache)) narrow_row(queries[q], depth, (uint32_t *)queries[q]);
        softmax[q] = (Softmax){-INFINITY, 0};
    }
    memset(sums, 0, sizeof sums);
    attend(op, group, head, heads, &(Accumulators){queries[0], sums[0], softmax, positions, stride});
    for (q = 0; q < count; q++) {
        if (op->kind != PARTIAL_ATTENTION) {
            float *out = (float *)op->out + indices[q] * width;
            const float total = denominator(cache, first + q % heads, softmax[q]);
            for (int i = 0; i < width; i++) out[i] = sums[q][i] / total;
            continue;
        }
        const size_t at = indices[q] % cache->heads * batch->num_tokens + indices[q] / cache->heads;
        float *out = (float *)op->out + at * (width + SOFTMAX_FLOATS);
        memcpy(out, sums[q], sizeof sums[q]);
        memcpy(out + width, &softmax[q], sizeof *softmax);
    }
}

static void attention_task(const Op *op, const Batch *batch, const PrefixGroup *group, int head) {
    attend_group(op, batch, group, head, attend_splits);
}

// Merges a token's partial results, [rank, head, token], in rank order, as splits are merged.
static void merge_partials_row(const Op *op, const Batch *batch, int row) {
    const int heads = op->cache.heads, width = op->outputs / heads;
    _Alignas(64) float part_sums[CEIL_DIV(width, LANES) * LANES];  // `merge` reads whole vectors
    memset(part_sums, 0, sizeof part_sums);
    for (int head = 0; head < heads; head++) {
        float *out = (float *)op->out + (size_t)row * op->outputs + head * width;
        Softmax whole = {-INFINITY, 0}, part;
        memset(out, 0, width * sizeof *out);
        for (int rank = 0; rank < op->cache.dcp; rank++) {
            const size_t at = (size_t)(rank * heads + head) * batch->num_tokens + row;
            const float *given = op->x + at * (width + SOFTMAX_FLOATS);
            memcpy(&part, given + width, sizeof part);
            if (part.sum == 0) continue;  // that rank has no key that the token sees
            memcpy(part_sums, given, width * sizeof *given);
            merge(&whole, out, part, part_sums, width);
        }
        const float total = denominator(&op->cache, head, whole);
        for (int i = 0; i < width; i++) out[i] /= total;
    }
}
