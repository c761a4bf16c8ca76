// What Python hands to the library. `library.py` mirrors these definitions field for field.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { FLOAT32, FLOAT16, BFLOAT16 };
enum { EMBED, ROTATIONS, RMS_NORM, LINEAR, GATED_LINEAR, STORE_KV, ATTEND, SAMPLE };

// One operation over all rows of a step. Activations are contiguous float32 rows.
typedef struct {
    int32_t kind;
    int32_t type;  // of `weight` if it is a packed matrix, or of `pages`
    int32_t inputs, outputs;  // widths of `x` and `out`
    int32_t heads, kv_heads, head_dim;
    float epsilon, scale;
    float *x;
    void *out;
    const void *weight;
    const float *bias, *residual, *rotations, *query_norm, *key_norm;
    char *pages;  // this layer's K page of head 0 in block 0
    int64_t block_bytes, head_bytes, page_bytes;
} Op;

// The rows of a step. Sequence i owns rows [starts[i], starts[i + 1]), and its block table
// begins at tables[table_starts[i]].
typedef struct {
    int32_t rows, sequences;
    const int32_t *tokens, *positions, *starts, *tables, *table_starts;
} Batch;

// How to sample one row.
typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k;
    uint32_t key[2];
} Draw;
