// What Python hands to the library. `library.py` mirrors these definitions field for field.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { FLOAT32, FLOAT16, BFLOAT16, INT4, INT8 };
enum {
    EMBED, ROTATIONS, RMS_NORM, LINEAR, STORE_KV, STORE_LATENT, ATTEND, SAMPLE,
    ROUTE, GROUP_BY_EXPERT, EXPERT_LINEAR, SUM_EXPERTS,
};

// `count` packed matrices of one shape, end to end.
typedef struct {
    const char *data;
    const char *scales;  // if there are any, `data` is INT4 and `type` is theirs
    const float *bias;
    int32_t type, count, depth, width;
    int32_t first;  // the token of the first row, or the expert of the first matrix
    int32_t gated;
    int32_t exact;  // activations may not be rounded
} Matrix;

// One layer of the pool, and the heads that use it.
typedef struct {
    char *pages;  // the K page of head 0 in block 0
    int64_t block_bytes, head_bytes, page_bytes;
    const float *rotations, *query_norm, *key_norm;
    const float *query_tails, *keys;  // the other two inputs of STORE_LATENT
    int32_t type, heads, kv_heads, head_dim;
    int32_t latent;  // if not 0, there is no V page: a value is this much of the start of its key
} Cache;

typedef struct {
    const float *bias;  // with one, scores are sigmoids; without, a softmax
    const float *routes;  // for each row, its experts in order and then their weights
    const int32_t *jobs;  // what GROUP_BY_EXPERT wrote
    int32_t chosen, groups, chosen_groups, normalize;
} Routing;

// One operation over all rows of a step. Activations are contiguous float32 rows.
typedef struct {
    int32_t kind;
    int32_t inputs, outputs;  // widths of `x` and `out`
    float epsilon, scale;
    float *x;
    void *out;
    const void *weight;  // of a norm; or the frequencies, or the draws
    const float *residual;
    Matrix matrix;
    Cache cache;
    Routing routing;
} Op;

// The rows of a step. Sequence i owns rows [starts[i], starts[i + 1]), and its block table
// begins at tables[table_starts[i]].
typedef struct {
    int32_t rows, sequences;
    const int32_t *tokens, *positions, *starts, *tables, *table_starts;
    const float *features;  // the token ~i stands for row i of these
} Batch;

// How to sample one row.
typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    uint32_t key[2];
    const uint32_t *mask;  // a bit for each token that is allowed; NULL allows all
} Draw;
