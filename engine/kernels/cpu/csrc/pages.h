// The layout of the KV pool's pages, and the kernels that write tokens to them.
//
// A block holds 16 tokens. Its K page is one panel whose columns are tokens, and its V page is a
// sequence of panels whose depths are tokens, so attention reuses the matmul tile unchanged.
#pragma once
#include "rowwise.h"

#define BLOCK_TOKENS PANEL
#define CHUNK_ROWS 16

// Up to CHUNK_ROWS consecutive query tokens of one sequence.
typedef struct {
    int first, count, start;  // `first` indexes the batch, and `start` is that token's position
    const int32_t *block_table;
    int written_from;  // the sequence's KV before this position is cached, and must not change
} QueryChunk;

// With decode context parallelism, a rank holds every `dcp`-th block of a sequence. Its own blocks
// and tokens are numbered consecutively, and those numbers are called local. This returns how many
// of a sequence's first `tokens` tokens the rank holds.
INLINE int local_tokens(const Cache *cache, int tokens) {
    if (cache->dcp == 1) return tokens;
    const int round = cache->dcp * BLOCK_TOKENS;
    const int rest = tokens % round - cache->dcp_rank * BLOCK_TOKENS;
    return tokens / round * BLOCK_TOKENS + MIN(MAX(rest, 0), BLOCK_TOKENS);
}

INLINE char *key_page(const Cache *cache, const QueryChunk *chunk, int head, int local_block) {
    const int id = chunk->block_table[local_block * cache->dcp + cache->dcp_rank];
    const int index = cache->dcp > 1 ? id / cache->dcp : id;  // a division is slow
    return cache->pages + index * cache->block_bytes + head * cache->head_bytes;
}

// The K page for a token of the step, or NULL if the token is cached or another rank's.
INLINE char *page_to_write(const Cache *cache, const QueryChunk *chunk, int head, int position) {
    const int block = position / BLOCK_TOKENS;
    if (position < chunk->written_from || block % cache->dcp != cache->dcp_rank) return NULL;
    return key_page(cache, chunk, head, block / cache->dcp);
}

INLINE void apply_rope(const Cache *cache, int row, const float *x, int width, float *out) {
    const int half = width / 2;
    const float *cosines = cache->cos_sin + (size_t)row * width, *sines = cosines + half;
    for (int i = 0; i < half; i++) {
        out[i] = x[i] * cosines[i] - x[half + i] * sines[i];
        out[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
    }
}

INLINE void norm_and_rope(const Op *op, int row, int head, const float *norm, float *out) {
    const int width = op->cache.head_dim, turned = op->cache.rotary_dim;
    const float *x = op->x + (size_t)row * op->inputs + head * width;
    float normalized[width];
    if (norm) rms_norm(x, norm, width, op->epsilon, normalized), x = normalized;
    apply_rope(&op->cache, row, x, turned, out);
    for (int i = turned; i < width; i++) out[i] = x[i];
}

INLINE void store_token(int type, int width, char *keys, char *values, int slot, const float *key,
                        const float *value) {
    const size_t bytes = panel_bytes(type, BLOCK_TOKENS);
    for (int i = 0; i < width; i++) {
        panel_set(type, keys, i, slot, key[i]);
        panel_set(type, values + i / PANEL * bytes, slot, i % PANEL, value[i]);
    }
}

// Writes the queries of a QKV row that belong to the KV head `head` to `out`, with RoPE.
static void write_queries(const Op *op, int row, int head) {
    const Cache *cache = &op->cache;
    const int gqa_ratio = cache->heads / cache->kv_heads;
    float *queries = (float *)op->out + (size_t)row * op->outputs;
    for (int h = head * gqa_ratio; h < (head + 1) * gqa_ratio; h++)
        norm_and_rope(op, row, h, cache->query_norm, queries + h * cache->head_dim);
}

// Writes a QKV row's key, with RoPE, to the K page `keys`, and its value to the page after that.
static void write_key_and_value(const Op *op, int row, int head, int position, char *keys) {
    const Cache *cache = &op->cache;
    const int width = cache->head_dim, slot = position % BLOCK_TOKENS;
    float key[width];
    norm_and_rope(op, row, cache->heads + head, cache->key_norm, key);
    const float *value =
        op->x + (size_t)row * op->inputs + (cache->heads + cache->kv_heads + head) * width;
    char *values = keys + cache->page_bytes;
    if (cache->type == BFLOAT16) store_token(BFLOAT16, width, keys, values, slot, key, value);
    else store_token(cache->type, width, keys, values, slot, key, value);
}

static void store_kv_task(const Op *op, const Batch *batch, const QueryChunk *chunk, int head) {
    for (int row = chunk->first; row < chunk->first + chunk->count; row++) {
        write_queries(op, row, head);
        char *keys = page_to_write(&op->cache, chunk, head, batch->positions[row]);
        if (keys) write_key_and_value(op, row, head, batch->positions[row], keys);
    }
}

// In MLA, a query or key is its latent part followed by its RoPE part (the tail).
static void store_mla_task(const Op *op, const Batch *batch, const QueryChunk *chunk) {
    const Cache *cache = &op->cache;
    const int width = cache->head_dim, latent = cache->latent, tail = width - latent;
    for (int row = chunk->first; row < chunk->first + chunk->count; row++) {
        for (size_t h = (size_t)row * cache->heads; h < (size_t)(row + 1) * cache->heads; h++) {
            float *query = (float *)op->out + h * width;
            memcpy(query, op->x + h * latent, latent * sizeof *query);
            apply_rope(cache, row, cache->query_tails + h * tail, tail, query + latent);
        }
        const int position = batch->positions[row];
        char *page = page_to_write(cache, chunk, 0, position);
        if (!page) continue;
        const float *raw = cache->keys + (size_t)row * width;
        float key[width];
        rms_norm(raw, cache->key_norm, latent, op->epsilon, key);
        apply_rope(cache, row, raw + latent, tail, key + latent);
        for (int i = 0; i < width; i++)
            panel_set(cache->type, page, i, position % BLOCK_TOKENS, key[i]);
    }
}

// Turns 16 depths of a K page into one panel of a V page.
INLINE void transpose_panel(int type, const char *restrict keys, char *restrict values) {
    if (type == BFLOAT16) {
        // Both layouts keep 2 tokens x 2 depths together, but with the middle two swapped.
        for (int pair = 0; pair < PANEL / 2; pair++)
            for (int k = 0; k < PANEL / 2; k++) {
                uint64_t four;
                memcpy(&four, keys + (k * PANEL / 2 + pair) * 8, 8);
                const uint64_t differing = (four ^ four >> 16) & 0xffff0000u;
                four ^= differing | differing << 16;
                memcpy(values + (pair * PANEL / 2 + k) * 8, &four, 8);
            }
        return;
    }
    const size_t size = element_bytes(type);
    for (int token = 0; token < BLOCK_TOKENS; token++)
        for (int k = 0; k < PANEL; k++)
            memcpy(values + (token * PANEL + k) * size, keys + (k * PANEL + token) * size, size);
}

// MLA stores the latent once, as a K page. This transposes it into a temporary V page.
static void values_of_latents(const Cache *cache, const char *keys, char *values) {
    const size_t bytes = panel_bytes(cache->type, BLOCK_TOKENS);
    for (size_t at = 0; at < CEIL_DIV(cache->latent, PANEL) * bytes; at += bytes) {
        if (cache->type == BFLOAT16) transpose_panel(BFLOAT16, keys + at, values + at);
        else if (cache->type == FLOAT16) transpose_panel(FLOAT16, keys + at, values + at);
        else transpose_panel(FLOAT32, keys + at, values + at);
    }
}
