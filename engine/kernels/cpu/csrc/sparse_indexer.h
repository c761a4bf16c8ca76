// Sparse MLA's indexer: its keys, their scores, and the choice of the best tokens.
//
// `interface/sparse.py` defines candidates and `chosen`. A task is one token of the step.
#pragma once
#include "pages.h"
#include "tile.h"

#define LAST_POSITION 0x7fffffff

typedef struct {
    const float *key_bias, *head_weights;
    const uint64_t *candidates;  // [part, token, top_k]
    const int32_t *chosen;
    int32_t top_k, rope_dim, parts, is_partial;
} Sparse;

static int task_for_each_token(const Op *op, const Batch *batch) { return batch->num_tokens; }

static QueryChunk chunk_of_row(const Batch *batch, int row) {
    int sequence = 0;
    for (int after = batch->sequences; after - sequence > 1;) {
        const int middle = (sequence + after) / 2;
        if (batch->query_starts[middle] <= row) sequence = middle;
        else after = middle;
    }
    return (QueryChunk){
        .first = row, .count = 1, .start = batch->positions[row],
        .block_table = batch->block_tables + batch->block_table_starts[sequence],
        .written_from = batch->positions[batch->query_starts[sequence]] + batch->unwritten[sequence],
    };
}

// RoPE turns only the first dimensions of the indexer's heads.
INLINE void rotate_front(const Op *op, int row, const float *x, float *out) {
    const int turned = ((const Sparse *)op->weight)->rope_dim;
    apply_rope(&op->cache, row, x, turned, out);
    memcpy(out + turned, x + turned, (op->cache.head_dim - turned) * sizeof *x);
}

static void store_index_row(const Op *op, const Batch *batch, int row) {
    const Cache *cache = &op->cache;
    const int width = cache->head_dim;
    for (size_t at = (size_t)row * op->inputs; at < (size_t)(row + 1) * op->inputs; at += width)
        rotate_front(op, row, op->x + at, (float *)op->out + at);

    const QueryChunk chunk = chunk_of_row(batch, row);
    char *page = page_to_write(cache, &chunk, 0, chunk.start);
    if (!page) return;
    const float *raw = cache->keys + (size_t)row * width;
    float sum = 0, normalized[width], key[width];
    for (int i = 0; i < width; i++) sum += raw[i];
    for (int i = 0; i < width; i++) key[i] = raw[i] - sum / width;
    rms_norm(key, cache->key_norm, width, op->epsilon, normalized);
    for (int i = 0; i < width; i++) normalized[i] += ((const Sparse *)op->weight)->key_bias[i];
    rotate_front(op, row, normalized, key);
    for (int i = 0; i < width; i++) panel_set(cache->type, page, i, chunk.start % BLOCK_TOKENS, key[i]);
}

INLINE uint64_t candidate_of(float score, int position) {
    const uint32_t bits = bits_of(score + 0.0f);  // the addition turns -0 into 0
    return (uint64_t)(bits >> 31 ? ~bits : bits | 0x80000000u) << 31 | (LAST_POSITION - position);
}

// Moves the best `top_k` candidates to the front, in the order that they had, and returns how many
// there are. It finds the bound between them and the others one bit at a time (a radix select).
static int retain_best(uint64_t *candidates, int count, int top_k, uint64_t *bound) {
    *bound = 0;
    for (int bit = 62, passing = count; bit >= 0 && passing > top_k; bit--) {
        const uint64_t tried = *bound | (uint64_t)1 << bit;
        int above = 0;
        for (int i = 0; i < count; i++) above += candidates[i] >= tried;
        if (above >= top_k) *bound = tried, passing = above;
    }
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (candidates[i] && candidates[i] >= *bound) candidates[kept++] = candidates[i];
    return kept;
}

// Scores the keys of GROUP blocks, from the local block `first`. Heads are added in order.
static void score_blocks(const Op *op, const QueryChunk *chunk, int first, int blocks, float *scores) {
    const Cache *cache = &op->cache;
    const size_t first_head = (size_t)chunk->first * cache->heads;
    const float *weights = ((const Sparse *)op->weight)->head_weights + first_head;
    const char *panels[1][GROUP];
    for (int p = 0; p < GROUP; p++) panels[0][p] = key_page(cache, chunk, 0, MIN(first + p, blocks - 1));
    memset(scores, 0, GROUP_COLUMNS * sizeof *scores);
    for (int head = 0, rows; head < cache->heads; head += rows) {
        _Alignas(64) float products[TILE_ROWS][GROUP_COLUMNS];
        rows = next_tile_rows(cache->heads - head);
        multiply(cache->type, rows, &(Tile){
            .x = op->x + (first_head + head) * cache->head_dim, .x_stride = cache->head_dim,
            .panels = panels, .panel_count = GROUP,
            .depth = cache->head_dim, .segment_depth = cache->head_dim,
            .ahead = &(ptrdiff_t){0}, .pace = 64, .out = products[0], .out_stride = GROUP_COLUMNS,
        });
        for (int r = 0; r < rows; r++)
            for (int i = 0; i < GROUP_COLUMNS; i += LANES)
                store(scores + i, multiply_add(larger(load(products[r] + i), splat(0)),
                                               splat(weights[head + r]), load(scores + i)));
    }
}

// Scores are never all in memory. Those that beat the bound so far collect in a buffer, which is
// cut back to `top_k` whenever it is full, so the scratch memory does not grow with the context.
static void find_candidates_row(const Op *op, const Batch *batch, int row) {
    const Cache *cache = &op->cache;
    const QueryChunk chunk = chunk_of_row(batch, row);
    const int top_k = ((const Sparse *)op->weight)->top_k, length = local_tokens(cache, chunk.start + 1);
    const int hides_first = cache->hides_first && chunk.start > 0;
    uint64_t found[2 * top_k + GROUP_COLUMNS], bound = 0;
    int count = 0;
    for (int base = 0; base < length; base += GROUP_COLUMNS) {
        _Alignas(64) float scores[GROUP_COLUMNS] = {0};
        if (chunk.start >= top_k)  // else every token is chosen, whatever its score
            score_blocks(op, &chunk, base / BLOCK_TOKENS, CEIL_DIV(length, BLOCK_TOKENS), scores);
        for (int local = base; local < MIN(base + GROUP_COLUMNS, length); local++) {
            const int block = local / BLOCK_TOKENS * cache->dcp + cache->dcp_rank;
            const int position = block * BLOCK_TOKENS + local % BLOCK_TOKENS;
            found[count] = candidate_of(scores[local - base], position);
            count += found[count] >= bound && !(hides_first && position == 0);
        }
        if (count >= 2 * top_k) count = retain_best(found, count, top_k, &bound);
    }
    count = retain_best(found, count, top_k, &bound);
    uint64_t *out = (uint64_t *)op->out + (size_t)row * top_k;
    for (int i = 0; i < top_k; i++) out[i] = i < count ? found[i] : 0;
}

static void keep_best_row(const Op *op, const Batch *batch, int row) {
    const Sparse *sparse = op->weight;
    const QueryChunk chunk = chunk_of_row(batch, row);
    const int top_k = sparse->top_k, dcp = op->cache.dcp;
    uint64_t best[2 * top_k], bound;
    int count = 0, own = 0;
    for (size_t part = 0; part < sparse->parts; part++) {
        const uint64_t *given = sparse->candidates + (part * batch->num_tokens + row) * top_k;
        memcpy(best + count, given, top_k * sizeof *given);
        count = retain_best(best, count + top_k, top_k, &bound);
    }
    int32_t *chosen = (int32_t *)op->out + (size_t)row * top_k;
    for (int i = 0; i < count; i++) {
        const int position = LAST_POSITION - (best[i] & LAST_POSITION), entry = position / BLOCK_TOKENS;
        if (entry % dcp == op->cache.dcp_rank)
            chosen[own++] = chunk.block_table[entry] / dcp * BLOCK_TOKENS + position % BLOCK_TOKENS;
    }
    while (own < top_k) chosen[own++] = -1;
}

const Kernel baton_store_index = {task_for_each_token, store_index_row};
const Kernel baton_find_candidates = {task_for_each_token, find_candidates_row};
const Kernel baton_keep_best = {task_for_each_token, keep_best_row};
