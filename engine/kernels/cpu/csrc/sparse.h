// Sparse MLA: attention to the tokens that the indexer chose.
//
// A query's tokens are copied into temporary pages, one split at a time, and attended to as if they
// were a context of their own. Their order and the splits' edges depend only on the query.
#pragma once
#include "attention.h"
#include "sparse_indexer.h"

INLINE void copy_column(size_t lane_bytes, size_t page_bytes, const char *from, int from_column,
                        char *to, int to_column) {
    for (size_t at = 0; at < page_bytes; at += PANEL * lane_bytes)
        memcpy(to + at + to_column * lane_bytes, from + at + from_column * lane_bytes, lane_bytes);
}

// Fills the split's pages with `count` tokens. `scratch` has a K and a V page for each block.
static void gather_split(const Cache *cache, const int32_t *chosen, int count, char *scratch,
                         Split *split) {
    const size_t bytes = cache->page_bytes;
    for (int block = 0; block * BLOCK_TOKENS < count; block++, chosen += BLOCK_TOKENS) {
        char *keys = scratch + 2 * block * bytes, *values = keys + bytes;
        const int tokens = MIN(count - block * BLOCK_TOKENS, BLOCK_TOKENS);
        if (tokens < BLOCK_TOKENS) memset(keys, 0, bytes);
        for (int slot = 0; slot < tokens; slot++) {
            const char *page = cache->pages + chosen[slot] / BLOCK_TOKENS * cache->block_bytes;
            const int column = chosen[slot] % BLOCK_TOKENS;
            if (cache->type == FLOAT16) copy_column(2, bytes, page, column, keys, slot);
            else copy_column(4, bytes, page, column, keys, slot);  // or two bfloat16 depths
        }
        values_of_latents(cache, keys, values);
        split->keys[block] = keys, split->values[block] = values;
    }
}

static int chosen_tasks(const Op *op, const Batch *batch) {
    return batch->num_tokens * head_tasks(&op->cache);
}

// A task is one token and some of its heads. A partial result is laid out as PARTIAL_ATTENTION's.
static void attend_chosen_task(const Op *op, const Batch *batch, int task) {
    const Sparse *sparse = op->weight;
    Cache cache = op->cache;
    cache.hides_first = 0;  // the indexer has seen to that, and the first chosen may be any token
    const int row = task / head_tasks(&cache), first = task % head_tasks(&cache) * MLA_TASK_HEADS;
    const int heads = MIN(MLA_TASK_HEADS, cache.heads - first), depth = cache.head_dim;
    const int width = cache.latent, stride = CEIL_DIV(depth, 2 * LANES) * 2 * LANES;
    const int32_t *chosen = sparse->chosen + (size_t)row * sparse->top_k;
    int count = 0, positions[heads];
    while (count < sparse->top_k && chosen[count] >= 0) count++;

    _Alignas(64) float queries[heads][stride], sums[heads][width];
    _Alignas(64) char scratch[2 * SPLIT_BLOCKS * cache.page_bytes];
    Softmax softmax[heads];
    const size_t first_query = (size_t)row * cache.heads + first;
    const float scale = op->scale * LOG2_E;
    for (int h = 0; h < heads; h++) {
        for (int i = 0; i < depth; i++) queries[h][i] = op->x[(first_query + h) * depth + i] * scale;
        if (uses_bf16(&cache)) narrow_row(queries[h], depth, (uint32_t *)queries[h]);
        softmax[h] = (Softmax){-INFINITY, 0}, positions[h] = count - 1;
    }
    memset(sums, 0, sizeof sums);
    const Accumulators all = {
        .queries = queries[0], .sums = sums[0], .softmax = softmax, .positions = positions,
        .stride = stride,
    };
    for (Split split = {.base = 0}; split.base < count; split.base += SPLIT) {
        gather_split(&cache, chosen + split.base, MIN(count - split.base, SPLIT), scratch, &split);
        add_split(&cache, &split, &all, 0, heads);
    }
    for (int h = 0; h < heads; h++) {
        if (sparse->is_partial) {
            const size_t at = (size_t)(first + h) * batch->num_tokens + row;
            float *out = (float *)op->out + at * (width + SOFTMAX_FLOATS);
            memcpy(out, sums[h], sizeof sums[h]);
            memcpy(out + width, &softmax[h], sizeof *softmax);
        } else {
            float *out = (float *)op->out + (first_query + h) * width;
            for (int i = 0; i < width; i++) out[i] = sums[h][i] / softmax[h].sum;
        }
    }
}

const Kernel baton_attend_chosen = {chosen_tasks, attend_chosen_task};
