// Paged attention, the same code for prefill and decode.
//
// A block holds 16 tokens. Its K page is one panel whose columns are tokens, and its V page is a
// run of panels whose depths are tokens, so both products use the matrix tile as it is.
// Positions are taken in fixed ranges that are merged in order, so a query's result does not
// depend on which other queries share its step.
#pragma once
#include "rowwise.h"
#include "tile.h"

#define BLOCK_TOKENS PANEL
#define RANGE_BLOCKS 16
#define RANGE (RANGE_BLOCKS * BLOCK_TOKENS)
#define PIECE_ROWS 16

// Up to PIECE_ROWS consecutive rows of one sequence. With a KV head, it makes one task.
typedef struct {
    int first, count;
    const int32_t *table;
} Piece;

typedef struct {
    float peak, total;  // the largest score so far, and the sum of e^(score - peak)
} Softmax;

INLINE char *key_page(const Op *op, const Piece *piece, int head, int block) {
    return op->pages + piece->table[block] * op->block_bytes + head * op->head_bytes;
}

INLINE void rotate_head(const Op *op, int row, int head, const float *norm, float *out) {
    const int width = op->head_dim, half = width / 2;
    const float *x = op->x + (size_t)row * op->inputs + head * width;
    const float *cosines = op->rotations + (size_t)row * width, *sines = cosines + half;
    float normalized[width];
    if (norm) {
        normalize(x, norm, width, op->epsilon, normalized);
        x = normalized;
    }
    for (int i = 0; i < half; i++) {
        out[i] = x[i] * cosines[i] - x[half + i] * sines[i];
        out[half + i] = x[half + i] * cosines[i] + x[i] * sines[i];
    }
}

INLINE void store_token(int type, int width, char *keys, char *values, int slot, const float *key,
                        const float *value) {
    const size_t bytes = panel_bytes(type, BLOCK_TOKENS);
    for (int i = 0; i < width; i++) {
        panel_set(type, keys, i, slot, key[i]);
        panel_set(type, values + i / PANEL * bytes, slot, i % PANEL, value[i]);
    }
}

// Takes rows of queries, keys and values. Writes rotated queries out, and the rest to the pool.
static void store_kv_task(const Op *op, const Batch *batch, const Piece *piece, int head) {
    const int width = op->head_dim, share = op->heads / op->kv_heads;
    for (int row = piece->first; row < piece->first + piece->count; row++) {
        float *queries = (float *)op->out + (size_t)row * op->outputs, key[width];
        for (int h = head * share; h < (head + 1) * share; h++)
            rotate_head(op, row, h, op->query_norm, queries + h * width);
        rotate_head(op, row, op->heads + head, op->key_norm, key);

        const float *value =
            op->x + (size_t)row * op->inputs + (op->heads + op->kv_heads + head) * width;
        const int position = batch->positions[row], slot = position % BLOCK_TOKENS;
        char *keys = key_page(op, piece, head, position / BLOCK_TOKENS);
        char *values = keys + op->page_bytes;
        if (op->type == BFLOAT16) store_token(BFLOAT16, width, keys, values, slot, key, value);
        else store_token(op->type, width, keys, values, slot, key, value);
    }
}

// Scores of `rows` queries against the first `length` tokens of `pages`.
static void score(const Op *op, const char *const *pages, int length, const float *queries,
                  int rows, float scores[][RANGE]) {
    const int blocks = CEIL_DIV(length, BLOCK_TOKENS);
    for (int block = 0; block < blocks; block += GROUP) {
        const char *panels[1][GROUP];
        for (int p = 0; p < GROUP; p++) panels[0][p] = pages[MIN(block + p, blocks - 1)];
        multiply(op->type, rows, &(Tile){
            .x = queries, .x_stride = op->head_dim,
            .panels = panels, .panel_count = MIN(GROUP, blocks - block),
            .depth = op->head_dim, .segment_depth = op->head_dim,
            .prefetch_bytes = op->page_bytes,  // the values, which are wanted next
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

// The weighted sums of the values of the first `length` tokens of `pages`.
static void mix(const Op *op, const char *const *pages, int length, float weights[][RANGE],
                int rows, float *out, int out_stride) {
    const int count = CEIL_DIV(op->head_dim, PANEL);
    const size_t bytes = panel_bytes(op->type, BLOCK_TOKENS);
    for (int first = 0; first < count; first += GROUP) {
        const char *panels[RANGE_BLOCKS][GROUP];
        for (int block = 0; block < CEIL_DIV(length, BLOCK_TOKENS); block++)
            for (int p = 0; p < GROUP; p++)
                panels[block][p] = pages[block] + op->page_bytes + MIN(first + p, count - 1) * bytes;
        multiply(op->type, rows, &(Tile){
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

static void attend_task(const Op *op, const Batch *batch, const Piece *piece, int head) {
    // Query q is head `q % share` of this KV head's share, at position `start + q / share`.
    const int width = op->head_dim, share = op->heads / op->kv_heads, count = piece->count * share;
    const int start = batch->positions[piece->first], end = start + piece->count;
    const size_t origin = (size_t)piece->first * op->inputs + head * share * width;
    float queries[count][width], sums[count][width];
    Softmax softmax[count];
    for (int q = 0; q < count; q++) {
        const float *query = op->x + origin + (size_t)(q / share) * op->inputs + q % share * width;
        for (int i = 0; i < width; i++) queries[q][i] = query[i] * op->scale, sums[q][i] = 0;
        softmax[q] = (Softmax){-INFINITY, 0};
    }

    const int stride = CEIL_DIV(width, GROUP_COLUMNS) * GROUP_COLUMNS;
    _Alignas(64) float scores[TILE_ROWS][RANGE];
    float mixed[TILE_ROWS][stride];
    for (int base = 0; base < end; base += RANGE) {
        const char *pages[RANGE_BLOCKS];
        for (int block = 0; block < CEIL_DIV(MIN(RANGE, end - base), BLOCK_TOKENS); block++)
            pages[block] = key_page(op, piece, head, base / BLOCK_TOKENS + block);
        // Queries that come before this range see none of it.
        for (int q = base > start ? (base - start) * share : 0, rows; q < count; q += rows) {
            rows = next_tile_rows(count - q);
            const int length = MIN(RANGE, start + (q + rows - 1) / share + 1 - base);
            Softmax parts[TILE_ROWS];
            score(op, pages, length, queries[q], rows, scores);
            for (int r = 0; r < rows; r++)
                parts[r] = weigh(scores[r], start + (q + r) / share + 1 - base, length);
            mix(op, pages, length, scores, rows, mixed[0], stride);
            for (int r = 0; r < rows; r++)
                merge(&softmax[q + r], sums[q + r], parts[r], mixed[r], width);
        }
    }

    for (int q = 0; q < count; q++) {
        float *out = (float *)op->out + origin + (size_t)(q / share) * op->inputs + q % share * width;
        for (int i = 0; i < width; i++) out[i] = sums[q][i] / softmax[q].total;
    }
}
